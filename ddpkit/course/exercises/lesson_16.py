"""Checkers for lesson 16: many machines. They start no processes."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ddpkit.course.grading import Answer, Wrong, expect


def exercise_1(answer: Answer) -> None:
    batch = {"x": np.arange(24.0).reshape(12, 2), "y": np.arange(12.0)}
    for index, count in ((1, 2), (0, 3), (3, 4)):
        size = 12 // count
        want, first, strided = (
            {name: x[rows] for name, x in batch.items()}
            for rows in (
                slice(index * size, (index + 1) * size),
                slice(size),
                slice(index, 12, count),
            )
        )
        mistakes = {
            "Every process loads the first rows, so the others are never seen.": first,
            "These rows are spread over the batch: a process needs consecutive ones.": strided,
            "That is the whole batch: each process should load only its share.": batch,
        }
        expect(answer(batch, index, count), want, f"Process {index}'s part", mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    for processes, each, tensor in ((2, 4, 4), (3, 4, 2)):
        process_of = np.random.default_rng(1).permutation(np.arange(processes).repeat(each))
        grid, shape = np.asarray(answer(process_of, tensor)), (len(process_of) // tensor, tensor)
        if grid.shape != shape:
            raise Wrong(f"The grid has shape {grid.shape}, where {shape} is needed.")
        if sorted(grid.flat) != list(range(len(process_of))):
            raise Wrong("The grid must hold each device number once: are those process numbers?")
        for row in grid:
            if len(set(process_of[row])) > 1:
                raise Wrong(f"The tensor group {row.tolist()} crosses from one process to another.")


def exercise_3(answer: Answer) -> None:
    # Named vmaps stand for the mesh, so that 3 machines of 4 devices exist on any computer.
    x = np.random.default_rng(0).standard_normal((3, 4, 8), np.float32)
    got = jax.jit(jax.vmap(jax.vmap(answer, axis_name="local"), axis_name="machine"))(x)
    want, within = (np.broadcast_to(x.sum(axes, keepdims=True), x.shape) for axes in ((0, 1), 1))
    mistakes = {
        "Each machine has only its own sum: nothing crosses the network.": within,
        "Each device has only its share of the sum: gather the shares.": want[:, 0].reshape(
            3, 4, 2
        ),
    }
    expect(got, want, "The sum, for 3 machines of 4 devices,", mistakes=mistakes)
    program = jax.make_jaxpr(answer, axis_env=[("machine", 3), ("local", 4)])(x[0, 0])
    if (most := max(_sizes_between_machines(program.jaxpr))) > 2:
        raise Wrong(
            f"The sum is right, but a device sends {most} numbers between machines, where its "
            "share is 2: scatter within the machine first."
        )


def _sizes_between_machines(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        axes = equation.params.get("axes") or equation.params.get("axis_name") or ()
        if "machine" in axes:
            yield sum(operand.aval.size for operand in equation.invars)
        for value in equation.params.values():
            if hasattr(value, "eqns"):  # a function called from this one
                yield from _sizes_between_machines(value)
