"""Collectives on Python values, with which the processes of a run agree. One process works too."""

import zlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from ddpkit.errors import UsageError


def is_leader() -> bool:
    """Whether this process is rank 0, which prints and writes the logs."""
    return jax.process_index() == 0


def all_reduce_max(numbers: Sequence[int]) -> list[int]:
    """The maximum of each number over all processes. Every process must call this."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def barrier() -> None:
    """Wait until every process has called this."""
    all_reduce_max([0])


def differing(facts: Mapping[str, object]) -> list[str]:
    """The keys whose values differ between processes. Every process must give the same keys."""
    sums = [zlib.crc32(repr(fact).encode()) // 2 for fact in facts.values()]
    # The processes agree on a checksum if its maximum equals its minimum.
    found = all_reduce_max([*sums, *(-x for x in sums)])
    return [name for i, name in enumerate(facts) if found[i] != -found[i + len(facts)]]


def require_same(facts: dict[str, object]) -> None:
    """Refuse to go on if the processes disagree, because they would hang or train wrongly."""
    if names := differing(facts):
        raise UsageError(
            f"the processes differ in {', '.join(names)}: give all the same flags, the same "
            "text and an --out on a file system that they share"
        )
