"""`ddpkit train`: a language model and its text, passed through `fit`."""

import contextlib
import functools
import itertools
import math
import shlex
import statistics
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from ddpkit._streamed import Streamed
from ddpkit.cluster.health import require_contact
from ddpkit.cluster.processes import barrier, differing, is_leader, require_same
from ddpkit.costs.gpus import identify
from ddpkit.costs.memory import total_bytes
from ddpkit.data.corpus import Corpus
from ddpkit.data.documents import VALIDATION, Source
from ddpkit.devices import describe, training_devices
from ddpkit.errors import UsageError
from ddpkit.models._description import Description, step_flops
from ddpkit.models.layered import LayeredModel
from ddpkit.sharding import Batch, PyTree, named_leaves
from ddpkit.strategies import State, Strategy, find_strategy, parallelize
from ddpkit.strategies._core.precision import half_dtype
from ddpkit.training import checkpoints
from ddpkit.training._progress import say
from ddpkit.training._room import REMEDY, is_out_of_memory, require_room
from ddpkit.training.config import FIXED, TrainConfig, flag
from ddpkit.training.divergence import Diverged, diverged
from ddpkit.training.evaluation import mean_metrics
from ddpkit.training.logs import Record
from ddpkit.training.loop import fit
from ddpkit.training.model import (
    TextModel,
    find_sources,
    first_weights,
    frozen_in,
    new_model,
    pinned,
)
from ddpkit.training.optimizers import make_optimizer, make_schedule
from ddpkit.training.run_folder import RunFolder, StoredRun
from ddpkit.training.signals import Interrupted, StopRequest

OnStep: TypeAlias = Callable[[Record], None] | None

ESTIMATE_BATCHES = 8  # of validation text, for each point of the curve
BUCKET_MB = 25  # for the hand-written all-reduces; the size that PyTorch's DDP uses
_SLOW_TO_READ = 10**7  # bytes of text
_PATHS = ("data", "val_data", "tokenizer", "init_from", "out")  # may differ between machines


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


def train(
    config: TrainConfig,
    *,
    quiet: bool = True,
    on_step: OnStep = None,
    gather_bytes: float = math.inf,
) -> TrainResult:
    """Train a new model. `on_step` is given each step's record.

    Weights of more than `gather_bytes` are never gathered: the result has only their shapes.

    Raises `Interrupted` after a signal, and `Diverged` if the loss turns to NaN.
    """
    return _run(config, False, quiet, on_step, gather_bytes)


def resume(
    out: str | Path,
    *,
    quiet: bool = True,
    on_step: OnStep = None,
    gather_bytes: float = math.inf,
    **changes: Any,
) -> TrainResult:
    """Go on with the run in `out`. `changes` are fields of `TrainConfig`; the rest are stored."""
    folder = RunFolder(out)
    # A job that is killed before it writes anything is started again with the same command.
    if not folder.settings.exists() and changes.keys() & {"data", "steps", *FIXED}:
        return _run(TrainConfig(out=out, **changes), True, quiet, on_step, gather_bytes)
    return _run(folder.read_config().resumed_with(changes), True, quiet, on_step, gather_bytes)


def pick_devices(config: TrainConfig) -> list[Any]:
    """The run's devices. This starts JAX, so it comes before anything else that uses JAX."""
    in_mesh = math.prod(config.mesh.values()) if config.mesh else None
    alone = 1 if config.strategy == "single" else None
    return training_devices(config.devices or in_mesh or alone)


def make_strategy(
    config: TrainConfig, model: Description, devices: list[Any] | None = None
) -> Strategy:
    """The model's loss and the optimizer, under the strategy that `config` asks for."""
    options, by_hand = config.options, config.all_reduce not in (None, "psum")
    takes_buckets = "bucket_bytes" in find_strategy(config.strategy).supports
    if bucket_mb := config.bucket_mb or (BUCKET_MB if by_hand and takes_buckets else None):
        options["bucket_bytes"] = math.ceil(bucket_mb * 2**20)
    loss_fn, devices = model.loss(unroll=True), devices or pick_devices(config)
    if model.lora and (half := half_dtype(config.precision, devices[0])) is not None:
        loss_fn = _computing_in(half, loss_fn)
    schedule = make_schedule(config.peak_lr, config.warmup, config.steps)
    optimizer = make_optimizer(config.optimizer, schedule)
    options["probe"] = False  # our own models' losses are known to be plain means
    options["trainable"] = model.trainable
    return parallelize(loss_fn, optimizer, config.strategy, devices, donate=True, **options)


