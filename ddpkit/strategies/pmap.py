"""Data parallelism with `jax.pmap`, as in Part I of the course.

The whole step runs inside `pmap`: every device computes the gradient of its shard of the batch,
all-reduces it, and updates its own replica of the state.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax

from ddpkit.errors import UsageError
from ddpkit.options import LossFn
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, shard
from ddpkit.strategies.engine.loss import Metrics, Result, cast_like, unsharded_result
from ddpkit.strategies.engine.model_state import require_synchronized
from ddpkit.strategies.engine.params import combine
from ddpkit.strategies.engine.placement import Placement
from ddpkit.strategies.engine.precision import to_float32, to_mixed_precision
from ddpkit.strategies.engine.state import State
from ddpkit.strategies.engine.step import device_step
from ddpkit.strategies.engine.update import apply_gradients
from ddpkit.strategies.strategy import Strategy
from ddpkit.strategies.tensor import DeviceSplit


class PmapStrategy(Strategy):
    """The same work and the same state as `ddp`. A placed batch has a leading axis of devices."""

    def place_batch(self, batch: Batch) -> Batch:
        return shard(self._padded(batch), self.devices)

    def _compile(self, fn: Callable[..., Any], donated: tuple[int, ...]) -> Any:
        if self._spans_processes:
            raise UsageError("the strategy pmap runs in one process only: use the strategy ddp")
        # None marks what is replicated: the state that goes in, and everything that comes out.
        axes: Any = {"in_axes": (None, 0), "out_axes": None}
        return jax.pmap(fn, DATA_AXIS, **axes, devices=self.devices, donate_argnums=donated)

    def _run(
        self, placement: Placement, loss_fn: LossFn, train: bool, state: State, batch: Batch
    ) -> Result:
        if train:
            require_synchronized(loss_fn, self.options, self.mesh, state, batch)
        return device_step(placement, loss_fn, train, state, batch)

    def _train_step(
        self, placement: Placement, state: State, batch: Batch
    ) -> tuple[State, Metrics]:
        def loss_at(params: PyTree) -> Array:
            # A line search differentiates this. Megatron's f and g all-reduce in both passes.
            devices = DeviceSplit(DATA_AXIS, lax.psum)
            params = cast_like(combine(devices.enter(params), state.params), state.params)
            trial = replace(state, params=params)
            result = unsharded_result(self.loss_fn, self.options, trial, batch, train=False)
            return devices.leave(result.metrics["loss"])

        result = self._run(placement, self.loss_fn, True, state, batch)
        new_state, metrics = apply_gradients(self.optimizer, to_float32(state), result, loss_at)
        return to_mixed_precision(new_state, self.half_dtype), metrics

    def _global_batch(self, placed: Batch) -> Batch:
        def without_device_axis(x: Any) -> jax.ShapeDtypeStruct:
            if x.shape[:1] != (len(self.devices),) or x.ndim < 2:
                raise UsageError("the batch is not placed: pass strategy.place_batch(batch)")
            return jax.ShapeDtypeStruct((x.shape[0] * x.shape[1], *x.shape[2:]), x.dtype)

        return jax.tree.map(without_device_axis, placed)
