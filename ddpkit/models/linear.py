"""A linear layer and its squared error, for one point or with any batch axes in front."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ddpkit.errors import UsageError

Params: TypeAlias = dict[str, jax.Array]


def init(key: jax.Array, inputs: int, outputs: int) -> Params:
    """Random weights, scaled so that outputs vary about as much as inputs, and a zero bias."""
    return {"w": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "b": jnp.zeros(outputs)}


def predict(params: Params, x: ArrayLike) -> jax.Array:
    """`(..., inputs)` to `(..., outputs)`."""
    return jnp.matmul(x, params["w"]) + params["b"]


def loss(params: Params, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The squared error summed over the outputs: one number for each point."""
    prediction = predict(params, x)
    if jnp.shape(y) != prediction.shape:  # (B, 1) minus (B,) would silently broadcast to (B, B)
        raise UsageError(f"y has shape {jnp.shape(y)}: reshape it to {prediction.shape}")
    return jnp.sum((prediction - y) ** 2, axis=-1)
