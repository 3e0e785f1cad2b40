"""Data parallelism with `pmap`, as in Part I: every array has a leading axis of devices."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.errors import UsageError
from ddpkit.options import SUMMING, LossFn
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, replicate, shard, unreplicate
from ddpkit.strategies._core.leaves import merged
from ddpkit.strategies._core.model_state import require_synchronized
from ddpkit.strategies._core.objective import Metrics, Result, local_result, narrowed
from ddpkit.strategies._core.pacing import Paced
from ddpkit.strategies._core.precision import from_mixed, to_mixed
from ddpkit.strategies._core.state import State
from ddpkit.strategies._core.step import Step, apply_gradients
from ddpkit.strategies._core.strategy import Strategy
from ddpkit.strategies.tensor import DeviceSplit


@dataclass(frozen=True, eq=False)
class _PmapStep(Step):
    """What every device runs, from start to end, on its own copy of the state."""

    def __call__(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        result = self.over_mesh(self.loss_fn, state, batch, train=True)
        state, metrics = apply_gradients(
            self.optimizer,
            from_mixed(state),
            result,
            lambda params: self.loss_at(state, batch, params),
        )
        return to_mixed(state, self.half), metrics

    def over_mesh(self, loss_fn: LossFn, state: State, batch: Batch, train: bool) -> Result:
        if self.options.has_state and train and self.mesh.size > 1:
            require_synchronized(loss_fn, self.options, state, batch)
        result = self.on_device(loss_fn, state, batch, train)
        return result._replace(metrics=lax.psum(result.metrics, DATA_AXIS))

    def on_device(self, loss_fn: LossFn, state: State, batch: Batch, train: bool) -> Result:
        result = local_result(loss_fn, self.options, state, batch, train)
        (data_parallel,) = self.techniques
        return result._replace(grads=data_parallel.reduce(result.grads, None))  # the all-reduce

    def loss_at(self, state: State, batch: Batch, params: PyTree) -> Array:
        everywhere = DeviceSplit(DATA_AXIS, lax.psum)
        params = merged(everywhere.enter(params), state.params)
        trial = replace(state, params=narrowed(params, state.params))
        result = local_result(self.loss_fn, self.options, trial, batch, train=False)
        return everywhere.leave(result.metrics["loss"])


class Pmap(Strategy):
    """The same work on each device as `ddp`, with the whole step inside `pmap`."""

    name = "pmap"
    supports = Strategy.supports | SUMMING
    _step_type = _PmapStep

    def place_batch(self, batch: Batch) -> Batch:
        return shard(self._divisible(batch), self.devices)

    def _place(self, whole: State, fresh: bool) -> State:
        return replicate(super()._place(whole, fresh), self.devices)

    def _assembled(self, whole: State, fill: Any, fresh: bool) -> State:
        return replicate(super()._assembled(whole, fill, fresh), self.devices)

    def for_host(self, state: State) -> State:
        return unreplicate(state)

    def _is_placed(self, batch: Batch) -> bool:
        return all(np.shape(x)[:1] == (len(self.devices),) for x in jax.tree.leaves(batch))

    def _global_shapes(self, state: State, batch: Batch) -> tuple[State, Batch]:
        def one_copy(x: Any) -> Any:
            return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)

        def all_rows(x: Any) -> Any:
            return jax.ShapeDtypeStruct((x.shape[0] * x.shape[1], *x.shape[2:]), x.dtype)

        return jax.tree.map(one_copy, replace(state, opt_state=None)), jax.tree.map(all_rows, batch)

    def _on_the_mesh(self, state: State) -> State:
        def copies(x: jax.Array) -> jax.Array:  # they lie there already, along the device axis
            each = [piece.data.reshape(x.shape[1:]) for piece in x.addressable_shards]
            everywhere = NamedSharding(self.mesh, P())
            return jax.make_array_from_single_device_arrays(x.shape[1:], everywhere, each)

        return jax.tree.map(copies, state)

    def _compile(self, fn: Any, donate: bool = False) -> Paced:
        if self._spans_processes:
            raise UsageError("the strategy pmap runs in one process only: use the strategy ddp")

        def drop_device_axis(output: Any) -> Any:
            if isinstance(output, tuple) and isinstance(output[0], State):
                return output[0], _first_copy(output[1])  # the state keeps it, for the next step
            return _first_copy(output)

        donated = (0,) if donate else ()
        mapped = jax.pmap(fn, DATA_AXIS, devices=self.devices, donate_argnums=donated)
        return Paced(mapped, self.devices, drop_device_axis)


def _first_copy(tree: PyTree) -> PyTree:
    """Like `unreplicate`, but the arrays stay on their device, so that nothing waits for them."""

    def first(x: Any) -> Any:
        held = x if isinstance(x, jax.core.Tracer) else x.addressable_data(0)
        return held.reshape(-1, *x.shape[1:])[0]

    return jax.tree.map(first, tree)
