"""The GPT's arithmetic. Letters after a name give its shape: Batch, Time, Heads, Features."""

import jax
import jax.numpy as jnp
from jax import Array

from ddpkit.models.layered import Split


def normalize(x: Array) -> Array:
    """Mean 0 and variance 1 along the last axis, computed in float32."""
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return (centred * jax.lax.rsqrt(variance + 1e-5)).astype(x.dtype)


def gelu(x: Array) -> Array:
    """GPT-2's activation function."""
    return jax.nn.gelu(x, approximate=True)


def causal_attention(q_BTHF: Array, k_BTHF: Array, v_BTHF: Array, keep_BHTT: Array | None) -> Array:
    """Each position's average of the values up to it. `keep_BHTT` is a dropout mask."""
    length, features = q_BTHF.shape[1], q_BTHF.shape[3]
    scores = jnp.einsum("bqhf,bkhf->bhqk", q_BTHF, k_BTHF, preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tri(length, dtype=bool), scores * features**-0.5, -jnp.inf)
    weights = jax.nn.softmax(scores)
    if keep_BHTT is not None:
        weights *= keep_BHTT
    return jnp.einsum("bhqk,bkhf->bqhf", weights.astype(v_BTHF.dtype), v_BTHF)


def dropout_mask(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    """Zero with probability `rate`, and elsewhere the factor that keeps the mean unchanged."""
    return jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate)


def look_up(table: Array, ids: Array, split: Split) -> Array:
    """Rows of a table. A share gives the rows that it holds, and zeros for the others."""
    local = ids - split.start(len(table))
    held = (local >= 0) & (local < len(table))
    return split.leave(jnp.where(held[:, None], table.at[local].get(mode="clip"), 0))


def cross_entropy(logits: Array, targets: Array, vocab_size: int, split: Split) -> Array:
    """Each row's loss. A share holds some of the columns, and sends three numbers a row."""
    columns = split.start(logits.shape[1]) + jnp.arange(logits.shape[1])
    logits = jnp.where(columns < vocab_size, logits.astype(jnp.float32), -jnp.inf)  # not padding
    shifted = logits - split.max(logits.max(1))[:, None]
    right = jnp.where(columns == targets[:, None], shifted, 0).sum(1)
    return jnp.log(split.leave(jnp.exp(shifted).sum(1))) - split.leave(right)
