"""The marks that diagrams share: blank canvases, labels, boxes and arrows.

Lengths are in the axes' own coordinates, which on a `sheet` are inches.
"""

from typing import Any, TypeAlias

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ddpkit.plots.style import GREY, canvas, device_colour, text_colour

Point: TypeAlias = tuple[float, float]
Size: TypeAlias = tuple[float, float]  # width, height
Limits: TypeAlias = tuple[float, float]

WIDTH = 7.0


def hide_axes(axes: Any, xlim: Limits, ylim: Limits) -> None:
    """Turn a panel into a blank drawing area with these limits."""
    axes.set(xlim=xlim, ylim=ylim)
    axes.set_axis_off()


def diagram(size: Size, xlim: Limits, ylim: Limits) -> tuple[Figure, Any]:
    """A blank figure of `size` inches, whose coordinates run between the given limits."""
    figure, axes = canvas(size=size)
    hide_axes(axes, xlim, ylim)
    return figure, axes


def sheet(height: float, title: str = "") -> tuple[Figure, Any]:
    """A blank figure whose coordinates are inches, with y running down from below the title."""
    top = -0.4 if title else 0
    figure, axes = diagram((WIDTH, height - top), xlim=(0, WIDTH), ylim=(height, top))
    figure.set_layout_engine("none")
    axes.set_position((0, 0, 1, 1))
    if title:
        label(axes, (WIDTH / 2, -0.2), title, size=12)
    return figure, axes


def label(axes: Any, at: Point, text: str, **style: Any) -> None:
    """Write `text`, centred on `at` unless `style` says otherwise."""
    axes.text(*at, text, **{"ha": "center", "va": "center", "size": 9, **style})


def rectangle(
    axes: Any,
    corner: Point,
    size: Size,
    text: str = "",
    font: dict[str, Any] | None = None,
    **style: Any,
) -> None:
    """Draw a rectangle from `corner`, with `text` centred in a colour that reads on its fill."""
    patch = axes.add_patch(Rectangle(corner, *size, **style))
    if text:
        centre = corner[0] + size[0] / 2, corner[1] + size[1] / 2
        label(axes, centre, text, color=text_colour(patch.get_facecolor()), **(font or {}))


def box(axes: Any, at: Point, size: Size, text: str = "", colour: str = "white") -> None:
    """Draw a box centred on `at`. A grey box stands for a replicated array, and is hatched."""
    corner = (at[0] - size[0] / 2, at[1] - size[1] / 2)
    replicated = colour == GREY
    edge: dict[str, Any] = {"ec": "#888888", "hatch": "////"} if replicated else {"ec": "#444444"}
    rectangle(axes, corner, size, fc=colour, lw=0.8, **edge)
    background = {"fc": GREY, "ec": "none", "pad": 1} if replicated else None
    label(axes, at, text, color=text_colour(colour), bbox=background)


def sharded_array(axes: Any, at: Point, size: Size, devices: int, *, by_rows: bool) -> None:
    """Draw a matrix centred on `at`, with each shard in its device's colour."""
    (x, y), (width, height) = at, size
    for i in range(devices):
        offset = (i + 0.5) / devices - 0.5
        centre = (x, y + offset * height) if by_rows else (x + offset * width, y)
        shard = (width, height / devices) if by_rows else (width / devices, height)
        box(axes, centre, shard, str(i), device_colour(i))


def arrow(
    axes: Any,
    *points: Point,
    colour: str = "#444444",
    heads: str = "-|>",
    gap: float = 0,
    **style: Any,
) -> None:
    """Draw an arrow through `points`. `gap` shortens each end, in units of 1/72 inch."""
    if len(points) > 2:
        axes.plot(*zip(*points[:-1], strict=True), color=colour, linewidth=1)
    defaults = {"arrowstyle": heads, "color": colour, "lw": 1, "shrinkA": gap, "shrinkB": gap}
    axes.annotate("", points[-1], points[-2], arrowprops=defaults | style)
