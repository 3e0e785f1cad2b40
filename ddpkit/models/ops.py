"""The GPT's arithmetic. Letters after a name give its shape: Batch, Time, Heads, Features."""

import jax
import jax.numpy as jnp
from jax import Array

from ddpkit.models import kernels
from ddpkit.models.layered import Split


def normalize(x: Array) -> Array:
    """Mean 0 and variance 1 along the last axis, computed in float32."""
    return kernels.standardize(x.astype(jnp.float32)).astype(x.dtype)


def causal_attention(q_BTHF: Array, k_BTHF: Array, v_BTHF: Array, keep_BHTT: Array | None) -> Array:
    """Each position's average of the values up to it. `keep_BHTT` is a dropout mask."""
    length, features = q_BTHF.shape[1], q_BTHF.shape[3]

    def written_out(*qkv_BTHF: Array) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in qkv_BTHF)
        scores = jnp.einsum("bhqf,bhkf->bhqk", q, k, preferred_element_type=jnp.float32)
        no_future = jnp.where(jnp.tri(length, dtype=bool), 0, -jnp.inf)
        weights = kernels.softmax(scores * features**-0.5 + no_future)
        if keep_BHTT is not None:
            weights *= keep_BHTT
        return (weights.astype(v.dtype) @ v).swapaxes(1, 2)

    if keep_BHTT is None and kernels.has_cudnn_attention(q_BTHF.shape, q_BTHF.dtype):
        return jax.lax.platform_dependent(
            q_BTHF, k_BTHF, v_BTHF, cuda=kernels.cudnn_attention, default=written_out
        )
    return written_out(q_BTHF, k_BTHF, v_BTHF)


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
