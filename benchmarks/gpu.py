"""ddpkit beside torch.compile on one GPU, in bfloat16. docs/speed.md gives the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ddpkit.bench.train import run_benchmark
from ddpkit.models.presets import PRESETS

Run = dict[str, Any]

WORK: dict[str, dict[str, Any]] = {
    "small": {"vocab_size": 65, "batch_size": 64, "dropout": 0.2, "steps": 300},
    "gpt2": {"vocab_size": 50_257, "batch_size": 16, "dropout": 0.0, "steps": 60},
}
WARM_UP_STEPS = 10
# The mode of torch.compile, and the attention kernel. "reduce-overhead" adds CUDA graphs.
BASELINES = [
    f"{mode}/{kernel}" for mode in ("default", "reduce-overhead") for kernel in ("flash", "cudnn")
]
RECIPE = ["--model", "small", "--batch-size", "64", "--dropout", "0.2"]
SMOKE_SHAPE = {"layers": 1, "heads": 2, "width": 16, "context": 8}


def write_data(vocab_size: int, folder: Path) -> tuple[Path, Path]:
    """Random tokens, as uneven as words are (Zipf's law): as a text, and as an array."""
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, vocab_size + 1)
    drawn = rng.choice(vocab_size, 10**6, p=weights / weights.sum())
    tokens = rng.permutation(np.concatenate([drawn, np.arange(vocab_size)]))
    text, array = folder / "tokens.txt", folder / "tokens.npy"
    text.write_text("".join(map(chr, tokens + 0x20000)), encoding="utf-8")  # a character a token
    np.save(array, tokens)
    return text, array


def run_torch(python: str, **settings: Any) -> Run:
    script = Path(__file__).with_name("torch_gpu.py")
    printed = subprocess.check_output([python, script, json.dumps(settings)], text=True)
    return json.loads(printed.splitlines()[-1])


def step_seconds(run: Run) -> float:
    return np.median(np.diff(run["clock"][WARM_UP_STEPS:])).item()


def throughput(model: str, args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    work, shape = WORK[model], SMOKE_SHAPE if args.smoke else PRESETS[model]
    text, tokens = write_data(work["vocab_size"], scratch)
    both = {"batch_size": work["batch_size"], "dropout": work["dropout"]}
    both["count"] = WARM_UP_STEPS + (2 if args.smoke else work["steps"])
    ours = {"data": str(text), "model": model, "precision": "bfloat16", "devices": 1, **shape}
    theirs = {"tokens": str(tokens), "shape": shape, "bias": model == "gpt2"}
    theirs["device"] = "cpu" if args.smoke else "cuda"

    runs: dict[str, list[Run]] = {name: [] for name in ["ddpkit", *args.baselines]}
    for _ in range(args.repeats):  # Interleaved, so that a hot GPU slows both sides alike.
        runs["ddpkit"].append(run_benchmark(task="train", **both, **ours))
        for name in args.baselines:
            mode, _, attention = name.partition("/")
            run = run_torch(args.torch_python, mode=mode, attention=attention, **both, **theirs)
            runs[name].append(run)

    print(f"\n{model}, batch {work['batch_size']}, dropout {work['dropout']}")
    row = "{:22} {:>10} {:>8} {:>8}  {}".format
    print(row("", "tokens/s", "step ms", "peak GB", "time over ddpkit's"))
    results = {}
    for name, its in runs.items():
        seconds = [step_seconds(run) for run in its]
        ratios = np.divide(seconds, [step_seconds(run) for run in runs["ddpkit"]])
        step, peak = statistics.median(seconds), max(run["peak_bytes"] for run in its)
        rate = work["batch_size"] * shape["context"] / step
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(
            row(name, f"{rate:,.0f}", f"{1e3 * step:.2f}", f"{peak / 1e9:.1f}", spread), flush=True
        )
        results[name] = {"tokens_per_s": rate, "step_seconds": seconds, "peak_bytes": peak}
    return results


def first_step_seconds(flags: list[str], out: Path, cache: Path) -> float:
    """From typing `ddpkit train` to the first line of its metrics."""
    command = [sys.executable, "-m", "ddpkit", "train", *flags, "--devices", "1", "--out", str(out)]
    settings = {**os.environ, "DDPKIT_CACHE": str(cache)}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)  # so that it uses its own cache
    metrics, log, started = out / "metrics.jsonl", out.with_suffix(".log"), time.perf_counter()
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=settings, stdout=file, stderr=file) as run,
    ):
        while not (metrics.exists() and metrics.stat().st_size):
            if run.poll() is not None:
                raise RuntimeError(f"ddpkit train ended before its first step:\n{log.read_text()}")
            time.sleep(0.05)
        run.kill()
        return time.perf_counter() - started


def start(smoke: bool, scratch: Path) -> dict[str, float]:
    flags = RECIPE + [f"--{name}={size}" for name, size in SMOKE_SHAPE.items() if smoke]
    cold, warm = (first_step_seconds(flags, scratch / run, scratch / "cache") for run in "ab")
    print(f"\nddpkit train {' '.join(flags)}")
    print(f"First step after {cold:.1f} s, and the second time after {warm:.1f} s", flush=True)
    return {"first_time_s": cold, "second_time_s": warm}


def main() -> None:
    parts = ["start", *WORK]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/gpu.json"))
    parser.add_argument("--smoke", action="store_true", help="toy models, to see that it runs")
    args = parser.parse_args()
    if args.smoke:
        args.baselines, args.repeats = ["eager/flash"], 1

    results: dict[str, Any] = {}
    if not args.smoke:
        machine = run_benchmark(task="machine")
        if not machine["accelerators"]:
            parser.error("JAX sees no GPU: install ddpkit[cuda], or use compare.py for the CPU")
        results["hardware"] = machine["hardware"]
        print(f"On {machine['hardware']}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # Only the first round compiles.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(scratch / "jax"))
        for part in args.only:
            results[part] = (
                start(args.smoke, scratch) if part == "start" else throughput(part, args, scratch)
            )
    if not args.smoke:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
