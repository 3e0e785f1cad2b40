"""What a training step reads and writes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import Mesh

from ddpkit.sharding import PyTree
from ddpkit.strategies.engine.layout import Layout, Layouts
from ddpkit.strategies.engine.params import ParamRoles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """Everything that changes in training.

    From `place` and `step` it is sharded over the devices as the strategy decides. From
    `gather_state` it is unsharded: the same NumPy arrays under every strategy and precision.
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    step: Any
    loss_scale: Any = None  # A LossScale under float16, and otherwise None.
    layouts: Layouts = field(default=Layouts(), metadata={"static": True}, repr=False)
    roles: ParamRoles = field(default=ParamRoles(), metadata={"static": True}, repr=False)

    def unpadded(self, mesh: Mesh) -> "State":
        """Under `jit`: every array in its true shape, and still sharded."""
        params, opt_state = self.layouts.unpad((self.params, self.opt_state), mesh)
        return replace(self, params=params, opt_state=opt_state)

    def map(self, fn: Callable[[Layout, Any], Any]) -> "State":
        """Apply `fn(layout, leaf)`. Only the parameters and the optimizer state are sharded."""
        params, opt_state = self.layouts.map(fn, (self.params, self.opt_state))
        rest = Layouts().map(fn, replace(self, params=None, opt_state=None))
        return replace(rest, params=params, opt_state=opt_state)
