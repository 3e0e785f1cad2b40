"""Run a timetable: every device is one stage, and passes activations on and gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ddpkit.models.layered import LayeredModel, ends
from ddpkit.sharding import STAGE_AXIS, Batch, PyTree
from ddpkit.strategies.batches import piece
from ddpkit.strategies.objective import Objective, loss_factor, narrowed, wide_zeros
from ddpkit.strategies.schedules import BACKWARD, FORWARD, Timetable
from ddpkit.strategies.state import Metrics, Result, State


@dataclass(frozen=True)
class Stage:
    """This device's layers, with the embedding if it is the first and the head if the last."""

    model: LayeredModel
    objective: Objective
    sizes: Sequence[int]  # the layers of every stage
    total: Any  # the weight of the whole batch

    def embed(self, params: PyTree, batch: Batch) -> Array:
        return self.model.embed(ends(params), batch, self.model.split)

    def __call__(self, params: PyTree, h: Array, batch: Batch) -> tuple[Array, Metrics]:
        index, sizes = lax.axis_index(STAGE_AXIS), jnp.array(self.sizes)
        h = lax.cond(index == 0, lambda: self.embed(params, batch), lambda: h)
        count = sizes[index] if len(set(self.sizes)) > 1 else None  # skips a short stage's padding
        first = (sizes.cumsum() - sizes)[index]
        h = self.model.run_blocks(params["blocks"], h, batch, first, count)

        def head() -> Metrics:
            output = self.model.head(ends(params), h, batch, self.model.split)
            return self.objective.shares(output, batch, self.total)[0]

        nothing = wide_zeros(jax.eval_shape(head))
        return h, lax.cond(index == len(self.sizes) - 1, head, lambda: nothing)


def run_pipeline(stage: Stage, table: Timetable, state: State, batch: Batch) -> Result:
    """This stage's gradients and metrics, summed over the microbatches.

    As in GPipe, a stage stores only its input for each microbatch, and recomputes its
    activations in the backward pass.
    """
    params, index, stages = state.params, lax.axis_index(STAGE_AXIS), len(stage.sizes)
    count, train = int(table.microbatch.max()) + 1, (table.action == BACKWARD).any()
    first = piece(batch, 0, count)
    like = jax.eval_shape(stage.embed, params, first)
    blank = jnp.zeros(like.shape, like.dtype)
    no_metrics = wide_zeros(jax.eval_shape(stage, params, blank, first)[1])

    def idle(sums: Result, *_: Any) -> tuple[Result, Array, Array]:
        return sums, blank, blank

    def forward(sums: Result, part: Batch, h: Array, _: Array) -> tuple[Result, Array, Array]:
        h, metrics = stage(params, h, part)
        return sums._replace(metrics=jax.tree.map(jnp.add, sums.metrics, metrics)), h, blank

    def backward(sums: Result, part: Batch, h: Array, grad: Array) -> tuple[Result, Array, Array]:
        _, pull_back = jax.vjp(lambda params, h: stage(params, h, part), params, h)
        grads, grad = pull_back((grad, no_metrics | {"loss": jnp.float32(loss_factor(state))}))
        return sums._replace(grads=jax.tree.map(jnp.add, sums.grads, grads)), blank, grad

    def send(x: Array, inbox: Array, row: Any, action: int, direction: int) -> Array:
        """Pass `x` to the neighbouring stage, and file what the other neighbour has passed."""
        pairs = [(s, s + direction) for s in range(stages) if 0 <= s + direction < stages]
        received = lax.ppermute(x, STAGE_AXIS, pairs)
        actions, microbatches = (jnp.pad(column, 1)[index + 1 - direction] for column in row)
        slot = microbatches % len(inbox)
        return inbox.at[slot].set(jnp.where(actions == action, received, inbox[slot]))

    def tick(carry: Any, row: Any) -> tuple[Any, None]:
        sums, inputs, gradients = carry
        action, m = (column[index] for column in row)
        waiting = inputs[m % len(inputs)], gradients[m % len(gradients)]
        actions = [idle, forward, backward] if train else [idle, forward]
        sums, h, grad = lax.switch(action, actions, sums, piece(batch, m, count), *waiting)
        inputs = send(h, inputs, row, FORWARD, +1)
        gradients = send(grad, gradients, row, BACKWARD, -1) if train else gradients
        return (sums, inputs, gradients), None

    start = (
        Result(wide_zeros(params) if train else None, no_metrics, None),
        jnp.zeros((table.activation_slots(), *like.shape), like.dtype),
        jnp.zeros((table.gradient_slots(), *like.shape), like.dtype),
    )
    rows = table.action.astype(np.int32), table.microbatch.astype(np.int32)
    (sums, _, _), _ = lax.scan(tick, start, rows)
    return sums._replace(grads=narrowed(sums.grads, params)) if train else sums
