"""Data parallelism with `pmap`, where every array has a leading axis of devices."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh

from ddpkit.devices import Device
from ddpkit.errors import UsageError
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, replicate, shard, unreplicate
from ddpkit.strategies import update
from ddpkit.strategies.auto import Single
from ddpkit.strategies.ddp import DDP
from ddpkit.strategies.objective import Objective, narrowed
from ddpkit.strategies.options import Options
from ddpkit.strategies.pacing import Paced
from ddpkit.strategies.state import Result, State
from ddpkit.strategies.tensor import DeviceSplit


class Pmap(DDP):
    """The same work on each device as `ddp`, with the whole step inside `pmap`."""

    name = "pmap"

    def make_mesh(self, devices: list[Device]) -> Mesh:
        if len({device.process_index for device in devices}) > 1:
            raise UsageError("the strategy pmap runs in one process only: use the strategy ddp")
        return super().make_mesh(devices)

    def compute(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        self._require_shared_state(objective, state, batch, train)
        return self._summed(objective, state, batch, train)

    def place_batch(self, batch: Batch) -> Batch:
        return shard(self._divisible(batch), self.devices)

    def for_host(self, state: State) -> State:
        return unreplicate(state)

    def _compile(self, fn: Any, donate: bool = False) -> Paced:
        def drop_device_axis(output: Any) -> Any:
            if fn == self._step:  # the state keeps its axis, for the next step
                return output[0], _first_copy(output[1])
            return _first_copy(output)

        donated = (0,) if donate else ()
        mapped = jax.pmap(fn, DATA_AXIS, devices=self.devices, donate_argnums=donated)
        return Paced(mapped, self.devices, drop_device_axis)

    def _place(self, whole: State, fresh: bool) -> State:
        options = Options(precision=self.options.precision, has_state=self.options.has_state)
        single = Single(self.loss_fn, self.optimizer, self.devices, options)
        return replicate(single._place(whole, fresh), self.devices)

    def _stored(self, state: State) -> State:
        return update.to_mixed(state, self.half)

    def _loss_at(self, state: State, batch: Batch, params: PyTree) -> Array:
        everywhere = DeviceSplit(DATA_AXIS, lax.psum)
        trial = replace(state, params=narrowed(everywhere.enter(params), state.params))
        result = Objective(self.loss_fn, self.options).local(trial, batch, train=False)
        return everywhere.leave(result.metrics["loss"])


def _first_copy(tree: PyTree) -> PyTree:
    """Like `unreplicate`, but the arrays stay on their device, so that nothing waits for them."""
    return jax.tree.map(
        lambda x: (x if isinstance(x, jax.core.Tracer) else x.addressable_data(0)).reshape(
            -1, *x.shape[1:]
        )[0],
        tree,
    )
