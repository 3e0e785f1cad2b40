"""The mean loss over the global batch, computed one microbatch at a time.

Each example has a loss weight, which is 1 by default and 0 for padding. A microbatch *contributes*
the weighted sum of its losses, divided by the sum of the weights in the global batch. Contributions
add up to the mean however the batch was split, over devices or over time, and so do their
gradients. That is why uneven batches, padding and gradient accumulation are exact.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpkit.errors import UsageError
from ddpkit.layers.layered import LayeredModel
from ddpkit.options import LossFn, Options
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, batch_size
from ddpkit.strategies.engine.batches import is_plain_dict, microbatch, original_form
from ddpkit.strategies.engine.params import is_inexact, unwrap_static
from ddpkit.strategies.engine.state import State

Metrics: TypeAlias = dict[str, Any]


class Result(NamedTuple):
    """What the forward and backward passes over a batch give."""

    grads: PyTree
    metrics: Metrics
    model_state: PyTree


@dataclass(frozen=True)
class Work:
    """One device's task: a microbatch, and all that is needed to compute its gradient.

    - `loss_fn`, `model_state`, `options`: as given to `parallelize` and `place`.
    - `params`: this device's shards of the parameters. `layouts` says how each one is sharded.
    - `batch`: this device's examples. `total` is the sum of the loss weights in the global batch.
    - `loss_factor`: the loss scale under float16, and otherwise 1.
    - `train`: False if only the metrics are wanted. The gradients are then None.
    - `alone`: whether `batch` is the global batch, so that nothing needs averaging.
    """

    loss_fn: Any
    params: PyTree
    layouts: PyTree
    model_state: PyTree
    batch: Batch
    total: Any
    loss_factor: Any
    options: Options
    train: bool = True
    alone: bool = False

    @classmethod
    def of(
        cls, loss_fn: LossFn, options: Options, state: State, batch: Batch, total: Any
    ) -> "Work":
        if options.remat and isinstance(loss_fn, LayeredModel):
            loss_fn = rematerialized(
                loss_fn
            )  # Set early, so that ZeRO-3 adds no second checkpoint.
        if state.roles.frozen or not is_plain_dict(batch):
            loss_fn = _with_original_arguments(loss_fn)
        params, layouts, scale = state.params, state.layouts.like(state.params), loss_scale(state)
        return cls(loss_fn, params, layouts, state.model_state, batch, total, scale, options)

    def contributions(self, output: Any, batch: Batch) -> tuple[Metrics, PyTree]:
        """What `loss_fn`'s output contributes to the loss and each metric, and the model state."""
        metrics, model_state = self.unpack(output)
        contributed = {
            name: contribution(name, values, batch, self.total, self.alone)
            for name, values in metrics.items()
        }
        return contributed, model_state

    def unpack(self, output: Any) -> tuple[Metrics, PyTree]:
        """`loss_fn`'s output as the losses and metrics by name, and the model state."""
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
        return {"loss": parts[0], **extra}, parts[1] if has_state else None


def forward_and_backward(work: Work) -> Result:
    """The microbatch's contribution to the metrics and, when training, to the gradient."""
    loss_fn = rematerialized(work.loss_fn) if work.options.remat else work.loss_fn
    model_state = (work.model_state,) if work.options.has_state else ()

    def forward(params: PyTree) -> tuple[Array, Result]:
        output = loss_fn(params, *model_state, work.batch)
        metrics, new_state = work.contributions(output, work.batch)
        return metrics["loss"] * work.loss_factor, Result(None, metrics, new_state)

    if not work.train:
        return forward(work.params)[1]
    # Frozen parameters get a gradient too. The step drops it, so the compiler never computes it.
    grads, result = jax.grad(forward, has_aux=True, allow_int=True)(work.params)
    return result._replace(grads=without_float0(grads))


def accumulate(passes: Callable[[Work], Result], work: Work) -> Result:
    """Gradient accumulation: the sum of `passes` over microbatches, one at a time."""
    count = work.options.accumulate
    if count == 1:
        return passes(work)

    def run(index: Any) -> Result:
        return passes(replace(work, batch=microbatch(work.batch, index, count)))

    like = jax.eval_shape(lambda: run(0))
    sums = lax.fori_loop(0, count, lambda i, sums: tree_add(sums, run(i)), accumulators(like))
    return cast_like(sums, like)


