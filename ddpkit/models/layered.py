"""A model as `embed`, a stack of `block`s and `head`: the form that can be split over devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpkit.sharding import Batch, PyTree


class Split:
    """Marks the parts of a model that can be cut into shares. Here one share has it all."""

    def enter(self, x: Array) -> Array:
        """`x` goes into a part of which each share computes a piece."""
        return x

    def leave(self, x: Array) -> Array:
        """The sum of `x` over the shares, which ends such a part."""
        return x

    def max(self, x: Array) -> Array:
        """The largest `x` of any share, as a constant."""
        return lax.stop_gradient(x)

    def start(self, size: int) -> Array | int:
        """Where this share begins, among rows or heads of which each share holds `size`."""
        return 0


WHOLE = Split()


@dataclass(frozen=True, eq=False)
class LayeredModel:
    """A `loss_fn` that shows its layers.

    Its parameters are a dict. The leaves under "blocks" have one row for each layer. All other
    entries go to both `embed` and `head`, which may therefore share weights.
    """

    embed: Callable[[PyTree, Batch, Split], Array]
    block: Callable[
        [PyTree, Array, Batch, Array, Split], Array
    ]  # (weights, h, batch, layer, split)
    head: Callable[[PyTree, Array, Batch, Split], Any]  # one loss an example or token
    split_axes: Mapping[str, int] = field(default_factory=dict)  # leaf name to the axis to cut
    paddable: frozenset[str] = frozenset()  # leaves whose last share may end in rows of zeros
    units: Mapping[str, int] = field(default_factory=dict)  # what no cut may go through: heads
    layer_costs: Sequence[float] | None = None  # for balancing stages; equal by default
    unroll: bool = False  # compile each layer on its own, and not as a loop
    split: Split = WHOLE
    remat: bool = False

    def __call__(self, params: PyTree, batch: Batch) -> Any:
        return self.head(ends(params), self.hidden(params, batch), batch, self.split)

    def hidden(self, params: PyTree, batch: Batch) -> Array:
        """The activations that reach the head."""
        h = self.embed(ends(params), batch, self.split)
        return self.run_blocks(params["blocks"], h, batch)

    def run_blocks(
        self, blocks: PyTree, h: Array, batch: Batch, first: Any = 0, count: Any = None
    ) -> Array:
        """Apply stacked blocks as the layers from `first` on; only `count` of them, if given."""

        def apply(weights: PyTree, h: Array, row: Any) -> Array:
            def run() -> Array:
                return self.block(weights, h, batch, first + row, self.split)

            return run() if count is None else lax.cond(row < count, run, lambda: h)

        if self.remat:  # keep each block's input alone, and redo the rest in the backward pass
            apply = jax.checkpoint(apply, prevent_cse=False)
        elif self.unroll:  # a loop copies what the backward pass needs into stacks, and out again
            leaves, structure = jax.tree.flatten(blocks)
            for row, weights in enumerate(zip(*map(jnp.unstack, leaves), strict=True)):
                h = apply(jax.tree.unflatten(structure, weights), h, row)
            return h
        rows = jnp.arange(layer_count(blocks))
        return lax.scan(lambda h, at: (apply(at[0], h, at[1]), None), h, (blocks, rows))[0]


def ends(params: PyTree) -> dict[str, PyTree]:
    """The parameters outside the blocks."""
    return {name: value for name, value in params.items() if name != "blocks"}


def layer_count(blocks: PyTree) -> int:
    """How many layers are stacked in `blocks`."""
    return jax.tree.leaves(blocks)[0].shape[0]
