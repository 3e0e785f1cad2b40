"""What all pictures share: the colours, the look of the axes, and alt text."""

import base64
import html
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

# Devices use Paul Tol's "muted" scheme, whose colours colour-blind readers can tell apart.
DEVICE_COLOURS = (
    "#332288", "#88CCEE", "#117733", "#DDCC77", "#CC6677", "#44AA99", "#882255", "#999933",
)  # fmt: skip
# Everything that is not a device uses Okabe and Ito's scheme.
SERIES_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", "-.", ":")
GREY = "#DDDDDD"
DPI = 100
# How the outline of a full array is drawn, and how a replicated array is drawn.
OUTLINE: dict[str, Any] = {"fc": "white", "ec": "#999999", "lw": 0.8}
REPLICATED: dict[str, Any] = {"fc": GREY, "ec": "#555555", "lw": 0.8, "hatch": "////"}


def device_colour(index: int) -> str:
    """The colour that device `index` has through the whole course."""
    return DEVICE_COLOURS[index % len(DEVICE_COLOURS)]


def series_colour(index: int) -> str:
    """The colour of a chart's `index`-th line or bar."""
    return SERIES_COLOURS[index % len(SERIES_COLOURS)]


def text_colour(background: Any) -> str:
    """Black or white, whichever reads better on `background`."""
    red, green, blue = to_rgb(background)
    return "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 0.5 else "white"


def canvas(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (7.0, 3.4), **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, made without pyplot. It is white so that it reads in a dark theme."""
    figure = Figure(figsize=size, dpi=DPI, layout="constrained", facecolor="white")
    axes = figure.subplots(rows, columns, **options)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


@dataclass(frozen=True, repr=False)
class Picture:
    """A figure with its alt text. It shows itself as the last line of a notebook cell."""

    figure: Figure
    alt: str

    def png(self) -> bytes:
        """The picture as the bytes of a PNG file."""
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=DPI, metadata={"Software": None})
        return buffer.getvalue()

    def save(self, path: str | Path) -> None:
        """Write the picture to a PNG file."""
        Path(path).write_bytes(self.png())

    def __repr__(self) -> str:
        return f"<Picture: {self.alt}>"

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        png = base64.b64encode(self.png()).decode()
        # JupyterLab gives a bare PNG no alt text. Viewers that refuse HTML fall back on the PNG.
        tag = f'<img alt="{html.escape(self.alt)}" src="data:image/png;base64,{png}">'
        data = {"text/html": tag, "image/png": png, "text/plain": repr(self)}
        return data, {"image/png": {"alt": self.alt}}
