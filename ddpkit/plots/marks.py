"""The marks that diagrams share: labels, boxes and arrows. On a `sheet`, lengths are in inches."""

from typing import Any, TypeAlias

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ddpkit.plots.style import GREY, canvas, ink_on

Point: TypeAlias = tuple[float, float]

WIDTH = 7.0


def sheet(height: float, title: str) -> tuple[Figure, Any]:
    """An empty drawing, with y running down from below its title."""
    figure, axes = canvas(size=(WIDTH, height + 0.4))
    figure.set_layout_engine("none")
    axes.set_position((0, 0, 1, 1))
    axes.set(xlim=(0, WIDTH), ylim=(height, -0.4))
    axes.set_axis_off()
    label(axes, (WIDTH / 2, -0.2), title, size=12)
    return figure, axes


def label(axes: Any, at: Point, text: str, **style: Any) -> None:
    axes.text(*at, text, **{"ha": "center", "va": "center", "size": 9, **style})


def box(axes: Any, at: Point, size: Point, text: str = "", colour: str = "white") -> None:
    """A box around the point `at`. A grey one is a copy, and is hatched."""
    corner = (at[0] - size[0] / 2, at[1] - size[1] / 2)
    copy = colour == GREY
    edge: dict[str, Any] = {"ec": "#888888", "hatch": "////"} if copy else {"ec": "#444444"}
    axes.add_patch(Rectangle(corner, *size, fc=colour, lw=0.8, **edge))
    backing = {"fc": GREY, "ec": "none", "pad": 1} if copy else None
    label(axes, at, text, color=ink_on(colour), bbox=backing)


def arrow(
    axes: Any,
    *points: Point,
    colour: str = "#444444",
    heads: str = "-|>",
    gap: float = 0,
    **style: Any,
) -> None:
    """A line through `points`, with a head at the last. `gap` shortens each end, in 1/72 inch."""
    if len(points) > 2:
        axes.plot(*zip(*points[:-1], strict=True), color=colour, linewidth=1)
    look = {"arrowstyle": heads, "color": colour, "lw": 1, "shrinkA": gap, "shrinkB": gap}
    axes.annotate("", points[-1], points[-2], arrowprops=look | style)
