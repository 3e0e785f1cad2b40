"""The gradient of a global batch, on any mesh. Strategies differ only in their techniques."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.options import LossFn
from ddpkit.sharding import Batch
from ddpkit.strategies.engine.loss import (
    Result,
    Work,
    accumulate,
    forward_and_backward,
    global_weight,
)
from ddpkit.strategies.engine.model_state import require_synchronized
from ddpkit.strategies.engine.placement import Placement
from ddpkit.strategies.engine.state import State

REPLICATED: Any = P()


def device_step(
    placement: Placement, loss_fn: LossFn, train: bool, state: State, batch: Batch
) -> Result:
    """What one device runs: the gradient of its own examples, reduced over every mesh axis.

    With `train=False` there is no backward pass, and only the metrics are computed.
    """
    techniques, batch_axes = placement.techniques, placement.batch_axes
    work = Work.of(loss_fn, placement.options, state, batch, global_weight(batch, batch_axes))
    devices = math.prod(lax.axis_size(axis) for axis in batch_axes)
    work = replace(work, train=train, alone=devices * placement.microbatches == 1)

    # A pipeline brings its own passes. Each technique wraps them, with the first one outermost.
    own_passes = (each.passes for each in techniques if each.passes is not forward_and_backward)
    passes = next(own_passes, forward_and_backward)
    for technique in reversed(techniques):
        passes = partial(technique.run, passes)
    grads, metrics, model_state = accumulate(passes, work)

    grads, layouts = state.roles.trainable(grads), state.roles.trainable(work.layouts)
    for technique in techniques if train else ():
        grads = technique.reduce(grads, layouts)
    return Result(grads, lax.psum(metrics, batch_axes), model_state)


def mesh_step(
    placement: Placement, loss_fn: LossFn, train: bool, state: State, batch: Batch
) -> Result:
    """`device_step` on every device. Each gradient comes back sharded as its layout says."""
    if placement.by_compiler:  # We only annotate the batch, and the compiler shards it.
        by_example = NamedSharding(placement.mesh, P(placement.batch_axes))
        batch = lax.with_sharding_constraint(batch, by_example)
    elif train:
        require_synchronized(loss_fn, placement.options, placement.mesh, state, batch)

    state = replace(state, opt_state=None)
    state_specs = jax.tree.map(lambda _: REPLICATED, state)
    state_specs = replace(state_specs, params=placement.param_specs(state))
    grad_specs = state.layouts.specs(state.roles.trainable(state.params)) if train else None
    return placement.on_each_device(
        partial(device_step, placement, loss_fn, train),
        in_specs=(state_specs, placement.batch_specs(batch)),
        out_specs=Result(grad_specs, REPLICATED, REPLICATED),
    )(state, batch)
