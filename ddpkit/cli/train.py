"""`ddpkit train`."""

import contextlib
import dataclasses
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ddpkit.cli.launch import Coordinator, JoinTimeout, Processes, ProcessId
from ddpkit.errors import UsageError
from ddpkit.training.config import LEARNING_RATES, TrainConfig, parse_mesh
from ddpkit.training.host_memory import keep_freed_memory

DEFAULTS = {field.name: field.default for field in dataclasses.fields(TrainConfig)}
RATES = ", ".join(f"{rate:g} for {name}" for name, rate in LEARNING_RATES.items())


def option(text: str, metavar: str = "N", default_of: str | None = None) -> Any:
    """A flag that is None unless given, so that --resume can tell which were."""
    default = f"  [default: {DEFAULTS[default_of]}]" if default_of else ""
    return typer.Option(help=text + default, metavar=metavar, show_default=False)


def train(
    data: Annotated[
        str | None, option("python-docs, shakespeare or a text file.", "NAME|FILE", "data")
    ] = None,
    model: Annotated[
        str | None, option("tiny, small, gpt2 or gpt2-medium.", "NAME", "model")
    ] = None,
    init_from: Annotated[
        str | None,
        option(
            "Fine-tune a published GPT-2, such as distilbert/distilgpt2, or one in a folder. "
            "The default --context is then 128, and the default --lr 0.0001 for adamw.",
            "NAME",
        ),
    ] = None,
    layers: Annotated[int | None, option("Blocks, in place of the model's own number.")] = None,
    heads: Annotated[int | None, option("Attention heads, likewise.")] = None,
    width: Annotated[int | None, option("Numbers in a token's vector, likewise.")] = None,
    context: Annotated[int | None, option("Tokens in an example, likewise.")] = None,
    dropout: Annotated[float | None, option("Dropout rate.", "P", "dropout")] = None,
    steps: Annotated[int | None, option("Steps in the whole run.", "N", "steps")] = None,
    batch_size: Annotated[
        int | None, option("Examples a step, over all devices.", "N", "batch_size")
    ] = None,
    optimizer: Annotated[
        str | None, option("The optimizer.", "|".join(LEARNING_RATES), "optimizer")
    ] = None,
    lr: Annotated[
        float | None,
        option(f"Peak learning rate.  [default: {RATES}; less if wider than tiny]", "X"),
    ] = None,
    warmup: Annotated[
        int | None, option("Steps in which the learning rate rises.", "N", "warmup")
    ] = None,
    seed: Annotated[
        int | None, option("Decides weights, batches and dropout.", "N", "seed")
    ] = None,
    strategy: Annotated[
        str | None,
        option(
            "single, pmap, ddp, auto, zero1, zero2, zero3 (fsdp), tensor, gpipe, 1f1b or hybrid.",
            "NAME",
            "strategy",
        ),
    ] = None,
    devices: Annotated[
        int | None, option("Devices in all.  [default: every accelerator, or 2 to 4 simulated]")
    ] = None,
    mesh: Annotated[
        str | None, option("For hybrid, as in data=2,tensor=2,stage=2.", "SIZES")
    ] = None,
    microbatches: Annotated[int | None, option("Parts of a batch in a pipeline.")] = None,
    schedule: Annotated[
        str | None, option("The pipeline schedule of hybrid.", "gpipe|1f1b")
    ] = None,
    all_reduce: Annotated[
        str | None,
        option("Sum gradients by hand: ring, tree, doubling, halving or server.", "NAME"),
    ] = None,
    bucket_mb: Annotated[
        float | None,
        option(
            "Fuse gradients into buckets of this many MiB.  [default: 25 with --all-reduce]", "X"
        ),
    ] = None,
    compress: Annotated[
        str | None, option("Send gradients in 16 bits.", "float16|bfloat16")
    ] = None,
    accumulate: Annotated[
        int | None, option("Take a batch in this many parts, to save memory.")
    ] = None,
    remat: Annotated[
        bool | None,
        typer.Option(
            "--remat/--no-remat", help="Recompute activations, to save memory.", show_default=False
        ),
    ] = None,
    precision: Annotated[
        str | None, option("float32, mixed, bfloat16 or float16.", "NAME", "precision")
    ] = None,
    out: Annotated[
        Path | None, option("The run's folder.  [default: a new one under runs/]", "DIR")
    ] = None,
    checkpoint_every: Annotated[
        int | None, option("Save every N steps, as well as at the end.")
    ] = None,
    keep_checkpoints: Annotated[
        int | None, option("How many of the newest to keep.", "N", "keep_checkpoints")
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on with the run in --out, with its stored settings."),
    ] = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    join_timeout: JoinTimeout = None,
) -> None:
    """Train a GPT, and print its validation loss and a sample."""
    given = {name: x for name, x in dict(locals()).items() if name in DEFAULTS and x is not None}
    if mesh is not None:
        given["mesh"] = parse_mesh(mesh)
    if resume and out is None:
        raise UsageError("--resume needs to know which run: add --out DIR")

    keep_freed_memory(None if resume else TrainConfig(**given))
    from ddpkit import cluster

    with cluster.join(coordinator, processes, process_id, join_timeout):
        status = _train(given, resume)
    raise typer.Exit(status)


def _train(given: dict[str, Any], resume: bool) -> int:
    from ddpkit import training
    from ddpkit.training.processes import is_leader
    from ddpkit.training.run_folder import fresh_folder
    from ddpkit.training.runs import pick_devices

    if "out" not in given:
        pick_devices(TrainConfig(**given))  # naming the folder starts JAX, so choose these first
    out = given.pop("out", None) or fresh_folder()
    try:
        if resume:
            result = training.resume(out, quiet=False, **given)
        else:
            result = training.train(TrainConfig(out=out, **given), quiet=False)
    except (training.Interrupted, training.Diverged) as stop:
        if is_leader():
            print(stop, file=sys.stderr)
        return stop.exit_status
    except UsageError:
        if out.parent == Path("runs"):
            with contextlib.suppress(OSError):
                out.rmdir()  # only if it is empty
        raise
    if is_leader():
        summary = result.summary
        print(f"Validation loss: {summary['val_loss']:.4f}")
        if summary["step_ms"]:
            print(f"A step: {summary['step_ms']:.1f} ms, {summary['tokens_per_s']:,.0f} tokens/s")
        print(f"\n{result.model.sample()}\n")
        print(f"The run is in {out}. For more text: ddpkit sample {shlex.quote(str(out))}")
    return 0
