"""What the processes of one run need in order to act as one. With one process, all is trivial."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_leader() -> bool:
    """Whether this is the process that prints and writes logs."""
    return jax.process_index() == 0


def largest(numbers: Sequence[int]) -> list[int]:
    """The largest of each number over all processes. Each waits here for the others."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def barrier() -> None:
    """Wait until every process is here."""
    largest([0])
