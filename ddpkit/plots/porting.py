"""A diagram of how published weights are rearranged to fit another program."""

from typing import Any

from matplotlib.patches import Rectangle

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import Picture, canvas, ink_on, series_colour

_SHOWN = 3  # layers, and heads


def conversion(theirs: str, ours: str) -> Picture:
    """Rename, stack and reorder, for the matrix of queries, keys and values.

    `theirs` is its published name, with `{}` for the layer's number.
    """
    figure, panel = canvas(size=(7.0, 3.9))
    panel.set(xlim=(0, 10), ylim=(5.5, 0))
    panel.set_axis_off()

    _text(panel, 0, 0.2, "Rename and stack", weight="bold", size=11)
    for layer in range(_SHOWN):
        y = 0.65 + 0.55 * layer
        _card(panel, 0.1, y, 3.7, 0.42, theirs.format(layer), "white")
        left, top = 6.3 + 0.35 * layer, 0.65 + 0.42 * layer
        _card(panel, left, top, 2.6, 0.75, "", "white")
        _text(panel, left + 0.1, top + 0.22, f"[{layer}]")
        arrow(
            panel, (3.9, y + 0.21), (left - 0.05, top + 0.22), colour="#666666", heads="->", gap=2
        )
    _text(panel, 7.95, 2.5, ours, ha="center")

    _text(panel, 0, 2.9, "Reorder the columns", weight="bold", size=11)
    _text(panel, 0.1, 3.55, "published:\n[Q|K|V]")
    _text(panel, 0.1, 5.05, "ours:\nhead by head")
    for kind, letter in enumerate("qkv"):
        for head in range(_SHOWN):
            before, after = (1.8 + 0.9 * i for i in (kind * _SHOWN + head, head * 3 + kind))
            for left, top in ((before, 3.3), (after, 4.8)):
                _card(panel, left, top, 0.9, 0.5, f"{letter}{head}", series_colour(kind))
            ends = (before + 0.45, 3.82), (after + 0.45, 4.78)
            arrow(panel, *ends, colour=series_colour(kind), heads="->", gap=2)
    alt = (
        f"The matrices {theirs.format(0)}, {theirs.format(1)} and so on become one stack, {ours}. "
        "Their columns move from q0 q1 q2 k0 k1 k2 v0 v1 v2 to q0 k0 v0 q1 k1 v1 q2 k2 v2."
    )
    return Picture(figure, alt)


def _card(panel: Any, x: float, y: float, width: float, height: float, text: str, fc: str) -> None:
    panel.add_patch(Rectangle((x, y), width, height, fc=fc, ec="#444444"))
    _text(panel, x + width / 2, y + height / 2, text, ha="center", color=ink_on(fc))


def _text(panel: Any, x: float, y: float, text: str, size: int = 10, **look: Any) -> None:
    panel.text(x, y, text, size=size, va="center", parse_math=False, **look)
