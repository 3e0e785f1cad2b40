"""Time training. Each run has its own process, to measure its start-up time and peak memory."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ddpkit.errors import UsageError
from ddpkit.utils.tables import format_table

WARM_UP_STEPS = 3
SIMULATED_NOTE = (
    "Simulated devices share the same cores, so more of them add no computing power. A gain over "
    "one device only means that the cores were kept busier."
)


@dataclass(frozen=True)
class Speed:
    """One configuration: the medians over its runs, and the range of their throughput."""

    name: str
    devices: int
    tokens_per_s: float
    slowest: float
    fastest: float
    step_ms: float
    first_step_s: float  # from starting the process, so with imports and compilation
    peak_mb: float  # of the fullest accelerator, or else of the process
    matmul_share: float  # model FLOP/s over the measured peak of a matrix product, like MFU

    @classmethod
    def of(cls, name: str, runs: Sequence[Mapping[str, Any]], flops_per_s: float) -> "Speed":
        """Summarise several runs. `flops_per_s` is the peak of all their devices."""
        seconds = [np.median(np.diff(run["clock"][WARM_UP_STEPS:])).item() for run in runs]
        step, tokens = statistics.median(seconds), runs[0]["tokens"]
        return cls(
            name,
            runs[0]["devices"],
            tokens / step,
            tokens / max(seconds),
            tokens / min(seconds),
            1e3 * step,
            statistics.median(run["clock"][0] for run in runs),
            statistics.median(run["peak_bytes"] for run in runs) / 1e6,
            runs[0]["flops"] / step / flops_per_s,
        )


def table(speeds: Sequence[Speed]) -> str:
    """Format the results as a text table."""
    names = "devices", "tokens/s", "range", "step ms", "first step s", "peak MB", "matmul share"
    rows = [["", *names]]
    for s in speeds:
        rates = f"{s.tokens_per_s:,.0f}", f"{s.slowest:,.0f} - {s.fastest:,.0f}"
        costs = f"{s.step_ms:.1f}", f"{s.first_step_s:.1f}", f"{s.peak_mb:,.0f}"
        rows.append([s.name, str(s.devices), *rates, *costs, f"{s.matmul_share:.0%}"])
    return "\n".join(format_table(rows))


def run_in_subprocess(
    command: Sequence[str], settings: Mapping[str, Any], python: str = sys.executable
) -> dict[str, Any]:
    """Run Python in a subprocess. Return its JSON, with "clock" in seconds since its start."""
    started = time.time()
    done = subprocess.run([python, *command, json.dumps(settings)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"a benchmark run ended with status {done.returncode}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    if "refused" in result:
        raise UsageError(result["refused"])
    return result | {"clock": [moment - started for moment in result.get("clock", ())]}


def run_benchmark(**settings: Any) -> dict[str, Any]:
    """Run `ddpkit.bench.worker` with these settings."""
    return run_in_subprocess(["-m", "ddpkit.bench.worker"], settings)


@dataclass(frozen=True, repr=False)
class Scaling:
    """Throughput by strategy and device count, and the hardware that it was measured on."""

    hardware: str
    simulated: bool
    matmul_gflops: float  # of one accelerator, or of the whole CPU
    speeds: tuple[Speed, ...]
    skipped: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"note": SIMULATED_NOTE if self.simulated else None}

    def __repr__(self) -> str:
        title = (
            f"Training on {self.hardware}; matrix products reach {self.matmul_gflops:,.0f} GFLOP/s."
        )
        return "\n".join(
            [title, table(self.speeds), *self.skipped, *[SIMULATED_NOTE] * self.simulated]
        )


def time_training(
    strategies: Sequence[str],
    counts: Sequence[int] | None,
    steps: int,
    repeats: int,
    announce: Callable[[str, int], None],
    **config: Any,
) -> Scaling:
    """Time `steps` steps for each strategy and device count. `config` is for `TrainConfig`."""
    if steps < 1 or repeats < 1:
        raise UsageError(f"{steps} steps and {repeats} repeats: use 1 or more of each")
    machine = run_benchmark(task="machine")
    accelerators, peak = machine["accelerators"], machine["flops_per_s"]
    counts = counts or [n for n in (1, 2, 4, 8) if n <= (accelerators or 8)]
    cases = [(name, n) for name in strategies for n in ([1] if name == "single" else counts)]
    runs: dict[tuple[str, int], list[dict[str, Any]]] = {case: [] for case in cases}
    skipped = []
    # The runs are interleaved, so that other load on the machine affects all cases equally.
    for _ in range(repeats):
        for name, n in list(runs):
            settings = {**config, "strategy": name, "devices": n}
            announce(name, n)
            try:
                runs[name, n].append(
                    run_benchmark(task="train", count=WARM_UP_STEPS + steps + 1, **settings)
                )
            except UsageError as error:
                skipped.append(f"Skipped {name} on {n}: {error}")
                del runs[name, n]
    if not runs:
        raise UsageError(f"nothing could be timed. {skipped[0]}")
    # Simulated devices share one CPU, so their peak does not grow with their number.
    speeds = tuple(
        Speed.of(name, results, peak * (n if accelerators else 1))
        for (name, n), results in runs.items()
    )
    return Scaling(machine["hardware"], not accelerators, peak / 1e9, speeds, tuple(skipped))
