"""The mean loss over a whole batch, computed one part of the batch at a time.

A part's *share* is its weighted sum of losses, divided by the weight of the whole batch. Shares
add up to the mean however the batch was cut, over devices or over time, and so do their gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpkit.errors import UsageError
from ddpkit.models.layered import LayeredModel
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, batch_size
from ddpkit.strategies.batches import piece
from ddpkit.strategies.options import LossFn, Options
from ddpkit.strategies.state import Metrics, Result, State


def total_weight(batch: Batch) -> Any:
    """The weight of the whole batch, of which each device along the data axis holds a part."""
    if "weight" not in batch:
        return batch_size(batch) * lax.axis_size(DATA_AXIS)
    total = lax.psum(batch["weight"].sum(), DATA_AXIS)
    return jnp.where(total > 0, total, 1)  # a batch that counts for nothing has loss 0, not NaN


def share(name: str, values: Any, batch: Batch, total: Any) -> Array:
    """This part's share of the weighted mean of `values`."""
    values, size, weight = jnp.asarray(values), batch_size(batch), batch.get("weight")
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    if values.shape[:1] != (size,) and (values.ndim or weight is not None):
        raise UsageError(
            f"loss_fn gave a {name} of shape {values.shape} for {size} examples: return one value "
            "for each example or token (a mean will do only for a batch that has no weights and "
            "that the devices divide)"
        )
    if weight is None:
        return values.mean() * (size / total)
    if name != "loss":  # a metric for each example, beside weights for each token
        weight = weight.sum(tuple(range(values.ndim, weight.ndim)))
    if values.shape[: weight.ndim] != weight.shape:
        raise UsageError(
            f'batch["weight"] has shape {weight.shape} on a device, but the {name} has shape '
            f"{values.shape}: give one weight for each example, or one for each loss"
        )
    values = values.reshape(*weight.shape, -1).mean(-1)
    return jnp.where(weight > 0, weight * values, 0).sum() / total


@dataclass(frozen=True)
class Objective:
    """A `loss_fn` with the options that say how to call it."""

    loss_fn: LossFn
    options: Options

    def shares(self, output: Any, batch: Batch, total: Any) -> tuple[Metrics, PyTree]:
        """The shares of the loss and metrics that `loss_fn` returned, and the model state."""
        has_state, has_aux = self.options.has_state, self.options.has_aux
        parts = output if isinstance(output, tuple) else (output,)
        if len(parts) != 1 + has_state + has_aux:
            raise UsageError(
                f"loss_fn returned {len(parts)} value(s) with has_state={has_state} and "
                f"has_aux={has_aux}: return the losses, then the model's state if has_state=True, "
                "then a dict of metrics if has_aux=True"
            )
        extra = parts[-1] if has_aux else {}
        if not isinstance(extra, dict) or {"loss", "grad_norm"} & extra.keys():
            raise UsageError(
                'return the metrics as a dict, under other names than "loss" and "grad_norm"'
            )
        named = {"loss": parts[0], **extra}
        metrics = {name: share(name, values, batch, total) for name, values in named.items()}
        return metrics, parts[1] if has_state else None

    def forward(self, state: State, batch: Batch, total: Any) -> Result:
        """The shares of `batch`, without gradients."""
        loss_fn = rematerialized(self.loss_fn) if self.options.remat else self.loss_fn
        model_state = (state.model_state,) if self.options.has_state else ()
        return Result(None, *self.shares(loss_fn(state.params, *model_state, batch), batch, total))

    def backward(self, state: State, batch: Batch, total: Any) -> Result:
        """The shares of `batch`, with the gradient of the loss's share."""

        def scaled_loss(params: PyTree) -> tuple[Array, Result]:
            result = self.forward(replace(state, params=params), batch, total)
            return result.metrics["loss"] * loss_factor(state), result

        grads, result = jax.grad(scaled_loss, has_aux=True)(state.params)
        return result._replace(grads=grads)

    def local(self, state: State, batch: Batch, train: bool) -> Result:
        """What this device's examples contribute, in as many pieces as `accumulate` asks."""
        total, run = total_weight(batch), self.backward if train else self.forward
        return accumulate(lambda part: run(state, part, total), batch, self.options.accumulate)


def accumulate(run: Callable[[Batch], Result], batch: Batch, count: int) -> Result:
    """The sum of `run` over `count` pieces of the batch, with one piece in memory at a time."""
    if count == 1:
        return run(batch)

    def add_piece(index: Any, sums: Result) -> Result:
        return jax.tree.map(jnp.add, sums, run(piece(batch, index, count)))

    like = jax.eval_shape(lambda: run(piece(batch, 0, count)))
    return narrowed(lax.fori_loop(0, count, add_piece, wide_zeros(like)), like)


def wide_zeros(like: PyTree) -> PyTree:
    """Zeros to add into, of 32 bits or more: a 16-bit sum would lose its small terms."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), like)


def narrowed(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the dtypes of `like`."""
    return jax.tree.map(lambda x, other: x.astype(other.dtype), tree, like)


def loss_factor(state: State) -> Any:
    """What the loss is multiplied by before the backward pass."""
    return 1.0 if state.loss_scale is None else state.loss_scale.scale


def rematerialized(loss_fn: LossFn) -> LossFn:
    """`loss_fn`, keeping less for the backward pass and computing more in it."""
    if isinstance(loss_fn, LayeredModel):
        return replace(loss_fn, remat=True)
    # Recomputing a whole function at once saves nothing, and this one shows no layers. So keep
    # the results of its matrix products, and recompute what lies between them.
    return jax.checkpoint(loss_fn, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
