"""Causal attention. Letters after a name give its shape: Batch, Time, Heads, Features."""

import jax.numpy as jnp
from jax import Array

from ddpkit.layers import kernels


def causal_attention(q_BTHF: Array, k_BTHF: Array, v_BTHF: Array, keep_BHTT: Array | None) -> Array:
    """Scaled dot-product attention with a causal mask. `keep_BHTT` is a dropout mask."""
    _, length, heads, features = q_BTHF.shape
    k_BTHF, v_BTHF = repeat_kv(k_BTHF, heads), repeat_kv(v_BTHF, heads)

    def unfused(*qkv_BTHF: Array) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in qkv_BTHF)
        causal_mask = jnp.where(jnp.tri(length, dtype=bool), 0, -jnp.inf)
        if q.dtype == jnp.float32:
            weights = kernels.softmax(kernels.scores(q, k) * features**-0.5 + causal_mask)
        else:
            scores = kernels.on_gpu(kernels.half_scores, kernels.scores, q, k)
            weights = kernels.half_softmax(scores * features**-0.5 + causal_mask, v.dtype)
        if keep_BHTT is not None:
            weights *= keep_BHTT.astype(weights.dtype)
        return (weights.astype(v.dtype) @ v).swapaxes(1, 2)

    if keep_BHTT is None and kernels.has_cudnn_attention(q_BTHF.shape, q_BTHF.dtype):
        return kernels.on_gpu(kernels.cudnn_attention, unfused, q_BTHF, k_BTHF, v_BTHF)
    return unfused(q_BTHF, k_BTHF, v_BTHF)


def repeat_kv(x_BTHF: Array, heads: int) -> Array:
    """Repeat the key or value heads of grouped-query attention to match `heads` query heads."""
    group_size = heads // x_BTHF.shape[2]
    return x_BTHF if group_size == 1 else jnp.repeat(x_BTHF, group_size, axis=2)
