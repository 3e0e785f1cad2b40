"""Compile a step for its devices, and keep Python from running far ahead of them."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ddpkit.devices import Device, is_simulated

_MULTI_GPU_OPTIONS = {
    # Overlap collectives with computation. XLA does so by default only from the H100 on.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Combined reduce-scatters keep unsharded gradients waiting, which ZeRO-2 is meant to avoid.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1,
}


class Throttled:
    """A compiled function of which only a few calls are in flight at a time.

    JAX returns before a call has finished. On simulated devices a queue of calls can occupy every
    thread while a collective waits for one more, until XLA gives up and aborts the process.
    """

    def __init__(self, compiled: Any, devices: Sequence[Device]) -> None:
        self.lower, self._compiled = compiled.lower, compiled
        self._limit = 1 if is_simulated(devices) else 4
        self._in_flight: deque[Any] = deque()

    def __call__(self, *args: Any) -> Any:
        while len(self._in_flight) >= self._limit:
            jax.block_until_ready(self._in_flight.popleft())
        output = self._compiled(*args)
        metric = jax.tree.leaves(output)[-1]  # It is small, and never donated to the next call.
        if not isinstance(metric, jax.core.Tracer):
            self._in_flight.append(metric)
        return output


def jit_for(devices: Sequence[Device], fn: Callable[..., Any], donated: tuple[int, ...]) -> Any:
    """`jax.jit(fn)`, with the compiler options for these devices."""
    plain = jax.jit(fn, donate_argnums=donated)
    if not (options := compiler_options(devices)):
        return plain
    tuned = jax.jit(fn, donate_argnums=donated, compiler_options=options)

    def call(*args: Any) -> Any:
        # Only an outermost `jit` may have options, and users may call a step inside their own.
        is_nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args))
        return (plain if is_nested else tuned)(*args)

    vars(call)["lower"] = tuned.lower
    return call


def compiler_options(devices: Sequence[Device]) -> dict[str, Any]:
    """What a step asks of XLA beyond its defaults. `XLA_FLAGS` takes precedence."""
    if len(devices) < 2 or devices[0].platform != "gpu":
        return {}
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _MULTI_GPU_OPTIONS.items() if name not in flags}
