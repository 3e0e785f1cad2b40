"""Checkers for lesson 13: pipelines."""

import itertools

import jax
import numpy as np

from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import STAGE_AXIS
from ddpkit.strategies.partition import partition
from ddpkit.strategies.schedules import FORWARD, IDLE, timetable


def exercise_1(answer: Answer) -> None:
    for stages, percent in [(4, 7), (16, 20), (8, 30), (2, 50), (1, 10)]:
        want = max(1, -(-(stages - 1) * (100 - percent) // percent))
        got = answer(stages, percent)
        if got != want:
            why = "too few" if got < want else "more than are needed"
            raise Wrong(
                f"For {stages} stage(s) and {percent}% it gives {got}, which is {why}: "
                f"{want} is right."
            )


def exercise_2(answer: Answer) -> None:
    devices = find_devices()[:4]
    n = len(devices)
    blocks, table = np.random.default_rng(0).standard_normal((2, n, 2, 3), np.float32)
    table[1:-1] = 0

    def summed(x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x.sum(axis=0), x.shape)

    mistakes = {
        "Each end keeps its own part of the table's gradient, so the copies would drift apart.": {
            "blocks": blocks,
            "table": table,
        },
        "The table's parts were averaged, but the chain rule adds them.": {
            "blocks": blocks,
            "table": summed(table) / n,
        },
        "The blocks were summed too, but each stage has different layers.": {
            "blocks": summed(blocks),
            "table": summed(table),
        },
    }
    got = jax.pmap(answer, STAGE_AXIS, devices=devices)({"blocks": blocks, "table": table})
    expect(got, {"blocks": blocks, "table": summed(table)}, "The gradient", mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    for stages, microbatches in [(4, 6), (3, 8), (5, 2), (1, 3)]:
        for stage, actions in enumerate(timetable("1f1b", stages, microbatches).action.T):
            want = "".join(
                "F" if action == FORWARD else "B" for action in actions if action != IDLE
            )
            got = "".join(answer(stage, stages, microbatches))
            if got == want:
                continue
            if sorted(got) != sorted(want):
                why = f"it needs {microbatches} of each letter"
            elif got.index("B") > want.index("B"):
                why = "it holds more microbatches than it must"
            elif got.index("B") < want.index("B"):
                why = "it would wait for a gradient while it could run forward"
            else:
                why = "after the first B it should alternate for as long as it can"
            raise Wrong(f"order({stage}, {stages}, {microbatches}) gives {got!r}: {why}.")


def exercise_4(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    problems = [([1, 1, 9, 1], 3), ([4, 4, 1, 1], 2), ([2, 3], 1), ([2, 3, 1], 3)]
    problems += [(rng.integers(1, 20, 14).tolist(), stages) for stages in range(2, 7)]
    for costs, stages in problems:
        edges = itertools.accumulate(partition(costs, stages), initial=0)
        runs = [costs[start:end] for start, end in itertools.pairwise(edges)]
        got, want = answer(list(costs), stages), max(map(sum, runs))
        said = f"best_tick({costs}, {stages}) gives {got}"
        if got < want:
            raise Wrong(f"{said}, but no split into consecutive, whole layers gets below {want}.")
        if got != want:
            raise Wrong(f"{said}, but the split {runs} is lighter: {want}.")
