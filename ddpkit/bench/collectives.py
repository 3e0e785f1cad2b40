"""Time each all-reduce against `lax.psum`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.collectives import ALL_REDUCES, find_all_reduce
from ddpkit.devices import Device, describe, is_simulated
from ddpkit.errors import UsageError
from ddpkit.sharding import DATA_AXIS, make_mesh, put
from ddpkit.utils.limits import host_bytes
from ddpkit.utils.tables import format_table

WARM_UP_CALLS = 2
COPIES_IN_MEMORY = 6  # the input on the host and on the device, the result, and scratch space
SIMULATED_NOTE = (
    "These devices are simulated: a message is a copy in memory, and the devices take turns on the "
    "same cores. So the times follow the bytes that all devices copy together, not the busiest "
    "link, and do not rank the algorithms for a real network."
)


@dataclass(frozen=True)
class Timing:
    """One algorithm at one size. `low_ms` and `high_ms` are the quartiles of its times."""

    algorithm: str
    bytes: int
    median_ms: float
    low_ms: float
    high_ms: float
    times_psum: float
    bus_gb_per_s: float  # bus bandwidth as in nccl-tests: a ring's bytes per device, per second


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The timings, and the hardware that they were measured on."""

    hardware: str
    devices: int
    simulated: bool
    jax_version: str
    repeats: int
    timings: tuple[Timing, ...]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"note": SIMULATED_NOTE if self.simulated else None}

    def __repr__(self) -> str:
        title = (
            f"All-reduce of float32 on {self.hardware}, JAX {self.jax_version}, "
            f"{self.repeats} calls each."
        )
        rows = [["bytes", "algorithm", "median ms", "middle half, ms", "× psum", "bus GB/s"]]
        for t in self.timings:
            spread = f"{t.low_ms:.3f} - {t.high_ms:.3f}"
            ratios = f"{t.times_psum:.2f}", f"{t.bus_gb_per_s:.3f}"
            rows.append([f"{t.bytes:,}", t.algorithm, f"{t.median_ms:.3f}", spread, *ratios])
        return "\n".join([title, *format_table(rows, (1,)), *[SIMULATED_NOTE] * self.simulated])


def time_collectives(
    devices: Sequence[Device],
    sizes: Sequence[int],
    algorithms: Sequence[str] = tuple(ALL_REDUCES),
    repeats: int = 15,
) -> Benchmark:
    """Time `lax.psum` and each of `algorithms` on float32 arrays of `sizes` bytes per device."""
    _check_arguments(devices, sizes, repeats)
    mesh = make_mesh(devices)
    programs = {name: _jit_all_reduce(name, mesh) for name in ["psum", *algorithms]}
    timings = [t for size in sorted(set(sizes)) for t in _time_size(programs, mesh, size, repeats)]
    return Benchmark(
        describe(devices),
        len(devices),
        is_simulated(devices),
        jax.__version__,
        repeats,
        tuple(timings),
    )


def _jit_all_reduce(name: str, mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    all_reduce, rows = find_all_reduce(name), P(DATA_AXIS)
    return jax.jit(
        jax.shard_map(lambda x: all_reduce(x, DATA_AXIS), mesh=mesh, in_specs=rows, out_specs=rows)
    )


def _time_size(programs: dict[str, Any], mesh: Mesh, size: int, repeats: int) -> list[Timing]:
    n = mesh.size
    # Small whole numbers, whose sum is exact in any order.
    rows = np.random.default_rng(0).integers(0, 9, (n, size // 4), np.int8).astype(np.float32)
    x, total = put(rows.ravel(), NamedSharding(mesh, P(DATA_AXIS))), rows.sum(0)
    for name, program in programs.items():
        if not all(np.array_equal(shard.data, total) for shard in program(x).addressable_shards):
            raise RuntimeError(f"{name} gives a wrong sum on these devices: run `ddpkit doctor`")

    # The calls are interleaved, so that other load on the machine affects all algorithms equally.
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(WARM_UP_CALLS + repeats):
        for name, program in programs.items():
            start = time.perf_counter()
            result = program(x).block_until_ready()  # JAX returns before the work is done
            seconds[name].append(time.perf_counter() - start)
            del result  # freed after the clock has stopped

    quartiles = {
        name: (1e3 * np.percentile(calls[WARM_UP_CALLS:], [50, 25, 75])).tolist()
        for name, calls in seconds.items()
    }
    bus_bytes = 2 * (n - 1) / n * total.nbytes
    return [
        Timing(name, total.nbytes, ms, low, high, ms / quartiles["psum"][0], bus_bytes / ms / 1e6)
        for name, (ms, low, high) in quartiles.items()
    ]


def _check_arguments(devices: Sequence[Device], sizes: Sequence[int], repeats: int) -> None:
    if len(devices) < 2:
        raise UsageError(f"there is no all-reduce on {len(devices)} device: use 2 or more")
    if repeats < 1:
        raise UsageError(f"repeats is {repeats}: use 1 or more")
    if min(sizes, default=0) < 4:
        raise UsageError(f"the sizes are {list(sizes)}: use 4 bytes (one float32) or more")
    if devices[0].platform == "cpu":
        memory = host_bytes() / len(devices)
    else:
        memory = (devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
    if max(sizes) * COPIES_IN_MEMORY > memory:
        raise UsageError(
            f"a size of {max(sizes):,} bytes does not fit in memory on {len(devices)} devices: "
            f"use at most {memory // COPIES_IN_MEMORY // 10**6:,.0f}MB"
        )