def _computing_in(half: Any, model: LayeredModel) -> LayeredModel:
    """The model, with frozen weights that are held in float32 cast to `half` as they are used."""

    def casting(layer: Callable[..., Any]) -> Callable[..., Any]:
        return lambda weights, *rest: layer(jax.tree.map(lambda x: x.astype(half), weights), *rest)

    embed, block, head = map(casting, (model.embed, model.block, model.head))
    return replace(model, embed=embed, block=block, head=head)


@dataclass(frozen=True)
class _Data:
    """The corpus as `fit` sees it: a batch for each step, and a validation loss."""

    corpus: Corpus
    strategy: Strategy
    batch_size: int
    seed: int
    dropout_keys: bool
    estimate_every: int

    @functools.cached_property
    def own_examples(self) -> np.ndarray:
        return self.strategy.own_examples(self.batch_size)

    def batch(self, steps_taken: int) -> Batch:
        step, keys = steps_taken + 1, self.dropout_keys
        return self.corpus.batch(step, self.batch_size, self.seed, keys, self.own_examples)

    def estimate(self, step: int, state: State) -> Record:
        """The loss on a few validation batches."""
        if step % self.estimate_every:  # the last step, after which the whole text is validated
            return {}
        batches = self.corpus.validation_batches(
            self.batch_size, ESTIMATE_BATCHES, self.own_examples
        )
        return {"val_estimate": self._mean_loss(step, state, batches)}

    def validate(self, step: int, state: State, saved: bool) -> float:
        """The loss on the whole validation text. That can take long, so a signal stops it."""
        with StopRequest() as stop:
            batches = self.corpus.validation_batches(self.batch_size, only=self.own_examples)
            until_stopped = itertools.takewhile(lambda _: not stop.agreed(), batches)
            loss = self._mean_loss(step, state, until_stopped)
        stop.raise_if_agreed(step, saved=saved)
        return loss

    def _mean_loss(self, step: int, state: State, batches: Iterable[Batch]) -> float:
        loss = float(mean_metrics(self.strategy, state, batches).get("loss", 0))
        if not math.isfinite(loss):
            raise diverged(f"the validation loss is {loss} after step {step}")
        return loss


