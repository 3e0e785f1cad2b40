"""`ddpkit bench train`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ddpkit.cli.reports import publish
from ddpkit.errors import UsageError


def train(
    model: Annotated[str, typer.Option(metavar="NAME", help="As for ddpkit train.")] = "tiny",
    strategies: Annotated[
        str, typer.Option("--strategies", "--strategy", metavar="LIST", help="Strategies to time.")
    ] = "single,pmap,ddp,auto,zero1,zero2,zero3,tensor,gpipe,1f1b",
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Device counts; by default 1,2,4,8, as GPUs allow."),
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="The global batch size.")] = 16,
    precision: Annotated[
        str, typer.Option(metavar="NAME", help="As for ddpkit train.")
    ] = "float32",
    steps: Annotated[int, typer.Option(metavar="N", help="Timed steps in each run.")] = 20,
    repeats: Annotated[int, typer.Option(metavar="N", help="Runs of each case.")] = 1,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where train.json and train.png go.")
    ] = Path("runs/bench"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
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
    publish("train", result, picture, out, as_json)


def _announce(name: str, count: int) -> None:
    print(f"Timing {name} on {count} device(s)", file=sys.stderr)
