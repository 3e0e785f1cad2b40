"""`ddpkit bench collectives` and `ddpkit bench train`."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ddpkit.cli.flags import AsJson, option
from ddpkit.errors import UsageError

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def collectives(
    devices: Annotated[
        int | None, option("By default all the accelerators, or 8 simulated devices.")
    ] = None,
    sizes: Annotated[
        str, option("The array's sizes on each device.", "LIST")
    ] = "1KB,32KB,1MB,16MB",
    algorithms: Annotated[
        str, option("All-reduces to compare with psum.", "LIST")
    ] = "ring,tree,doubling,halving,server",
    repeats: Annotated[int, option("Timed calls of each case.")] = 15,
    out: Annotated[Path, option("Where collectives.json and collectives.png go.", "DIR")] = Path(
        "runs/bench"
    ),
    as_json: AsJson = False,
) -> None:
    """Time each hand-written all-reduce against lax.psum, over a range of sizes."""
    byte_counts = [_parse_size(size) for size in sizes.split(",")]
    names = [name.strip() for name in algorithms.split(",")]

    from ddpkit import plots
    from ddpkit.bench.collectives import time_collectives
    from ddpkit.devices import find_devices

    result = time_collectives(find_devices(devices), byte_counts, names, repeats)
    _publish("collectives", result, plots.collective_times(result), out, as_json)


def train(
    model: Annotated[str, option("As for ddpkit train.", "NAME")] = "tiny",
    strategies: Annotated[
        str, typer.Option("--strategies", "--strategy", metavar="LIST", help="Strategies to time.")
    ] = "single,pmap,ddp,auto,zero1,zero2,zero3,tensor,gpipe,1f1b",
    devices: Annotated[
        str | None, option("Device counts; by default 1,2,4,8, as GPUs allow.", "LIST")
    ] = None,
    batch_size: Annotated[int, option("The global batch size.")] = 16,
    precision: Annotated[str, option("As for ddpkit train.", "NAME")] = "float32",
    steps: Annotated[int, option("Timed steps in each run.")] = 20,
    repeats: Annotated[int, option("Runs of each case.")] = 1,
    out: Annotated[Path, option("Where train.json and train.png go.", "DIR")] = Path("runs/bench"),
    as_json: AsJson = False,
) -> None:
    """Time training for each strategy and device count. Each pair takes some seconds to compile."""
    counts = [count.strip() for count in devices.split(",")] if devices else []
    if not all(count.isdecimal() and int(count) for count in counts):
        raise UsageError(f"--devices is {devices!r}: use counts of 1 or more, as in 1,2,4")

    from ddpkit import plots
    from ddpkit.bench.train import time_training
    from ddpkit.strategies import find_strategy

    names = [name.strip() for name in strategies.split(",")]
    for name in names:
        find_strategy(name)
    config = {"model": model, "batch_size": batch_size, "precision": precision}
    result = time_training(names, [*map(int, counts)], steps, repeats, _announce, **config)
    lines: dict[str, dict[int, float]] = {}
    for speed in result.speeds:
        lines.setdefault(speed.name, {})[speed.devices] = speed.tokens_per_s
    picture = plots.curves(
        lines,
        title=f"{model} on {result.hardware} (measured)",
        xlabel="simulated devices, on the same cores" if result.simulated else "devices",
        ylabel="tokens per second",
    )
    _publish("train", result, picture, out, as_json)


def _announce(name: str, count: int) -> None:
    print(f"Timing {name} on {count} device(s)", file=sys.stderr)


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?)?b?", text.strip().lower())
    if not found:
        raise UsageError(f"--sizes holds {text!r}: use sizes such as 4096,64KB,16MB,1GiB")
    return round(float(found[1]) * UNITS[found[2] or ""])


def _publish(name: str, result: Any, picture: Any, out: Path, as_json: bool) -> None:
    """Print the result, then save it. In that order, an unwritable folder loses no measurement."""
    text = json.dumps(result.as_json(), indent=2)
    print(text if as_json else result)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    picture.save(out / f"{name}.png")
    print(f"Wrote {name}.json and {name}.png in {out}", file=sys.stderr)
