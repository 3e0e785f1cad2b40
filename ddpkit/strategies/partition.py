"""Divide layers among the stages of a pipeline."""

import functools
import math
from collections.abc import Sequence

from ddpkit.errors import UsageError


def partition(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """How many consecutive layers each stage takes, so that the heaviest is as light as can be.

    Among equally good splits the most even one wins, with the longer stages first.
    """
    layers = len(costs)
    if not 1 <= stages <= layers:
        raise UsageError(
            f"{layers} layers cannot fill {stages} stages: use between 1 and {layers} stages"
        )
    for layer, cost in enumerate(costs):
        if not 0 <= cost < math.inf:
            raise UsageError(f"layer {layer} costs {cost}: use a finite number of 0 or more")

    @functools.cache
    def load(start: int, end: int) -> float:
        return math.fsum(costs[start:end])  # rounds only once, so that equal stages tie

    @functools.cache
    def best(start: int, stages: int) -> tuple[list[float], tuple[int, ...]]:
        """For the layers from `start` on: the stages' costs, heaviest first, and their sizes."""
        if stages == 1:
            return [load(start, layers)], (layers - start,)
        splits = []
        for end in range(layers - stages + 1, start, -1):
            loads, sizes = best(end, stages - 1)
            loads = sorted([load(start, end), *loads], reverse=True)
            splits.append((loads, (end - start, *sizes)))
        return min(splits, key=lambda split: split[0])

    return best(0, stages)[1]
