"""Start or resume a run: check everything, then open its folder and hand over to the loop."""

import contextlib
import math
import shlex
import signal
import statistics
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import jax
from tqdm import tqdm

from ddpkit.cluster.health import require_contact
from ddpkit.data.corpus import Corpus
from ddpkit.data.sources import load_pieces
from ddpkit.devices import describe, training_devices
from ddpkit.errors import UsageError
from ddpkit.models.gpt import GPTConfig, gpt_loss, param_shapes
from ddpkit.strategies import State, Strategy, parallelize
from ddpkit.training import checkpoints
from ddpkit.training.config import FIXED, TrainConfig, flag
from ddpkit.training.logs import Record
from ddpkit.training.loop import Loop
from ddpkit.training.model import TextModel, starting_model
from ddpkit.training.optimizers import make_optimizer
from ddpkit.training.processes import barrier, is_leader, require_same
from ddpkit.training.run_folder import RunFolder, StoredRun
from ddpkit.training.signals import Interrupted, StopRequest

OnStep: TypeAlias = Callable[[Record], None] | None

BUCKET_MB = 25  # for the hand-written all-reduces; the size that PyTorch's DDP uses


@dataclass(frozen=True, repr=False)
class TrainResult:
    """A finished run: what summary.json and metrics.jsonl hold, and the trained model."""

    summary: dict[str, Any]
    history: list[Record]
    model: TextModel

    @property
    def losses(self) -> list[float]:
        """The training loss of each step."""
        return [record["loss"] for record in self.history]


def train(config: TrainConfig, *, quiet: bool = True, on_step: OnStep = None) -> TrainResult:
    """Train a new model. `on_step` is given each step's record.

    Raises `Interrupted` after SIGTERM or Ctrl-C, and `Diverged` if the loss turns to NaN.
    """
    return _run(config, False, quiet, on_step)


def resume(
    out: str | Path, *, quiet: bool = True, on_step: OnStep = None, **changes: Any
) -> TrainResult:
    """Go on with the run in `out`. `changes` are fields of `TrainConfig`; the rest are stored."""
    folder = RunFolder(out)
    # A job that is killed before it writes anything is started again with the same command.
    if not folder.settings.exists() and changes.keys() & {"data", "steps", *FIXED}:
        return _run(TrainConfig(out=out, **changes), True, quiet, on_step)
    return _run(folder.read_config().resumed_with(changes), True, quiet, on_step)


def pick_devices(config: TrainConfig) -> list[Any]:
    """The run's devices. This starts JAX, so it comes before anything else that uses JAX."""
    in_mesh = math.prod(config.mesh.values()) if config.mesh else None
    alone = 1 if config.strategy == "single" else None
    return training_devices(config.devices or in_mesh or alone)


def make_strategy(config: TrainConfig, gpt: GPTConfig) -> Strategy:
    """The GPT's loss and the optimizer, under the strategy that `config` asks for."""
    by_hand = config.all_reduce not in (None, "psum")
    bucket_mb = config.bucket_mb or (BUCKET_MB if by_hand else None)
    names = ("mesh", "microbatches", "schedule", "all_reduce", "compress")
    options = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    if bucket_mb:
        options["bucket_bytes"] = math.ceil(bucket_mb * 2**20)
    return parallelize(
        gpt_loss(gpt, unroll=True),
        make_optimizer(config),
        config.strategy,
        devices=pick_devices(config),
        accumulate=config.accumulate,
        remat=config.remat,
        precision=config.precision,
        donate=True,
        **options,
    )


def _run(config: TrainConfig, resuming: bool, quiet: bool, on_step: OnStep) -> TrainResult:
    require_contact(pick_devices(config))
    say = _teller(quiet)
    folder = None if config.out is None else RunFolder(config.out)
    earlier = folder if folder and resuming and folder.settings.exists() else None
    if folder and not earlier:
        folder.require_unused()
    if not folder and config.checkpoint_every:
        raise UsageError("checkpoint_every needs a folder to save in: set out")
    saved = bool(earlier and checkpoints.list_checkpoints(earlier.checkpoints))
    if earlier and not saved and earlier.summary.exists():  # afresh would wipe its results
        raise UsageError(
            f"the finished run in {earlier.path} has no checkpoint left: put back a copy, or "
            "start a new run in another --out"
        )
    model, corpus = _model_and_corpus(config, earlier, saved)
    paths = ("data", "init_from", "out")  # these may be spelled otherwise on another machine
    settings = {flag(name): x for name, x in vars(config).items() if name not in paths}
    require_same({**settings, "their text": corpus.sha256, "the checkpoints they see": saved})
    strategy = make_strategy(config, model.config)
    say(_introduction(config, model, corpus, strategy))

    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        if folder:
            barrier()  # every process has looked at the folder before the leader changes it
            stack.enter_context(folder.locked())
        if earlier and saved:
            state, step = _restore(earlier, config, strategy, model)
            say(f"Resuming from the checkpoint of step {step}.")
        else:
            state, step = strategy.place(model.params), 0
            if resuming:
                say(f"There is no checkpoint in {config.out}: starting afresh from step 0.")
        for note in strategy.notes:
            say(note)
        history, log = folder.history(step) if folder else [], None
        barrier()
        if folder and is_leader():
            folder.write(StoredRun(config, model.config, model.tokenizer, corpus.sha256))
            log = stack.enter_context(contextlib.closing(folder.rewind(step)))
            if step < config.steps:
                folder.summary.unlink(missing_ok=True)

        with _progress_bar(config.steps, step, quiet) as bar:

            def record(line: Record) -> None:
                history.append(line)
                _show(line, bar, say)
                if on_step:
                    on_step(line)

            save_in = folder.checkpoints if folder else None
            loop = Loop(config, corpus, strategy, state, step, stop, record, log, save_in)
            loop.run()
        val_loss = math.nan if stop.signal_number else loop.validate()
        if stop.signal_number:
            raise _interrupted(loop, stop.signal_number)
        summary = _summary(loop, model, val_loss)
        if folder and is_leader() and not folder.summary.exists():
            folder.write_results(summary, history)
        return TrainResult(summary, history, replace(model, params=strategy.gather(loop.state)))


