"""Checkers for lesson 15: checkpoints."""

import json

import jax
import numpy as np
import optax

from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.strategies import parallelize


def exercise_1(answer: Answer) -> None:
    devices, count = find_devices(), 1000
    strategy = parallelize(lambda w, batch: batch["x"] @ w, optax.adam(0.1), "ddp", devices)
    whole = strategy.gather_state(strategy.place(np.zeros(count, np.float32)))
    right = sum(x.nbytes for x in jax.tree.leaves(whole) if x.ndim)
    mistakes = {
        "That is the weights alone: Adam keeps two more numbers for each.": 4 * count,
        "That counts the gradient, which the next step computes afresh.": 16 * count,
        "That counts numbers, and a float32 takes 4 bytes.": 3 * count,
        "That saves every device's copy, and one is enough.": right * len(devices),
    }
    expect(answer(count, len(devices)), right, "The size", mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    records = [{"step": step, "loss": 8 / step} for step in range(1, 8)]
    text = "".join(json.dumps(record) + "\n" for record in records)
    for log, saved in [(text, 4), (text + '{"step": 8, "lo', 7), (text + '{"st', 2), (text, 0)]:
        try:
            kept = answer(log, saved)
        except json.JSONDecodeError:
            raise Wrong("It fails on a last line that the crash cut off.") from None
        if not isinstance(kept, list) or not all(isinstance(record, dict) for record in kept):
            raise Wrong("Return a list of dicts, one for each line that stays.")
        steps = [record.get("step") for record in kept]
        if saved + 1 in steps:
            raise Wrong(f"Step {saved + 1} is after the checkpoint, and would be logged twice.")
        if saved and saved not in steps:
            raise Wrong(f"Step {saved} is in the checkpoint and does not run again: keep its line.")
        if kept != records[:saved]:
            raise Wrong(f"It keeps steps {steps}, where 1 to {saved} are needed, unchanged.")


def exercise_3(answer: Answer) -> None:
    batch, size, steps = 6, 20, 10  # three epochs, whose ends fall inside batches
    batches = [np.asarray(answer(step, batch, size, 1)) for step in range(steps)]
    for step, indices in enumerate(batches):
        if indices.shape != (batch,):
            raise Wrong(
                f"Step {step} gives the shape {indices.shape}, not ({batch},): a batch that "
                "reaches the end of an epoch goes on with the next."
            )
    for step in (7, 3):
        if not np.array_equal(answer(step, batch, size, 1), batches[step]):
            raise Wrong(f"Asked again, step {step} gives other examples, so it cannot resume.")
    epochs = np.concatenate(batches).reshape(-1, size)
    for number, epoch in enumerate(epochs):
        if missing := set(range(size)) - set(epoch.tolist()):
            raise Wrong(f"Epoch {number} never shows example {min(missing)}: each needs them all.")
    if len(np.unique(epochs, axis=0)) < len(epochs):
        raise Wrong("Two epochs have the same order: shuffle each with its own number.")
    if np.array_equal(answer(0, batch, size, 2), batches[0]):
        raise Wrong("Another seed gives the same order: use the seed too.")
