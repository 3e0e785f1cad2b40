"""ddpkit beside PyTorch on this machine, in float32. docs/speed.md gives the method and figures."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddpkit.bench.train import WARM_UP_STEPS, Speed, run_benchmark, run_in_subprocess, table
from ddpkit.data.sources import load_text
from ddpkit.models.presets import PRESETS

Run = dict[str, Any]

# Batch size and timed steps.
WORK = {"tiny": (16, 90), "small": (8, 6)}
NANOGPT = {"batch_size": 12, "steps": 2000}
# Chosen on seed 0 to reach nanoGPT's loss; reported on others.
RECIPES = {
    "adamw": {"optimizer": "adamw", "batch_size": 12, "steps": 750},
    "muon": {"optimizer": "muon", "batch_size": 16, "steps": 340, "lr": 0.016, "warmup": 20},
}
SEEDS = (1, 2, 3)


class Sides:
    """Starts a run of either side, on the same text."""

    def __init__(self, data: str, scratch: Path, torch_python: str) -> None:
        self.data, self.tokens, self.torch_python = data, scratch / "tokens.npy", torch_python
        text = np.frombuffer(load_text(data).encode("utf-32-le"), np.uint32)
        np.save(self.tokens, np.unique(text, return_inverse=True)[1])
        self.machine = run_benchmark(task="machine")
        self.device = "cuda" if self.machine["accelerators"] else "cpu"

    def torch(self, mode: str, model: str = "tiny", **settings: Any) -> Run:
        fixed = {"mode": mode, "shape": PRESETS[model], "tokens": str(self.tokens)}
        settings = {"steps": 10_000, "seed": 0, "device": self.device, **fixed, **settings}
        return run_in_subprocess(
            [str(Path(__file__).with_name("torch_train.py"))], settings, self.torch_python
        )

    def ddpkit(self, **settings: Any) -> Run:
        if self.device == "cuda":  # as the baseline has
            settings.setdefault("devices", 1)
        return run_benchmark(task="train", data=self.data, **settings)


def in_turns(contestants: dict[str, Callable[[], Run]], repeats: int) -> dict[str, list[Run]]:
    rounds = [{name: run() for name, run in contestants.items()} for _ in range(repeats)]
    return {name: [results[name] for results in rounds] for name in contestants}


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def throughput(sides: Sides, model: str, repeats: int, smoke: bool) -> dict[str, Any]:
    size, steps = (2, 2) if smoke else WORK[model]
    work = {"model": model, "batch_size": size, "count": WARM_UP_STEPS + steps + 1}
    on_cpu = sides.device == "cpu"
    modes = ["eager", *["compile"] * (not smoke), *["ddp", "onednn"] * on_cpu]
    contestants = {f"torch {mode}": partial(sides.torch, mode, **work) for mode in modes}
    contestants["ddpkit"] = partial(sides.ddpkit, **work)
    if on_cpu and model == "tiny" and not smoke:
        contestants["ddpkit single"] = partial(sides.ddpkit, strategy="single", **work)
        contestants["ddpkit ddp 8"] = partial(sides.ddpkit, devices=8, **work)
    # In every round, since a rate taken at a busy moment would flatter both sides.
    runs = in_turns(contestants | {"matmul": partial(run_benchmark, task="machine")}, repeats)

    rate = max(run["flops_per_s"] for run in [*runs.pop("matmul"), sides.torch("matmul")])
    flops = {"flops": runs["ddpkit"][0]["flops"]}
    speeds = {name: Speed.of(name, [r | flops for r in its], rate) for name, its in runs.items()}
    print(f"\n{model}, batch {size}; matrix products reach {rate / 1e9:.0f} GFLOP/s")
    print(table(list(speeds.values())))

    def time_ratio(first: str, second: str) -> list[float]:
        ms = [[Speed.of("", [r | flops], rate).step_ms for r in runs[n]] for n in (first, second)]
        ratios = np.divide(*ms).tolist()
        print(f"time of {first} over {second}: {spread(ratios)}", flush=True)
        return ratios

    pairs = [(f"torch {mode}", "ddpkit") for mode in modes]
    pairs += [("ddpkit ddp 8", "ddpkit single")] * ("ddpkit single" in runs)
    ratios = {" over ".join(pair): time_ratio(*pair) for pair in pairs}
    return {"speeds": [asdict(speed) for speed in speeds.values()], "ratios": ratios}


def time_to_loss(sides: Sides, smoke: bool) -> dict[str, Any]:
    """Whole runs, from starting Python to the loss over all the validation text."""
    short, results = {"steps": 3} if smoke else {}, {}
    modes = ["eager", *["onednn"] * (sides.device == "cpu")]
    baselines = {f"torch {mode}": partial(sides.torch, mode, **NANOGPT | short) for mode in modes}
    contestants = dict(baselines)
    for name in ["muon"] if smoke else RECIPES:
        contestants[f"ddpkit {name}"] = partial(sides.ddpkit, **RECIPES[name] | short)
    print("\nTime to a loss")
    for seed in SEEDS[:1] if smoke else SEEDS:
        for name, start in contestants.items():
            run = start(seed=seed)
            seconds, loss = run["clock"][-1], run["val_loss"]
            step_ms = 1e3 * np.median(np.diff(run["clock"][:-1]))
            results.setdefault(name, []).append({"seconds": seconds, "val_loss": loss})
            print(f"seed {seed}  {name:13} {loss:.4f} in {seconds:5.1f} s, {step_ms:.1f} ms a step")
    seconds = {name: [run["seconds"] for run in runs] for name, runs in results.items()}
    for baseline, name in itertools.product(baselines, list(results)[len(baselines) :]):
        ratios = np.divide(seconds[baseline], seconds[name])
        print(f"time of {baseline} over {name}: {spread(ratios)}", flush=True)
    return results


def memory_growth(sides: Sides, smoke: bool) -> dict[str, float]:
    steps = 1 if smoke else 120
    peaks = sides.ddpkit(count=10 * steps, steps=max(10 * steps, 20))["peaks"]
    early, late = peaks[steps] / 1e6, peaks[-1] / 1e6
    print(f"\nPeak memory: {early:.0f} MB after {steps} steps, {late:.0f} after {10 * steps}")
    return {"early_mb": early, "late_mb": late}


def main() -> None:
    parts = [*WORK, "loss", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a text file, in place of Tiny Shakespeare")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/compare.json"))
    parser.add_argument("--smoke", action="store_true", help="a few steps, to see that it runs")
    args = parser.parse_args()

    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        # Neither side may start with a cache from an earlier benchmark.
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        sides = Sides(
            args.data or ("python-docs" if args.smoke else "shakespeare"),
            Path(scratch),
            args.torch_python,
        )
        print(f"On {sides.machine['hardware']}")
        for part in ("tiny", "loss", "memory") if args.smoke else args.only:
            if part in WORK:
                results[part] = throughput(
                    sides, part, 1 if args.smoke else args.repeats, args.smoke
                )
            else:
                results[part] = (time_to_loss if part == "loss" else memory_growth)(
                    sides, args.smoke
                )
    if not args.smoke:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