def _run(
    config: TrainConfig, resuming: bool, quiet: bool, on_step: OnStep, gather_bytes: float
) -> TrainResult:
    """Resolve the settings into a model, its data and a strategy, and pass them to `fit`."""
    require_contact(devices := pick_devices(config))
    folder = None if config.out is None else RunFolder(config.out)
    found = earlier, saved = _inspect(folder, resuming)
    if folder and saved:
        run, corpus = _resumed_run(config, folder, quiet)
    else:
        run, corpus = _new_run(
            config, folder.read_revision() if folder and resuming else None, quiet
        )
    settings = {flag(name): x for name, x in vars(config).items() if name not in _PATHS}
    require_same({**settings, "their text": corpus.sha256, "the checkpoints they see": saved})

    strategy = make_strategy(config, run.model, devices)
    require_room(run.model, strategy, config.batch_size)
    say(_introduction(run, corpus, strategy), quiet)
    if resuming and not saved:
        say(f"There is no checkpoint in {config.out}: starting afresh from step 0.", quiet)
    if folder and saved:
        params = _shapes_to_restore(run.model, strategy.half, folder.checkpoints)
    else:
        params = frozen_in(strategy.half, run.model, _first_params(run))
    every, gather = max(config.steps // 10, 50), total_bytes(run.model.shapes()) <= gather_bytes
    data = _Data(corpus, strategy, config.batch_size, config.seed, config.dropout > 0, every)

    with folder.locked() if folder else contextlib.nullcontext(), _with_advice(config):
        if _inspect(folder, resuming) != found:
            raise UsageError(f"another process has trained in {config.out} meanwhile: try again")
        barrier()  # every process has looked at the folder before the leader changes it
        fitted = fit(
            strategy,
            params,
            data.batch,
            config.steps,
            folder,
            resuming,
            evaluate=data.estimate,
            evaluate_every=every,
            checkpoint_every=config.checkpoint_every,
            keep_checkpoints=config.keep_checkpoints,
            gather=gather,
            quiet=quiet,
            on_start=functools.partial(_record_start, folder, run, earlier if saved else None),
            on_step=on_step,
        )
        say(f"Validating on all {len(corpus.validation):,} held-out tokens.", quiet)
        val_loss = data.validate(config.steps, fitted.state, saved=folder is not None)
        summary = _summary(run, strategy, fitted.step_seconds, val_loss, corpus.report)
        if folder and is_leader():
            summary |= folder.stored_timings()
            folder.write_results(summary, fitted.history)
    model = run.text_model(fitted.params if gather else run.model.shapes())
    return TrainResult(summary, fitted.history, model)


def _inspect(folder: RunFolder | None, resuming: bool) -> tuple[TrainConfig | None, bool]:
    """The settings of the run to resume, if there is one, and whether it has a checkpoint."""
    if folder is None:
        return None, False
    if not (resuming and folder.settings.exists()):
        folder.require_unused()
        return None, False
    saved = bool(checkpoints.list_checkpoints(folder.checkpoints))
    if not saved and folder.summary.exists():  # starting afresh would overwrite its results
        raise UsageError(
            f"the finished run in {folder.path} has no checkpoint left: put back a copy, or "
            "start a new run in another --out"
        )
    return folder.read_config(), saved


def _new_run(config: TrainConfig, revision: str | None, quiet: bool) -> tuple[StoredRun, Corpus]:
    if config.lora and not config.init_from:
        warnings.warn("--lora freezes random weights here: add --init-from", stacklevel=4)
    source, validation = find_sources(config)
    _announce_reading(source, quiet)
    at_revision, revision = pinned(config, revision)
    model, tokenizer = new_model(at_revision)
    corpus = Corpus.read(source, tokenizer, model.context, validation)
    held_out = _held_out_files(source)
    run = StoredRun(
        config, model, tokenizer, corpus.sha256, source.format_version, held_out, revision
    )
    return run, corpus


def _resumed_run(config: TrainConfig, folder: RunFolder, quiet: bool) -> tuple[StoredRun, Corpus]:
    """The stored run under the new settings, once it is certain that its tokens are the same."""
    run = folder.read()
    if (config.val_data is None) != (run.config.val_data is None):
        raise UsageError(
            f"the run in {folder.path} held out the end of its data, which --val-data would "
            "change: leave it out, or start a new run in another --out"
        )
    source, validation = find_sources(config, run.data_format, run.held_out_files)
    _announce_reading(source, quiet)
    try:
        corpus = Corpus.read_training(source, run.tokenizer, run.model.context, validation is None)
    except UsageError as error:  # unknown characters, or too few: most likely other data
        raise UsageError(f"{_other_data(run, source)}. Reading it failed: {error}") from error
    if corpus.sha256 != run.data_sha256:
        raise UsageError(_other_data(run, source))
    if validation is not None:
        corpus.read_validation(validation, run.tokenizer)
    return replace(run, config=config, held_out_files=_held_out_files(source)), corpus


def _other_data(run: StoredRun, source: Source) -> str:
    """Why the tokens of `source` are not those that the run was trained on."""
    if seen := sorted(set(_held_out_files(source)) - set(run.held_out_files)):
        return (
            f"--val-data takes {seen[0]} out of {source.name}, and the run in {run.config.out} "
            "did not leave it out: validate on other text, or start a new run in another --out"
        )
    was = f"{run.config.data} as it was then"
    if run.config.data == source.name == "python-docs":
        was = "the python-docs of another Python version"
    return (
        f"the run in {run.config.out} was trained on other data ({was}), not on the text of "
        f"{source.name}: give that text as --data, or start a new run in another --out"
    )


def _held_out_files(source: Source) -> list[str]:
    folder = Path(source.name).expanduser()
    return [Path(x).relative_to(folder).as_posix() for x in source.left_out.get(VALIDATION, [])]


def _announce_reading(source: Source, quiet: bool) -> None:
    if source.bytes > _SLOW_TO_READ:
        say(f"Reading {source.name}.", quiet)


def _first_params(run: StoredRun) -> PyTree:
    """The parameters at step 0. Each process reads published ones itself, so they are compared."""
    name = pinned(run.config, run.revision)[0].init_from
    params = first_weights(run.model, name, run.config.seed)
    compared = jax.process_count() > 1
    if compared and differing({"model": run.model, "weights": name and _checksum(params)}):
        raise UsageError(
            f"the processes find different models under --init-from {run.config.init_from}: copy "
            "the same folder to every machine, or name one commit on the hub as NAME@REVISION"
        )
    return params


def _checksum(params: PyTree) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(params):
        for block in leaf.blocks() if isinstance(leaf, Streamed) else [leaf]:
            checksum = zlib.crc32(np.ascontiguousarray(block, np.float32).data, checksum)
    return checksum


def _shapes_to_restore(model: Description, half: Any, folder: Path) -> PyTree:
    """Frozen weights are held in `half` only if they were saved in it, so no digit is lost."""
    if not model.lora or half is None:
        return model.shapes()
    saved_in_half = checkpoints.find_newest(folder).leaves["params/tokens"].dtype == half
    return frozen_in(half if saved_in_half else None, model, model.shapes())


def _record_start(
    folder: RunFolder | None, run: StoredRun, earlier: TrainConfig | None, step: int
) -> None:
    """Store the settings, once `fit` has found nothing to refuse."""
    if folder is None or not is_leader():
        return
    if earlier:
        _warn_of_changes(earlier, run.config)
    folder.write(run)
    if step < run.config.steps:
        folder.summary.unlink(missing_ok=True)


def _warn_of_changes(before: TrainConfig, config: TrainConfig) -> None:
    effects = {
        "steps": "the learning rate follows the new length from here on",
        "precision": "rounding changes the losses a little",
        "compress": "rounding changes the losses a little",
    }
    for name, effect in effects.items():
        old, new = getattr(before, name), getattr(config, name)
        if old != new:
            warnings.warn(f"{flag(name)} was {old} and is now {new}: {effect}", stacklevel=2)


@contextlib.contextmanager
def _with_advice(config: TrainConfig) -> Iterator[None]:
    """Add to the loop's errors what to type next. They keep their `fit_result`."""
    try:
        yield
    except Diverged as error:
        if error.blames_learning_rate:
            error.args = (f"{error}: an --lr below {config.peak_lr:g}",)
        raise
    except Interrupted as stop:
        if config.out is not None:
            command = f"ddpkit train --resume --out {shlex.quote(str(config.out))}"
            stop.args = (f"{stop}. Go on with: {command}",)
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        explained = UsageError(f"a step ran out of memory: {REMEDY}")
        vars(explained).update(vars(error))
        raise explained from error


def _summary(
    run: StoredRun,
    strategy: Strategy,
    step_seconds: Sequence[float],
    val_loss: float,
    data_report: str,
) -> dict[str, Any]:
    seconds = statistics.median(step_seconds) if step_seconds else None
    tokens = run.config.batch_size * run.model.context
    gpu, peak_share = identify(strategy.devices[0].device_kind), None
    if gpu and seconds:
        peak = len(strategy.devices) * gpu.peak_flops(run.config.precision)
        peak_share = round(tokens * step_flops(run.model) / seconds / peak, 4)
    return {
        "params": _count_params(run.model),
        "trained_params": _count_params(run.model, run.model.trainable),
        "vocab_size": run.model.vocab_size,
        "steps": run.config.steps,
        "val_loss": val_loss,
        "step_ms": seconds and round(1000 * seconds, 3),
        "tokens_per_s": seconds and round(tokens / seconds, 1),
        "peak_share": peak_share,
        "devices": len(strategy.devices),
        "processes": jax.process_count(),
        "hardware": describe(strategy.devices),
        "strategy": strategy.name,
        "data_report": data_report,
    }


def _count_params(model: Description, only: Callable[[str], bool] | None = None) -> int:
    return sum(x.size for name, x in named_leaves(model.shapes()).items() if not only or only(name))


def _introduction(run: StoredRun, corpus: Corpus, strategy: Strategy) -> str:
    config, model = run.config, run.model
    lines = [
        corpus.report,
        f"Data: {config.data}, {len(corpus.train):,} tokens to train and "
        f"{len(corpus.validation):,} to validate, {model.vocab_size:,} distinct.",
        f"Model: {_count_params(model):,} parameters; {model.layers} layers, {model.heads} "
        f"heads, width {model.width}, context {model.context}.",
    ]
    if model.lora:
        trained = _count_params(model, model.trainable)
        lines.append(f"LoRA: rank {model.lora}, so {trained:,} are trained.")
    lines.append(f"Strategy: {strategy.name} on {describe(strategy.devices)}.")
    if (config.devices or 0) > len(strategy.devices):
        lines.append(f"{strategy.name} uses {len(strategy.devices)} of --devices {config.devices}.")
    return "\n".join(lines)
