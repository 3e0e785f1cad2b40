"""What a transformer attends to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddpkit.errors import UsageError
from ddpkit.plots.style import GREY, Picture, canvas

VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "→"})


def attention(named: Mapping[str, Any], tokens: Sequence[str], *, title: str) -> Picture:
    """A panel for each `(queries, keys)` matrix of weights. A weight of exactly zero is grey."""
    length, shapes = len(tokens), {np.shape(weights) for weights in named.values()}
    if shapes != {(length, length)}:
        raise UsageError(
            f"the weights have the shapes {sorted(shapes)}: for {length} tokens, pass one or more "
            f"of the shape {(length, length)}"
        )
    columns = min(len(named), 2)
    rows = -(-len(named) // columns)
    figure, grid = canvas(rows, columns, (1.2 + 3.5 * columns, 0.4 + 3.7 * rows), squeeze=False)
    labels = [token.translate(VISIBLE) for token in tokens]
    for panel, (name, weights) in zip(grid.flat, named.items(), strict=False):
        panel.set_facecolor(GREY)
        image = panel.imshow(np.ma.masked_equal(weights, 0), cmap="Blues", vmin=0, vmax=1)
        panel.set_xticks(range(length), labels, size=9, parse_math=False)
        panel.set_yticks(range(length), labels, size=9, parse_math=False)
        panel.tick_params(length=0)
        panel.set(xlabel="token looked at (key)", ylabel="token that looks (query)")
        panel.set_title(name, size=10, parse_math=False)
    for unused in grid.flat[len(named) :]:
        unused.set_visible(False)
    figure.colorbar(image, ax=grid, label="weight (grey: exactly 0)", shrink=0.8 / rows)
    figure.suptitle(title, parse_math=False)
    return Picture(figure, f"{title}. Attention weights, a row for each token: {', '.join(named)}.")
