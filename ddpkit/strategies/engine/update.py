"""The optimizer's update, and the conversions around it.

Between steps a state is *stored*: sharded, padded, and perhaps in 16 bits. The optimizer runs under
plain `jit` on float32 arrays without padding, which are still sharded. So a gradient norm is
that of the whole array, and the compiler inserts the communication that it needs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.options import LossFn
from ddpkit.sharding import Batch, PyTree
from ddpkit.strategies.engine.loss import Metrics, Result, cast_like, unsharded_result
from ddpkit.strategies.engine.model_state import as_one_device
from ddpkit.strategies.engine.params import combine
from ddpkit.strategies.engine.placement import Placement
from ddpkit.strategies.engine.precision import to_float32, to_mixed_precision
from ddpkit.strategies.engine.state import State


def apply_gradients(
    optimizer: optax.GradientTransformation,
    state: State,
    result: Result,
    loss_at: Callable[[PyTree], Array],
) -> tuple[State, Metrics]:
    """One optimizer step on a float32 state. Only a line search calls `loss_at`."""
    trainable = state.roles.trainable(state.params)
    grads = cast_like(result.grads, trainable)
    if state.loss_scale is not None:
        grads = jax.tree.map(lambda g: g / state.loss_scale.scale, grads)
    metrics = {**result.metrics, "grad_norm": optax.tree.norm(grads)}
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        grads, state.opt_state, trainable, value=metrics["loss"], grad=grads, value_fn=loss_at
    )
    params = combine(optax.apply_updates(trainable, updates), state.params)
    new = replace(state, params=params, opt_state=opt_state, model_state=result.model_state)
    if state.loss_scale is not None:  # A step whose gradient overflowed float16 is skipped.
        finite = jnp.isfinite(metrics["grad_norm"])
        new = jax.tree.map(lambda after, before: jnp.where(finite, after, before), new, state)
        new = replace(new, loss_scale=state.loss_scale.updated(finite))
        metrics |= {"loss_scale": state.loss_scale.scale, "skipped": ~finite}
    return replace(new, step=state.step + 1), metrics


def to_optimizer(placement: Placement, state: State) -> State:
    """A stored state as the optimizer takes it."""
    return to_float32(state).unpadded(placement.mesh)


def to_storage(placement: Placement, half_dtype: Any, state: State) -> State:
    """The inverse of `to_optimizer`. ZeRO-1 and ZeRO-2 all-gather their updated parameters here."""
    state, mesh = to_mixed_precision(state, half_dtype), placement.mesh
    if not state.layouts.any_sharded:
        return lax.with_sharding_constraint(state, NamedSharding(mesh, P()))
    state = state.map(lambda layout, x: layout.constrain(x, mesh))
    layouts = state.layouts.like(state.params)
    gathered_axes: list[str] = []
    for technique in placement.techniques:
        if share := technique.share:
            before = state.layouts.specs(state.params, without=gathered_axes)
            gathered_axes.append(technique.axis)
            after = state.layouts.specs(state.params, without=gathered_axes)
            gather = placement.on_each_device(lambda x, fn=share: fn(x, layouts), (before,), after)
            state = replace(state, params=gather(state.params))
    return state


def loss_at(
    placement: Placement, loss_fn: LossFn, state: State, batch: Batch, params: PyTree
) -> Array:
    """The loss at other trainable parameters, for a line search. The compiler partitions it."""
    stored = state.layouts.unpad(state.params, placement.mesh)
    trial = replace(state, params=cast_like(combine(params, stored), stored))
    result = as_one_device(
        lambda: unsharded_result(loss_fn, placement.options, trial, batch, False)
    )
    return result.metrics["loss"]
