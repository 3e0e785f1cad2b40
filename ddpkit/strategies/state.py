"""What a training step reads and writes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax

from ddpkit.sharding import PyTree
from ddpkit.strategies.layout import Layouts

Metrics: TypeAlias = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """Everything that changes in training.

    From `place` and `step` it lies on the devices as the strategy likes. From `gather_state` it is
    whole: the same NumPy arrays under every strategy, device count and precision.
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    step: Any
    loss_scale: Any = None  # a LossScale with float16, else None
    layouts: Layouts = field(default=Layouts(), metadata={"static": True}, repr=False)


class Result(NamedTuple):
    """What the forward and backward passes over a batch give."""

    grads: PyTree
    metrics: Metrics
    model_state: PyTree