def unsharded_result(
    loss_fn: LossFn, options: Options, state: State, batch: Batch, train: bool
) -> Result:
    """What this device's examples contribute if it holds the whole model, before any reduction."""
    work = Work.of(loss_fn, options, state, batch, global_weight(batch))
    work = replace(work, train=train, alone=options.accumulate * lax.axis_size(DATA_AXIS) == 1)
    result = accumulate(forward_and_backward, work)
    return result._replace(grads=state.roles.trainable(result.grads))


def global_weight(batch: Batch, axes: tuple[str, ...] = (DATA_AXIS,)) -> Any:
    """The sum of the loss weights in the global batch, which is sharded along `axes`."""
    if "weight" not in batch:
        return batch_size(batch) * lax.psum(1, axes)
    total = lax.psum(batch["weight"].sum(), axes)
    return jnp.where(total > 0, total, 1)  # A batch of weight zero has a loss of 0, and not NaN.


def contribution(name: str, values: Any, batch: Batch, total: Any, alone: bool = False) -> Array:
    """What this microbatch adds to the weighted mean of `values` over the global batch."""
    values, size, weight = jnp.asarray(values), batch_size(batch), batch.get("weight")
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    is_per_example = values.shape[:1] == (size,)
    if alone and not is_per_example:  # The value describes the global batch already.
        if name != "loss":
            return values
        if weight is None:
            return values.mean()
    if not is_per_example and (values.ndim or weight is not None):
        raise UsageError(
            f"loss_fn gave a {name} of shape {values.shape} for {size} examples: return one value "
            "for each example or token (a mean will do only for a batch that has no weights and "
            'that the devices divide), or use the strategy "auto" and no batch["weight"]'
        )
    if weight is None:
        return values.mean() * (size / total)
    if name != "loss":  # A metric may have a value for each example, and the weights one a token.
        weight = weight.sum(tuple(range(values.ndim, weight.ndim)))
    if values.shape[: weight.ndim] != weight.shape:
        raise UsageError(
            f'batch["weight"] has shape {weight.shape} on a device, but the {name} has shape '
            f"{values.shape}: give one weight for each example, or one for each loss"
        )
    values = values.reshape(*weight.shape, -1).mean(-1)
    return jnp.where(weight > 0, weight * values, 0).sum() / total


def tree_add(sums: PyTree, more: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, sums, more)


def accumulators(like: PyTree) -> PyTree:
    """Zeros to add into. They have 32 bits or more, because a 16-bit sum loses its small terms."""

    def zeros(x: Any) -> Array:
        dtype = jnp.promote_types(x.dtype if is_inexact(x) else bool, jnp.float32)
        return jnp.zeros(x.shape, dtype)

    return jax.tree.map(zeros, like)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the float dtypes of `like`."""
    return jax.tree.map(lambda x, to: x.astype(to.dtype) if is_inexact(to) else x, tree, like)


def without_float0(grads: PyTree) -> PyTree:
    """JAX gives an integer a gradient of the type float0, which cannot be added. Use zeros."""
    return jax.tree.map(lambda g: jnp.zeros(g.shape) if g.dtype == jax.float0 else g, grads)


def loss_scale(state: State) -> Any:
    """What the loss is multiplied by before the backward pass."""
    return 1.0 if state.loss_scale is None else state.loss_scale.scale


def rematerialized(loss_fn: LossFn) -> LossFn:
    """`loss_fn` with activation checkpointing: it saves less, and recomputes the rest."""
    if isinstance(loss_fn, LayeredModel):
        return replace(loss_fn, remat=True)
    # Recomputing a whole function at once saves no memory, and this function shows no layers. So
    # we save the results of its matrix products, and recompute the operations between them.
    return jax.checkpoint(loss_fn, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)


def _with_original_arguments(loss_fn: LossFn) -> LossFn:
    """`loss_fn`, given the parameters and the batch in the forms in which the user placed them."""

    def adapted(fn: LossFn, batch_at: int) -> LossFn:
        def call(params: PyTree, *args: Any, **kwargs: Any) -> Any:
            given = list(args)
            given[batch_at] = original_form(given[batch_at])
            return fn(unwrap_static(params), *given, **kwargs)

        return call

    if not isinstance(loss_fn, LayeredModel):
        return adapted(loss_fn, -1)
    embed, block, head = loss_fn.embed, loss_fn.block, loss_fn.head
    return replace(loss_fn, embed=adapted(embed, 0), block=adapted(block, 1), head=adapted(head, 1))
