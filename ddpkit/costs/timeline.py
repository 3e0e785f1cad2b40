"""The timeline of one data-parallel step, in which all-reduces overlap the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ddpkit.errors import UsageError
from ddpkit.fusion import fill_buckets


class Span(NamedTuple):
    """A stretch of work, in seconds from the start of the step."""

    work: Literal["forward", "backward", "all-reduce"]
    start: float
    end: float
    measured: bool


@dataclass(frozen=True)
class Timeline:
    """The forward pass, the backward pass, and one all-reduce for each bucket of gradients."""

    spans: tuple[Span, ...]

    @property
    def seconds(self) -> float:
        return max(span.end for span in self.spans)

    @property
    def waiting(self) -> float:
        """The exposed communication time: the seconds that no computation overlaps."""
        return self.seconds - max(span.end for span in self.spans if span.work == "backward")


def step_timeline(
    forward: float,
    backward: float,
    layer_bytes: Sequence[int],
    reduce_time: Callable[[int], float],
    *,
    bucket_bytes: float = 0,
    overlap: bool = True,
    measured: bool = False,
) -> Timeline:
    """Model a step whose passes take `forward` and `backward` seconds, which may be `measured`.

    The backward pass goes from the last layer to the first, and each layer takes a time in
    proportion to its gradient's size in `layer_bytes`. The gradients fill buckets, which are
    all-reduced one at a time in `reduce_time(bytes)` seconds. With `overlap` a bucket starts as
    soon as it is full, and otherwise after the backward pass.
    """
    if not (forward >= 0 and backward >= 0 and len(layer_bytes) and min(layer_bytes) > 0):
        raise UsageError(
            f"cannot lay out passes of {forward} and {backward} seconds over layers of "
            f"{list(layer_bytes)} bytes: use times of 0 or more, and at least one size, all above 0"
        )
    computed = forward + backward
    spans = [Span("forward", 0, forward, measured), Span("backward", forward, computed, measured)]
    gradients = [np.broadcast_to(np.uint8(0), size) for size in reversed(layer_bytes)]
    done, link_free = 0, 0.0
    for bucket in fill_buckets(gradients, bucket_bytes):
        size = sum(gradients[i].size for i in bucket)
        done += size
        ready = forward + backward * done / sum(layer_bytes) if overlap else computed
        start = max(ready, link_free)
        link_free = start + reduce_time(size)
        spans.append(Span("all-reduce", start, link_free, False))
    return Timeline(tuple(spans))