def _model_and_corpus(
    config: TrainConfig, earlier: RunFolder | None, saved: bool
) -> tuple[TextModel, Corpus]:
    """With a checkpoint to come, the model's parameters are only shapes."""
    text = load_pieces(config.data)
    if not (earlier and saved):
        model = starting_model(config, text)
        return model, Corpus(text, model.tokenizer, model.config.context, str(config.data))
    run = earlier.read()
    with contextlib.suppress(UsageError):  # unknown characters, or too few: other data too
        corpus = Corpus(text, run.tokenizer, run.gpt.context)
        if corpus.sha256 == run.data_sha256:
            return TextModel(run.gpt, run.tokenizer, param_shapes(run.gpt)), corpus
    was = f"{run.config.data} as it was then"
    if run.config.data == config.data == "python-docs":
        was = "the python-docs of another Python version"
    raise UsageError(
        f"the run in {earlier.path} was trained on other data ({was}), not on the text of "
        f"{config.data}: give that text as --data, or start a new run in another --out"
    )


def _restore(
    folder: RunFolder, config: TrainConfig, strategy: Strategy, model: TextModel
) -> tuple[State, int]:
    checkpoint = checkpoints.read_newest(folder.checkpoints)
    if checkpoint.step > config.steps:
        raise UsageError(
            f"the run in {folder.path} is already at step {checkpoint.step}, past --steps "
            f"{config.steps}: use {checkpoint.step} or more"
        )
    before = folder.read_config()
    effects = {
        "steps": "the learning rate follows the new length from here on",
        "precision": "rounding changes the losses a little",
        "compress": "rounding changes the losses a little",
    }
    for name, effect in effects.items():
        old, new = getattr(before, name), getattr(config, name)
        if old != new and is_leader():
            warnings.warn(f"{flag(name)} was {old} and is now {new}: {effect}", stacklevel=2)
    return checkpoints.place(checkpoint, strategy, model.params), checkpoint.step


def _summary(loop: Loop, model: TextModel, val_loss: float) -> dict[str, Any]:
    seconds = statistics.median(loop.step_seconds) if loop.step_seconds else None
    tokens = loop.config.batch_size * model.config.context
    return {
        "params": model.size,
        "vocab_size": model.config.vocab_size,
        "steps": loop.step,
        "val_loss": val_loss,
        "step_ms": seconds and round(1000 * seconds, 3),
        "tokens_per_s": seconds and round(tokens / seconds, 1),
        "devices": len(loop.strategy.devices),
        "processes": jax.process_count(),
        "hardware": describe(loop.strategy.devices),
        "strategy": loop.strategy.name,
    }


def _introduction(config: TrainConfig, model: TextModel, corpus: Corpus, strategy: Strategy) -> str:
    lines = [
        f"Data: {config.data}, {len(corpus.train):,} tokens to train and "
        f"{len(corpus.validation):,} to validate, {model.config.vocab_size:,} distinct.",
        f"Model: {model.size:,} parameters; {model.config.layers} layers, {model.config.heads} "
        f"heads, width {model.config.width}, context {model.config.context}.",
        f"Strategy: {strategy.name} on {describe(strategy.devices)}.",
    ]
    if (config.devices or 0) > len(strategy.devices):
        lines.append(f"{strategy.name} uses {len(strategy.devices)} of --devices {config.devices}.")
    return "\n".join(lines)


def _interrupted(loop: Loop, signal_number: int) -> Interrupted:
    message = f"Stopped by {signal.Signals(signal_number).name} after step {loop.step}"
    if loop.config.out is not None:
        out = shlex.quote(str(loop.config.out))
        message += f", which is saved. Go on with: ddpkit train --resume --out {out}"
    return Interrupted(message, signal_number)


def _show(line: Record, bar: tqdm, say: Callable[[str], None]) -> None:
    # Ctrl-C also ends the `tee` in `ddpkit train | tee log`, which must not stop us from saving.
    with contextlib.suppress(BrokenPipeError):
        bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)
        bar.update()
        if "val_estimate" in line:
            step, loss, estimate = line["step"], line["loss"], line["val_estimate"]
            say(f"step {step}: loss {loss:.3f}, validation about {estimate:.3f}")


def _teller(quiet: bool) -> Callable[[str], None]:
    def say(line: str) -> None:
        if not quiet and is_leader():
            tqdm.write(line)  # above the progress bar
            sys.stdout.flush()

    return say


def _progress_bar(steps: int, done: int, quiet: bool) -> tqdm:
    every = 0.2 if sys.stderr.isatty() else 30  # seconds; a log file keeps each redraw
    hidden = quiet or not is_leader()
    return tqdm(
        total=steps, initial=done, unit="step", mininterval=every, maxinterval=60, disable=hidden
    )
