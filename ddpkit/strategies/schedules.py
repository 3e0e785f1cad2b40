"""Pipeline schedules, as tables of what each stage does at each tick."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddpkit.errors import UsageError, either

IDLE, FORWARD, BACKWARD = 0, 1, 2

# For each schedule, the number of warm-up forward passes that a stage runs before its first
# backward pass. After them, the stage alternates for as long as it has both kinds left.
SCHEDULES: dict[str, Callable[[int, int, int], int]] = {
    "gpipe": lambda stage, stages, microbatches: microbatches,
    "1f1b": lambda stage, stages, microbatches: min(stages - stage, microbatches),
}


@dataclass(frozen=True, eq=False)
class Timetable:
    """For each `(tick, stage)`: the `action` taken, and on which `microbatch`."""

    action: np.ndarray
    microbatch: np.ndarray

    @property
    def bubble(self) -> float:
        """The fraction of the table in which a stage waits."""
        return float((self.action == IDLE).mean())

    def held(self) -> np.ndarray:
        """How many microbatches each stage has begun and not finished, at each tick."""
        finished = self._count(BACKWARD) - (self.action == BACKWARD)
        return self._count(FORWARD) - finished

    def activation_slots(self) -> int:
        """The most inputs that a stage must store, from their arrival to their last use."""
        last_use = BACKWARD if (self.action == BACKWARD).any() else FORWARD
        return int((self._count(FORWARD)[:, :-1] - self._count(last_use)[:, 1:]).max(initial=1))

    def gradient_slots(self) -> int:
        """The most gradients that wait at a stage for their backward pass."""
        return int((self._count(BACKWARD)[:, 1:] - self._count(BACKWARD)[:, :-1]).max(initial=1))

    def _count(self, action: int) -> np.ndarray:
        return (self.action == action).cumsum(0)


def timetable(schedule: str, stages: int, microbatches: int, backward: bool = True) -> Timetable:
    """The table of a schedule: each stage takes its next action as soon as its input is there."""
    if schedule not in SCHEDULES:
        raise UsageError(f"there is no schedule called {schedule!r}: use {either(SCHEDULES)}")
    if stages < 1 or microbatches < 1:
        raise UsageError(f"{stages} stages and {microbatches} microbatches: use 1 or more of each")
    queues = []
    for stage in range(stages):
        ahead = SCHEDULES[schedule](stage, stages, microbatches)
        queue = [(FORWARD, m) for m in range(ahead)]
        for m in range(microbatches):
            if backward:
                queue.append((BACKWARD, m))
            if m + ahead < microbatches:
                queue.append((FORWARD, m + ahead))
        queues.append(queue)

    done: set[tuple[int, int, int]] = set()

    def ready(stage: int, action: int, m: int) -> bool:
        sender = stage - 1 if action == FORWARD else stage + 1
        return sender in (-1, stages) or (sender, action, m) in done

    ticks = []
    while any(queues):
        tick = [
            queue.pop(0) if queue and ready(stage, *queue[0]) else (IDLE, 0)
            for stage, queue in enumerate(queues)
        ]
        done.update((stage, *entry) for stage, entry in enumerate(tick))
        ticks.append(tick)
    return Timetable(*np.array(ticks).transpose(2, 0, 1))
