"""A trace of a few training steps, from JAX's profiler."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from ddpkit.processes import is_leader
from ddpkit.training.logs import Record

_TRACED_STEPS = 10


@contextlib.contextmanager
def profiled(folder: Path | None) -> Iterator[Callable[[Record], None] | None]:
    """An `on_step` that traces the steps after the first, which compiles, into `folder`."""
    if folder is None or not is_leader():
        yield None
        return
    folder.mkdir(parents=True, exist_ok=True)  # fail now, and not after compiling
    seen = 0

    def on_step(_: Record) -> None:
        nonlocal seen
        seen += 1
        if seen == 1:
            tracing.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
        elif seen == 1 + _TRACED_STEPS:
            tracing.close()

    with contextlib.ExitStack() as tracing:
        yield on_step
    if seen < 2:
        warnings.warn("--profile traces the steps after the first: use more --steps", stacklevel=1)
