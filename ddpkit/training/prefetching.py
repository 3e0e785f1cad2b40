"""The training batches, fetched and placed on the devices ahead of their steps."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ddpkit.errors import UsageError
from ddpkit.sharding import Batch, named_leaves
from ddpkit.strategies import Strategy
from ddpkit.strategies.engine.batches import as_arrays
from ddpkit.strategies.engine.params import is_inexact

Batches: TypeAlias = Callable[[int], Batch] | Iterable[Batch]

# Several processes must know that all have a batch before any starts its step. With this many
# batches in hand, they need not synchronize at every step.
_MULTI_PROCESS_DEPTH = 8

# The iterators that the latest runs with a folder have read from. Each entry is a reference.
_used_iterators: deque[Callable[[], object]] = deque(maxlen=8)


class Prefetched(NamedTuple):
    """A batch on the devices, and the names of its arrays that hold NaN or infinity."""

    batch: Batch
    non_finite: frozenset[str]


class Prefetcher:
    """`ready` holds the next batches. If the loader fails, those before the failure stay usable."""

    def __init__(self, strategy: Strategy, batches: Iterator[Batch]) -> None:
        self.ready: deque[Prefetched] = deque()
        self.error: BaseException | None = None
        self._strategy, self._batches = strategy, batches
        self._depth = 1 if jax.process_count() == 1 else _MULTI_PROCESS_DEPTH

    def fill(self) -> None:
        """Fetch until `ready` is full, the batches end, or something raises."""
        if self.error:
            return
        try:
            for batch in itertools.islice(self._batches, self._depth - len(self.ready)):
                self.ready.append(Prefetched(self._strategy.place_batch(batch), _non_finite(batch)))
        except BaseException as error:
            self.error = error


def remaining(batches: Batches, taken: int, steps: int, resumable: bool) -> Iterator[Batch]:
    """The batches of the steps after `taken`. An iterable is read from its start."""
    if callable(batches):
        return map(batches, range(taken, steps))
    if isinstance(batches, Sequence) and len(batches) < steps:
        raise UsageError(
            f"there are {len(batches)} batches for {steps} steps: give more, as with "
            "itertools.cycle, or a function of the step"
        )
    if resumable and taken < steps and isinstance(batches, Iterator):
        if taken and any(used() is batches for used in _used_iterators):
            raise UsageError(
                "an earlier call of fit has partly used this iterator, and resuming would skip "
                f"{taken} more of its batches: create it anew, or give a function of the step"
            )
        _used_iterators.append(_reference(batches))
    return itertools.islice(require_batches(batches), taken, steps) if taken < steps else iter(())


def require_batches(batches: Any) -> Iterable[Batch]:
    """Refuse one batch where several are needed."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise UsageError(
            f"got a {type(batches).__name__} where batches are needed: give a list of them, or a "
            "function, such as `lambda step: batch`"
        )
    return batches


def _non_finite(batch: Batch) -> frozenset[str]:
    arrays = named_leaves(as_arrays(batch))
    names = [name for name, x in arrays.items() if is_inexact(x) and not np.isfinite(x).all()]
    # `as_arrays` wraps a batch that is not a dict, and the caller does not know the wrapper's key.
    return frozenset(name.removeprefix("_wrapped").lstrip("/") or "its array" for name in names)


def _reference(iterator: object) -> Callable[[], object]:
    try:
        return weakref.ref(iterator)  # so that a generator can still shut its workers down
    except TypeError:  # built-in iterators, such as `map`, take no weak reference
        return lambda: iterator
