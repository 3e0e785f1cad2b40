"""Lesson 17's figure: how published weights are converted to our model's layout."""

from functools import partial

from ddpkit.plots.marks import arrow, diagram, label, rectangle
from ddpkit.plots.style import Picture, series_colour

_COUNT = 3  # The diagram shows this many layers, and this many heads.
_label = partial(label, ha="left", size=10, parse_math=False)
_box = partial(rectangle, font={"size": 10, "parse_math": False}, ec="#444444")


def conversion(theirs: str, ours: str) -> Picture:
    """How the QKV weight matrices are renamed and stacked, and their columns reordered.

    `theirs` is a matrix's published name, with `{}` for the layer's number.
    """
    figure, panel = diagram((7.0, 3.9), xlim=(0, 10), ylim=(5.5, 0))

    _label(panel, (0, 0.2), "Rename and stack", weight="bold", size=11)
    for layer in range(_COUNT):
        y = 0.65 + 0.55 * layer
        _box(panel, (0.1, y), (3.7, 0.42), theirs.format(layer), fc="white")
        left, top = 6.3 + 0.35 * layer, 0.65 + 0.42 * layer
        _box(panel, (left, top), (2.6, 0.75), "", fc="white")
        _label(panel, (left + 0.1, top + 0.22), f"[{layer}]")
        arrow(
            panel, (3.9, y + 0.21), (left - 0.05, top + 0.22), colour="#666666", heads="->", gap=2
        )
    _label(panel, (7.95, 2.5), ours, ha="center")

    _label(panel, (0, 2.9), "Reorder the columns", weight="bold", size=11)
    _label(panel, (0.1, 3.55), "published:\n[Q|K|V]")
    _label(panel, (0.1, 5.05), "ours:\nhead by head")
    for kind, letter in enumerate("qkv"):
        for head in range(_COUNT):
            before, after = (1.8 + 0.9 * i for i in (kind * _COUNT + head, head * 3 + kind))
            for left, top in ((before, 3.3), (after, 4.8)):
                _box(panel, (left, top), (0.9, 0.5), f"{letter}{head}", fc=series_colour(kind))
            ends = (before + 0.45, 3.82), (after + 0.45, 4.78)
            arrow(panel, *ends, colour=series_colour(kind), heads="->", gap=2)
    alt = (
        f"The matrices {theirs.format(0)}, {theirs.format(1)} and so on become one stack, {ours}. "
        "Their columns move from q0 q1 q2 k0 k1 k2 v0 v1 v2 to q0 k0 v0 q1 k1 v1 q2 k2 v2."
    )
    return Picture(figure, alt)
