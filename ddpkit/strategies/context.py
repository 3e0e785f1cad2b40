"""Context parallelism: each device takes a shard of every sequence, and keys travel round a ring.

With a causal mask, late tokens have more to attend to than early ones. So a sequence is split into
2P chunks, and device r takes chunks r and 2P-1-r: one early and one late. At every step of
the ring it then has the same work: two *tiles* of one chunk of queries by one chunk of keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from ddpkit.errors import UsageError
from ddpkit.layers.attention import repeat_kv
from ddpkit.layers.layered import COMMUNICATED, NO_DROPOUT, Split, non_block_params, positions
from ddpkit.sharding import CONTEXT_AXIS, Batch, PyTree
from ddpkit.strategies.engine.loss import Result, Work
from ddpkit.strategies.technique import Passes, Technique

EARLY, LATE = 0, 1


def context_parallel() -> Technique:
    """Every device holds the whole model and all the token ids, and computes for its own tokens."""
    return Technique(CONTEXT_AXIS, run=_run, reduce=lambda grads, _: lax.psum(grads, CONTEXT_AXIS))


def _run(passes: Passes, work: Work) -> Result:
    model, whole = work.loss_fn, work.batch
    if "inputs" not in whole or whole["inputs"].ndim < 2:
        raise UsageError('the context axis shards batch["inputs"]: give it as (examples, tokens)')
    jax.eval_shape(
        lambda: model.embed(non_block_params(work.params), whole, model.split)
    )  # This refuses a long sequence.
    all_positions = jnp.broadcast_to(positions(whole), whole["inputs"].shape[:2])

    def block(weights: PyTree, h: PyTree, batch: Batch, layer: Array, split: Split) -> PyTree:
        return model.block(weights, h, batch, layer, _Ring(split, all_positions))

    batch = _own_tokens({**whole, "positions": all_positions})
    result = passes(replace(work, loss_fn=replace(model, block=block), batch=batch, alone=False))
    return result._replace(metrics=lax.psum(result.metrics, CONTEXT_AXIS))


def _tokens_of(device: Any, length: int) -> Array:
    """The indices of a device's tokens, `(2, chunk)`. The last chunks may reach past the end."""
    chunks = 2 * lax.axis_size(CONTEXT_AXIS)
    size = -(-length // chunks)
    return jnp.stack([device, chunks - 1 - device])[:, None] * size + jnp.arange(size)


def _own_tokens(batch: Batch) -> Batch:
    examples, length = batch["inputs"].shape[:2]
    weight = batch.get("weight", jnp.ones(examples))
    if weight.ndim == 1:  # an example's weight is divided among its tokens
        weight = jnp.broadcast_to(weight[:, None] / length, (examples, length))
    own = _tokens_of(lax.axis_index(CONTEXT_AXIS), length).reshape(-1)

    def shard(x: Array) -> Array:
        return x.take(own, axis=1, mode="clip") if x.shape[1:2] == (length,) else x

    shards = {name: x if name == "key" else jax.tree.map(shard, x) for name, x in batch.items()}
    return {**shards, "weight": shard(weight) * (own < length)}


@dataclass(frozen=True)
class _Ring(Split):
    """The `Split` that the model would have had, with attention over all the devices' keys."""

    inner: Split
    all_positions: Array  # the positions of all the tokens

    def enter(self, x: Array) -> Array:
        return self.inner.enter(x)

    def leave(self, x: Array) -> Array:
        return self.inner.leave(x)

    def max(self, x: Array) -> Array:
        return self.inner.max(x)

    def start(self, size: int) -> Array | int:
        return self.inner.start(size)

    def attend(self, q: Array, k: Array, v: Array, keep: Callable[..., Any] = NO_DROPOUT) -> Array:
        def by_chunk(x: Array) -> Array:
            return x.reshape(len(x), 2, -1, *x.shape[2:]).swapaxes(0, 1)

        masks = _Masks(keep, self.all_positions)
        out = _ring_attention(by_chunk(q), (by_chunk(k), by_chunk(v)), masks)
        return out.swapaxes(0, 1).reshape(q.shape)


class _Masks(NamedTuple):
    keep: Any  # dropout's factors, as a function of the positions attended to
    all_positions: Array


def _tiles(sender: Any) -> Array:
    """The pairs of a chunk of our queries and a chunk of the sender's keys that it sees."""
    other = jnp.where(sender < lax.axis_index(CONTEXT_AXIS), EARLY, LATE)
    return jnp.array([(LATE, EARLY), (other, other)])


def _own_tiles() -> Array:
    return jnp.array([(EARLY, EARLY), (LATE, EARLY), (LATE, LATE)])


def _tile(
    q: Array, kv: Any, masks: _Masks, sender: Any, tile: Array, shift: Array | None = None
) -> tuple[Array, Array, Array]:
    """A tile's weighted sum of values, its total weight, and `shift`.

    A weight is `exp(score - shift)`. By default the shift makes the weights add up to 1.
    """
    length, (_, chunk, heads, features) = masks.all_positions.shape[1], q.shape
    rows = _tokens_of(lax.axis_index(CONTEXT_AXIS), length)[tile[0]]
    columns = _tokens_of(sender, length)[tile[1]]
    k, v = (repeat_kv(x, heads) for x in kv)
    scores = jnp.einsum("bqhf,bkhf->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(columns <= rows[:, None], scores * features**-0.5, -jnp.inf)
    if shift is None:
        shift = jax.nn.logsumexp(scores, -1, keepdims=True).swapaxes(1, 2)
    kept = weights = jnp.exp(scores - shift.swapaxes(1, 2))
    if (keep := masks.keep(masks.all_positions.take(columns, axis=1, mode="clip"))) is not None:
        kept *= lax.dynamic_slice_in_dim(keep, tile[0] * chunk, chunk, axis=2)
    values = jnp.einsum("bhqk,bkhf->bqhf", kept.astype(v.dtype), v).astype(jnp.float32)
    return values, weights.sum(-1, keepdims=True).swapaxes(1, 2), shift


def _over_tiles(add: Callable[..., Any], sums: Any, kv: Any, sender: Any, tiles: Array) -> Any:
    """`add` each tile to the sums. In a loop, so that only one is in memory at a time."""

    def one(sums: Any, tile: Array) -> tuple[Any, None]:
        # Masks are alike in all layers, so JAX would make every tile's beforehand, and keep them.
        sums, tile = lax.optimization_barrier((sums, tile))
        return add(sums, tuple(x[tile[1]] for x in kv), sender, tile), None

    return lax.scan(one, sums, tiles)[0]


def _send_to_next(x: PyTree) -> PyTree:
    n = lax.axis_size(CONTEXT_AXIS)
    return lax.ppermute(x, CONTEXT_AXIS, [(i, (i + 1) % n) for i in range(n)])


def _senders() -> Array:
    """The device whose keys arrive at each step of the ring."""
    n = lax.axis_size(CONTEXT_AXIS)
    return (lax.axis_index(CONTEXT_AXIS) - jnp.arange(1, n)) % n


@jax.custom_vjp
def _ring_attention(q: Array, kv: tuple[Array, Array], masks: _Masks) -> Array:
    """Causal attention. The arrays are `(2 chunks, examples, tokens, heads, features)`."""
    return _forward(q, kv, masks)[0]


def _forward(q: Array, kv: Any, masks: _Masks) -> tuple[Array, Any]:
    def add(sums: Any, kv: Any, sender: Any, tile: Array) -> Any:
        """Online softmax: a mean of the tiles' means, each by its total weight."""
        (out, log_total), row = sums, tile[0]
        mean, _, log_weight = _tile(q[row], kv, masks, sender, tile)
        both = jnp.logaddexp(log_total[row], log_weight)
        merged = out[row] * jnp.exp(log_total[row] - both) + mean * jnp.exp(log_weight - both)
        return out.at[row].set(merged), log_total.at[row].set(both)

    def step(carry: Any, sender: Array) -> tuple[Any, None]:
        visiting = _send_to_next(carry[1])
        return (_over_tiles(add, carry[0], visiting, sender, _tiles(sender)), visiting), None

    nothing = jnp.zeros(q.shape), jnp.full((*q.shape[:-1], 1), -jnp.inf)
    own = _over_tiles(add, nothing, kv, lax.axis_index(CONTEXT_AXIS), _own_tiles())
    ((out, log_total), _), _ = lax.scan(step, (own, kv), _senders())
    out, log_total = (checkpoint_name(x, COMMUNICATED) for x in (out.astype(q.dtype), log_total))
    return out, (q, kv, masks, out, log_total)


def _backward(residuals: Any, d_out: Array) -> tuple[Array, Any, None]:
    """The keys go round again, so no weights are stored. Their gradients travel with them."""
    q, kv, masks, out, log_total = residuals
    d_out = d_out.astype(jnp.float32)
    d_total = -(d_out * out).sum(-1, keepdims=True)  # `out` is the values divided by a total of 1.

    def add(sums: Any, kv: Any, sender: Any, tile: Array) -> Any:
        (d_q, (d_k, d_v)), (row, column) = sums, tile
        _, pull_back = jax.vjp(
            lambda q, kv: _tile(q, kv, masks, sender, tile, log_total[row])[:2], q[row], kv
        )
        to_q, (to_k, to_v) = pull_back((d_out[row], d_total[row]))
        return d_q.at[row].add(to_q), (d_k.at[column].add(to_k), d_v.at[column].add(to_v))

    def step(carry: Any, sender: Array) -> tuple[Any, None]:
        visiting = _send_to_next(carry[1])
        d_q, d_kv = _over_tiles(add, carry[0], visiting, sender, _tiles(sender))
        return ((d_q, _send_to_next(d_kv)), visiting), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), (q, kv))
    (sums, _), _ = lax.scan(step, (zeros, kv), _senders())
    sums = _over_tiles(add, sums, kv, lax.axis_index(CONTEXT_AXIS), _own_tiles())
    d_q, d_kv = jax.tree.map(lambda d, x: d.astype(x.dtype), sums, (q, kv))
    return d_q, d_kv, None


_ring_attention.defvjp(_forward, _backward)
