"""The one-device step under `jit`: on one device, or split over many by the compiler."""

from jax.sharding import Mesh

from ddpkit.devices import Device
from ddpkit.sharding import Batch, make_mesh
from ddpkit.strategies.base import Strategy
from ddpkit.strategies.model_state import as_one_device
from ddpkit.strategies.objective import Objective
from ddpkit.strategies.state import Result, State


class Auto(Strategy):
    """No collective is written: the compiler sees a split batch, and inserts the all-reduce."""

    name = "auto"

    def compute(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        return as_one_device(lambda: objective.local(state, batch, train))


class Single(Auto):
    """Everything on the first device."""

    name = "single"

    def make_mesh(self, devices: list[Device]) -> Mesh:
        return make_mesh(devices[:1])
