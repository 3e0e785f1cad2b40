"""Mixed precision: 16-bit weights for the passes, and float32 master weights for the optimizer."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpkit.devices import Device, has_bfloat16
from ddpkit.sharding import PyTree, leaf_name
from ddpkit.strategies.engine.params import combine
from ddpkit.strategies.engine.state import State

FIRST_SCALE = 2.0**15
STEPS_BEFORE_DOUBLING = 2000


class MasterWeights(NamedTuple):
    """The optimizer state in mixed precision. Updates too small for 16 bits add up in `master`."""

    master: PyTree
    inner: PyTree


class LossScale(NamedTuple):
    """The factor that lifts small gradients into float16's range, and how long it has held."""

    scale: Any
    good_steps: Any

    def updated(self, finite: Array) -> "LossScale":
        """Dynamic loss scaling: halve after an overflow, and double after many good steps."""
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        grow = good_steps == STEPS_BEFORE_DOUBLING
        factor = jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.maximum(self.scale * factor, 1.0), jnp.where(grow, 0, good_steps))


def half_dtype(precision: str, device: Device) -> Any:
    """The 16-bit type that `precision` means on this device, or None for float32."""
    if precision == "mixed":
        precision = "bfloat16" if has_bfloat16(device) else "float16"
    return None if precision == "float32" else jnp.dtype(precision)


def first_loss_scale(half: Any) -> LossScale | None:
    """bfloat16 has the range of float32, so only float16 needs a scale."""
    needed = half is not None and half == jnp.float16
    return LossScale(np.float32(FIRST_SCALE), np.int32(0)) if needed else None


def to_mixed_precision(state: State, half: Any) -> State:
    """The state with 16-bit parameters, and float32 master weights in its optimizer state.

    Without `half`, only the parameters that were given in 16 bits are cast back.
    """
    given_dtypes = dict(state.roles.half_dtypes)
    if half is None and not given_dtypes:
        return state

    def to_half(path: Any, x: Any) -> Any:
        dtype = given_dtypes.get(leaf_name(path)) if half is None else half
        return None if dtype is None or jnp.iscomplexobj(x) else x.astype(dtype)

    half_params = jax.tree.map_with_path(to_half, state.roles.trainable(state.params))
    master = jax.tree.map(
        lambda x, master: x if x is None else master,
        half_params,
        state.params,
        is_leaf=lambda x: x is None,
    )
    params = combine(half_params, state.params)
    return replace(state, params=params, opt_state=MasterWeights(master, state.opt_state))


def to_float32(state: State) -> State:
    """The inverse of `to_mixed_precision`."""
    if not isinstance(state.opt_state, MasterWeights):
        return state
    params = combine(state.opt_state.master, state.params)
    return replace(state, params=params, opt_state=state.opt_state.inner)
