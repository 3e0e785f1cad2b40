"""A technique is what happens along one axis of the mesh. A strategy has one on each axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ddpkit.sharding import PyTree
from ddpkit.strategies.engine.layout import Cut
from ddpkit.strategies.engine.loss import Result, Work, forward_and_backward

Passes: TypeAlias = Callable[[Work], Result]  # The forward and backward pass over a microbatch.


class Parameter(NamedTuple):
    """One parameter array, as it is shown to a technique that may shard it.

    - `name`, `shape`: its path, as in "blocks/up/kernel", and its unsharded shape.
    - `stacked`: whether its axis 0 counts the layers of a `LayeredModel`.
    - `taken`: its axes that other techniques have sharded already.
    - `model`: the `loss_fn`.
    - `mesh_axis`, `devices`: the technique's mesh axis, and the number of devices along it.
    - `note(remark)`: adds a remark to the strategy's `notes`.
    """

    name: str
    shape: tuple[int, ...]
    stacked: bool
    taken: tuple[int, ...]
    model: Any
    mesh_axis: str
    devices: int
    note: Callable[[str], None]

    def cut_evenly(self, axis: int) -> Cut:
        """Shard the array's `axis`. If the devices do not divide it, zeros pad the last shards."""
        return Cut.evenly(axis, self.mesh_axis, self.shape[axis], self.devices)


@dataclass(frozen=True, eq=False)
class Technique:
    """How the work is divided along the mesh axis `axis`. A field that is left out does nothing.

    `run`, `passes`, `reduce` and `share` are called on each device, under `shard_map` with
    `check_vma=False`, so JAX inserts no collective of its own. `layouts` has the structure of the
    parameters, and says how each one is sharded.

    - `batch_axis`: the axis of the batch's arrays to shard. It is 0 for the examples.
    - `cut(parameter)`: how a parameter, its gradient and its optimizer state are sharded, as a
      `Cut`. None leaves them replicated.
    - `run(passes, work)`: wraps the forward and backward pass of one microbatch. It calls
      `passes(work)`, and may change what goes in and what comes out. Uneven shards are padded, so
      call the cut's `unpad` after an all-gather, and its `pad` before a reduce-scatter.
    - `passes(work)`: replaces the plain forward and backward pass, as a pipeline does. It splits
      `work.batch` into `microbatches`.
    - `reduce(grads, layouts)`: sums the gradients along this axis, once a step. It returns this
      device's shard of the sum. The loss is already divided for the global batch.
    - `share(params, layouts)`: all-gathers the updated parameters. They then stay replicated
      along this axis, and `cut` applies only to the gradients and the optimizer state.
    - `by_compiler`: these functions run under plain `jit` instead, on unsharded shapes.
    """

    axis: str
    batch_axis: int | None = None
    cut: Callable[[Parameter], Cut | None] = lambda parameter: None
    run: Callable[[Passes, Work], Result] = lambda passes, work: passes(work)
    passes: Passes = forward_and_backward
    microbatches: int = 1
    reduce: Callable[[PyTree, PyTree], PyTree] = lambda grads, layouts: grads
    share: Callable[[PyTree, PyTree], PyTree] | None = None
    by_compiler: bool = False
