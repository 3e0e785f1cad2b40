"""`ddpkit bench collectives`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from ddpkit.cli.reports import publish
from ddpkit.errors import UsageError

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def collectives(
    devices: Annotated[
        int | None,
        typer.Option(metavar="N", help="By default all the accelerators, or 8 simulated devices."),
    ] = None,
    sizes: Annotated[
        str, typer.Option(metavar="LIST", help="The array's sizes on each device.")
    ] = "1KB,32KB,1MB,16MB",
    algorithms: Annotated[
        str, typer.Option(metavar="LIST", help="All-reduces to compare with psum.")
    ] = "ring,tree,doubling,halving,server",
    repeats: Annotated[int, typer.Option(metavar="N", help="Timed calls of each case.")] = 15,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where collectives.json and collectives.png go.")
    ] = Path("runs/bench"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time each hand-written all-reduce against lax.psum, over a range of sizes."""
    byte_counts = [_parse_size(size) for size in sizes.split(",")]
    names = [name.strip() for name in algorithms.split(",")]

    from ddpkit import plots
    from ddpkit.bench.collectives import time_collectives
    from ddpkit.devices import find_devices

    result = time_collectives(find_devices(devices), byte_counts, names, repeats)
    publish("collectives", result, plots.collective_times(result), out, as_json)


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?)?b?", text.strip().lower())
    if not found:
        raise UsageError(f"--sizes holds {text!r}: use sizes such as 4096,64KB,16MB,1GiB")
    return round(float(found[1]) * UNITS[found[2] or ""])
