"""Continue a sequence of tokens with a language model."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ddpkit.errors import UsageError
from ddpkit.layers.layered import UNSHARDED, Split, non_block_params
from ddpkit.models.description import ModelConfig
from ddpkit.sharding import Batch, PyTree
from ddpkit.utils.limits import require_within


def generate(
    config: ModelConfig,
    params: PyTree,
    prompt_ids: Sequence[int] | np.ndarray,
    tokens: int,
    temperature: float = 1.0,
    seed: int = 0,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    cache: bool = True,
    stop: Collection[int] = (),
) -> list[int]:
    """The `tokens` ids that follow the prompt. At temperature 0, always the likeliest one.

    `top_k` draws only among so many of the likeliest, and `top_p` among the fewest of them whose
    probabilities add up to it. Without the KV `cache`, each token reads all the text again.
    Generation ends early at any id in `stop`, which is then the last of the result.
    """
    if not len(prompt_ids):
        raise UsageError("the prompt is empty: give at least one token to continue")
    if tokens < 0 or not 0 <= temperature < math.inf:
        raise UsageError(
            f"got {tokens} tokens at temperature {temperature}: both must be 0 or more"
        )
    if top_k is not None and top_k < 1:
        raise UsageError(f"top_k is {top_k}: use 1 or more")
    if top_p is not None and not 0 < top_p <= 1:
        raise UsageError(f"top_p is {top_p}: use more than 0 and at most 1")
    require_within("tokens", tokens, "the number of tokens")
    ids, rng = [int(token) for token in prompt_ids], np.random.default_rng(seed)
    window = min(config.reach, len(ids) + tokens)
    decoder = _Decoder(config, params, window)
    for _ in range(tokens):
        # Once the window slides, every token has a new position, and the cache is of no use.
        cached = cache and len(ids) <= window
        logits = decoder.with_cache(ids) if cached else decoder.without_cache(ids[-window:])
        logits = _top_k_top_p(np.asarray(logits, np.float64), temperature, top_k, top_p)
        # The largest of logits plus Gumbel noise is a draw from their softmax.
        ids.append(int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape))))
        if ids[-1] in stop:
            break
    return ids[len(prompt_ids) :]


def _top_k_top_p(logits: np.ndarray, temperature: float, k: int | None, p: float | None) -> Any:
    """The logits, with minus infinity for the tokens that may not be drawn."""
    if not temperature or (k is None and p is None):
        return logits
    kept = np.argsort(-logits, kind="stable")[:k]
    if p is not None:
        cumulative = np.exp((logits[kept] - logits.max()) / temperature).cumsum()
        kept = kept[: np.searchsorted(cumulative, p * cumulative[-1]) + 1]
    masked = np.full_like(logits, -np.inf)
    masked[kept] = logits[kept]
    return masked


class _Decoder:
    """The model, one layer at a time, so that one compiled block serves them all."""

    def __init__(self, config: ModelConfig, params: PyTree, window: int) -> None:
        self.config, self.window, self.cached_length = config, window, 0
        params = jax.tree.map(np.asarray, params)
        to_float32 = functools.partial(jnp.asarray, dtype=jnp.float32)
        self.non_block = jax.tree.map(to_float32, non_block_params(params))
        self.layers = [
            jax.tree.map(lambda x, row=row: to_float32(x[row]), params["blocks"])
            for row in range(config.layers)
        ]
        self.caches: list[Any] = [None] * config.layers

    def with_cache(self, ids: list[int]) -> Array:
        """Logits for the next token, from the tokens that are new since the last call."""
        positions = np.arange(self.cached_length, len(ids), dtype=np.int32)
        batch = {
            "inputs": np.array([ids[self.cached_length :]], np.int32),
            "positions": positions[None],
        }
        h, self.cached_length = _embed(self.config, self.non_block, batch), len(ids)
        for row, weights in enumerate(self.layers):
            cache = self.caches[row]
            h, self.caches[row] = _cached_block(self.config, self.window, weights, h, batch, cache)
        return _logits(self.config, self.non_block, h, len(positions) - 1)

    def without_cache(self, ids: list[int]) -> Array:
        # One length for every call, so one compilation. No position sees the zeros after it.
        batch = {"inputs": np.array([ids + [0] * (self.window - len(ids))], np.int32)}
        h = _embed(self.config, self.non_block, batch)
        for weights in self.layers:
            h = _block(self.config, weights, h, batch)
        return _logits(self.config, self.non_block, h, len(ids) - 1)


@dataclass
class _CachedAttention(Split):
    """Attention that adds the new tokens' keys and values to the earlier ones: the KV cache."""

    cache: Any  # keys and values, `(1, KV heads, window, features)` each; None at first
    window: int
    positions: Array  # of the new tokens

    def attend(self, q: Array, k: Array, v: Array, keep: Any = None) -> Array:
        _, length, heads, features = k.shape
        earlier = self.cache or [jnp.zeros((1, heads, self.window, features))] * 2
        keys, values = self.cache = [
            lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), self.positions[0], axis=2)
            for old, new in zip(earlier, (k, v), strict=True)
        ]
        groups = q.reshape(1, length, heads, -1, features)  # the queries that share a KV head
        scores = jnp.einsum("bqhgf,bhkf->bhgqk", groups, keys) * features**-0.5
        weights = jax.nn.softmax(scores, where=jnp.arange(self.window) <= self.positions[:, None])
        return jnp.einsum("bhgqk,bhkf->bqhgf", weights, values).reshape(q.shape)


@functools.partial(jax.jit, static_argnums=0)
def _embed(config: ModelConfig, non_block: PyTree, batch: Batch) -> Array:
    return config.loss().embed(non_block, batch, UNSHARDED)


@functools.partial(jax.jit, static_argnums=0)
def _block(config: ModelConfig, weights: PyTree, h: Array, batch: Batch) -> Array:
    return config.loss().block(weights, h, batch, 0, UNSHARDED)  # Only dropout uses the index.


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _cached_block(
    config: ModelConfig, window: int, weights: PyTree, h: Array, batch: Batch, cache: Any
) -> tuple[Array, Any]:
    split = _CachedAttention(cache, window, batch["positions"][0])
    return config.loss().block(weights, h, batch, 0, split), split.cache


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: ModelConfig, non_block: PyTree, h: Array, at: int) -> Array:
    return config.scores(non_block, h[at][None])[0]
