"""Checkers for lesson 5: all-reduce by hand."""

import math
from typing import Any

import jax
import numpy as np

from ddpkit.costs.messages import PERMUTE, Traffic
from ddpkit.costs.traffic import traffic
from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import DATA_AXIS


def exercise_1(answer: Answer) -> None:
    """The bytes that a device sends in a ring all-reduce."""
    for length, n in [(800, 8), (12, 3), (10, 4), (1, 8)]:
        chunk = math.ceil(length / n)
        mistakes = {
            "That is one lap: the chunks go round twice.": (n - 1) * chunk * 4,
            "That counts numbers: each float32 is 4 bytes.": 2 * (n - 1) * chunk,
            "A lap takes n - 1 steps, not n.": 2 * n * chunk * 4,
            "The padding is sent too: round the chunk's length up.": 2 * (n - 1) * length / n * 4,
            "The chunk's length is rounded down: round it up.": 2 * (n - 1) * (length // n) * 4,
        }
        what = f"For {length} numbers on {n} devices, the count"
        expect(answer(length, n), 2 * (n - 1) * chunk * 4, what, mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    """An all-gather from sends alone."""
    x, got, _ = _run(answer, len(find_devices()))
    n = len(x)
    me, row = np.indices((n, n))
    by_arrival = "Rows are in the order of arrival, which differs by device: row i is device i's."
    mistakes = {
        by_arrival: x[(me - row) % n],
        "Each device's own row is missing.": x[row] * (me != row)[..., None],
        "One row never arrives: a lap takes n - 1 steps.": x[row]
        * ((me + 1) % n != row)[..., None],
    }
    expect(got, x[row], "The result, with the devices along its first axis,", mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    """A broadcast from device 0 in ⌈lg n⌉ steps."""
    available = len(find_devices())
    for n in sorted({available, min(available, 5)}, reverse=True):
        x, got, report = _run(answer, n)
        if got.shape == x.shape and not got[0].any():
            raise Wrong("Device 0 ends with zeros, as ppermute gives to a device sent nothing.")
        if got.shape == x.shape and (behind := np.flatnonzero((got == x).all(1))[1:]).size:
            raise Wrong(f"With {n} devices, nothing reaches device {behind[0]}.")
        expect(got, np.broadcast_to(x[0], x.shape), f"With {n} devices, the result")
        if report.step_count > (steps := math.ceil(math.log2(n))):
            raise Wrong(
                f"The values are right, but take {report.step_count} steps on {n} devices, where "
                f"{steps} are enough: let every device that has the array pass it on."
            )


def _run(answer: Answer, n: int) -> tuple[np.ndarray, np.ndarray, Traffic]:
    """The input, a row a device; the answer's result; and what it sent."""
    x = np.random.default_rng(0).normal(size=(n, 3)).astype(np.float32)
    mapped: Any = jax.pmap(answer, axis_name=DATA_AXIS, devices=find_devices()[:n])
    report = traffic(mapped, x)
    for op in report.ops:
        if op.kind != PERMUTE:
            raise Wrong(f"It uses a built-in {op.kind}: use only lax.ppermute.")
    return x, np.asarray(mapped(x)), report
