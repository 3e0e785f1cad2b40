"""Argument checks and worker selection for the functions of this package."""

from numbers import Integral
from typing import Any, TypeAlias

from ddpkit.errors import UsageError

Client: TypeAlias = Any  # distributed.Client, which only cluster.py imports


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise `UsageError` unless `value` is a whole number of `minimum` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} is {value!r}: use a whole number of {minimum} or more")


def choose_workers(client: Client, workers: int | None) -> list[str]:
    """The addresses of `workers` of the cluster's workers; by default, of all."""
    addresses = sorted(client.nthreads())
    if not addresses:
        raise UsageError("the cluster has no workers: start some with `dask worker`")
    if workers is not None:
        require_count("workers", workers)
        if workers > len(addresses):
            raise UsageError(
                f"{workers} workers were asked for, but the cluster has {len(addresses)}: ask for "
                f"at most {len(addresses)}, or start a larger one with connect({workers})"
            )
    return addresses[:workers]
