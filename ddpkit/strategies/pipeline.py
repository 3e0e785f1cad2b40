"""Pipelines: every device holds some layers, and passes activations on and gradients back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ddpkit.collectives import AllReduce
from ddpkit.errors import UsageError
from ddpkit.layers.layered import non_block_params
from ddpkit.sharding import STAGE_AXIS, Batch, PyTree
from ddpkit.strategies.engine.batches import microbatch
from ddpkit.strategies.engine.layout import Cut
from ddpkit.strategies.engine.loss import (
    Metrics,
    Result,
    Work,
    accumulators,
    cast_like,
    tree_add,
    without_float0,
)
from ddpkit.strategies.engine.params import is_inexact
from ddpkit.strategies.partition import partition
from ddpkit.strategies.schedules import BACKWARD, FORWARD, Timetable, timetable
from ddpkit.strategies.technique import Parameter, Technique


def pipeline_parallel(
    schedule: str, microbatches: int, all_reduce: AllReduce = lax.psum
) -> Technique:
    """Each stage works through `microbatches` microbatches, in the order that `schedule` says."""
    timetable(schedule, 1, microbatches)  # This refuses an unknown schedule early.

    def passes(work: Work) -> Result:
        sizes = jax.tree.leaves(work.layouts["blocks"])[0].cut_along(STAGE_AXIS).sizes
        table = timetable(schedule if work.train else "gpipe", len(sizes), microbatches, work.train)
        grads, metrics, _ = _run_timetable(work, sizes, table)
        return Result(grads, lax.psum(metrics, STAGE_AXIS), None)  # Only the last stage has any.

    def sum_non_block_grads(grads: PyTree, layouts: PyTree) -> PyTree:
        # The first and the last stage may both have used the embedding table.
        return {**grads, **all_reduce(non_block_params(grads), STAGE_AXIS)}

    return Technique(
        STAGE_AXIS,
        cut=shard_by_layer,
        passes=passes,
        microbatches=microbatches,
        reduce=sum_non_block_grads,
    )


def shard_by_layer(parameter: Parameter) -> Cut | None:
    if not parameter.stacked:
        return None
    layers = parameter.shape[0]
    costs = [1] * layers if parameter.model.layer_costs is None else parameter.model.layer_costs
    if len(costs) != layers:
        raise UsageError(f"{len(costs)} layer_costs for {layers} layers: give one each")
    sizes = partition(costs, parameter.devices)
    parameter.note(f"Layers in each stage: {', '.join(map(str, sizes))}.")
    return Cut(0, STAGE_AXIS, sizes)


def _run_stage(
    work: Work, sizes: Sequence[int], params: PyTree, h: PyTree, batch: Batch
) -> tuple[PyTree, Metrics]:
    """This device's layers, with the embedding if it is the first and the head if the last."""
    model, index, layers = work.loss_fn, lax.axis_index(STAGE_AXIS), jnp.array(sizes)
    h = lax.cond(
        index == 0, lambda: model.embed(non_block_params(params), batch, model.split), lambda: h
    )
    count = layers[index] if len(set(sizes)) > 1 else None  # A short stage skips its padding.
    h = model.run_blocks(params["blocks"], h, batch, (layers.cumsum() - layers)[index], count)

    def head() -> Metrics:
        return work.contributions(
            model.head(non_block_params(params), h, batch, model.split), batch
        )[0]

    nothing = accumulators(jax.eval_shape(head))
    return h, lax.cond(index == len(sizes) - 1, head, lambda: nothing)


def _run_timetable(work: Work, sizes: Sequence[int], table: Timetable) -> Result:
    """This stage's gradients and metrics, summed over the microbatches.

    As in GPipe, a stage stores only its input for each microbatch, and recomputes its
    activations in the backward pass.
    """
    model, params, index = work.loss_fn, work.params, lax.axis_index(STAGE_AXIS)
    microbatches = int(table.microbatch.max()) + 1
    first = microbatch(work.batch, 0, microbatches)
    like = jax.eval_shape(lambda: model.embed(non_block_params(params), first, model.split))
    no_h = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    no_grad = _floats_of(no_h)
    no_metrics = accumulators(
        jax.eval_shape(lambda: _run_stage(work, sizes, params, no_h, first)[1])
    )

    def idle(sums: Result, *_: Any) -> tuple[Result, PyTree, PyTree]:
        return sums, no_h, no_grad

    def forward(sums: Result, batch: Batch, h: PyTree, _: PyTree) -> tuple[Result, PyTree, PyTree]:
        h, metrics = _run_stage(work, sizes, params, h, batch)
        return sums._replace(metrics=tree_add(sums.metrics, metrics)), h, no_grad

    def backward(sums: Result, batch: Batch, h: PyTree, grad: PyTree) -> tuple[Result, Any, Any]:
        def stage(params: PyTree, h: PyTree) -> tuple[PyTree, Any]:
            h, metrics = _run_stage(work, sizes, params, h, batch)
            return _floats_of(h), metrics["loss"] * work.loss_factor

        (_, loss), pull_back = jax.vjp(stage, params, h)
        grads, grad = pull_back((grad, jnp.ones_like(loss)))
        return (
            sums._replace(grads=tree_add(sums.grads, without_float0(grads))),
            no_h,
            _floats_of(grad),
        )

    def send(x: PyTree, inbox: PyTree, row: Any, action: int, direction: int) -> PyTree:
        """Send `x` to one neighbouring stage, and store what the other neighbour has sent."""
        pairs = [(s, s + direction) for s in range(len(sizes)) if 0 <= s + direction < len(sizes)]
        received = lax.ppermute(x, STAGE_AXIS, pairs)
        # This is the sender's entry in the schedule. Past the first or last stage, it is IDLE.
        their_action, m = (jnp.pad(column, 1)[index + 1 - direction] for column in row)

        def store(slots: Any, new: Any) -> Any:
            slot = m % len(slots)
            return slots.at[slot].set(jnp.where(their_action == action, new, slots[slot]))

        return jax.tree.map(store, inbox, received)

    def tick(carry: Any, row: Any) -> tuple[Any, None]:
        sums, inputs, gradients = carry
        action, m = (column[index] for column in row)
        waiting = jax.tree.map(lambda slots: slots[m % len(slots)], (inputs, gradients))
        actions = [idle, forward, backward] if work.train else [idle, forward]
        batch = microbatch(work.batch, m, microbatches)
        sums, h, grad = lax.switch(action, actions, sums, batch, *waiting)
        inputs = send(h, inputs, row, FORWARD, +1)
        gradients = send(grad, gradients, row, BACKWARD, -1) if work.train else gradients
        return (sums, inputs, gradients), None

    start = (
        Result(accumulators(params) if work.train else None, no_metrics, None),
        _inbox(no_h, table.activation_slots()),
        _inbox(no_grad, table.gradient_slots()),
    )
    rows = table.action.astype(np.int32), table.microbatch.astype(np.int32)
    (sums, _, _), _ = lax.scan(tick, start, rows)
    return sums._replace(grads=cast_like(sums.grads, params)) if work.train else sums


def _inbox(like: PyTree, slots: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), like)


def _floats_of(h: PyTree) -> list[Any]:
    """The activations that have a gradient. Integers, such as positions, only travel forward."""
    return [x for x in jax.tree.leaves(h) if is_inexact(x)]
