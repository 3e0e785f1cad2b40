"""The training loop: step, log, and pause now and then to evaluate or to save.

A checkpoint is written by all processes together, so they must all stop at the same step. An
error in the caller's code is therefore held back until they have agreed to stop and have saved.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ddpkit.errors import UsageError
from ddpkit.processes import all_reduce_max
from ddpkit.strategies import State, Strategy
from ddpkit.training import checkpoints, divergence
from ddpkit.training.checkpoint_files import Writer
from ddpkit.training.evaluation import EvaluateFn, add_to_record
from ddpkit.training.logs import MetricsLog, Record, as_json
from ddpkit.training.prefetching import Prefetcher
from ddpkit.training.progress import Progress
from ddpkit.training.signals import StopRequest

SAVE_SECONDS = 180  # between checkpoints, unless `checkpoint_every` says otherwise
FAILED_WAIT_SECONDS = 20  # for the other processes to join one that has failed
_HEALTHY_WAIT_SECONDS = 7 * 24 * 3600  # another process's evaluation may take any time


@dataclass(kw_only=True)
class Trainer:
    """One call of `fit`. Whatever raises, `state` is the state after `step` steps."""

    strategy: Strategy
    state: State
    step: int
    steps: int
    history: list[Record]
    batches: Prefetcher
    evaluate: EvaluateFn | None
    evaluate_every: int
    on_step: Callable[[Record], None] | None
    writer: Writer | None
    checkpoint_every: int | None
    keep_checkpoints: int | None
    log: MetricsLog | None
    progress: Progress
    stop: StopRequest
    step_seconds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.first_step = self.step + 1
        self._unread: deque[tuple[int, Mapping[str, Any], frozenset[str]]] = deque()
        self._error: BaseException | None = None  # held back until the run is saved
        self._masked: set[str] = set()  # arrays of the batch whose NaNs have done no harm
        self._healthy, self._saving = True, False
        self._saved_step = self._paused_step = self._agreed_step = self.step
        self._saved_at = self._paused_at = self._agreed_at = time.monotonic()
        self._agreed_until, self._suspect_batch, self._save_is_due = self.step, False, False

    def run(self) -> None:
        """Train, save the last step, and then raise whatever has ended the run early."""
        self._prefetch()
        if self.batches.error and not self.batches.ready and not self.stop.received:
            raise self.batches.error  # Nothing needs saving, and others may wait in `place_batch`.
        while self._agree_to_step():
            self._take_step()
            self._prefetch()
            # Reading a loss waits for its step. Reading one step late keeps the devices busy.
            self._report(until=self.step - 1)
            if self.step in (self.first_step, self.steps) or self._evaluates() or self._saves():
                self._pause()
        self._report(until=self.step)
        self._save(wait=True)
        self._raise_if_stopped()

    def rescue(self) -> str | None:
        """After an exception, save the state if it is healthy. Returns a remark on the outcome.

        None means that there is no healthy state from this call.
        """
        if self.step < self.first_step or self.state.step.is_deleted():
            return None
        if not _all_arrive(f"rescue-{self.step}", FAILED_WAIT_SECONDS):
            return f"Step {self.step} is not saved: the other processes did not stop at that step."
        if self._saving:  # A second try would fail again, or would ignore a second Ctrl-C.
            return f"Saving step {self.step} did not finish."
        try:
            while self._healthy and self._unread:
                self._read_metrics()
        except (divergence.Diverged, jax.errors.JaxRuntimeError):  # the last step itself failed
            self._healthy = False
        outcome = f"Step {self.step} is saved." if self.writer else f"It took {self.step} steps."
        try:
            if self._healthy and not self.writer:
                self._checked_arrays()
            self._save(wait=True)
        except Exception as error:
            outcome = f"Step {self.step} is not saved: {error}."
        return outcome if self._healthy else None

    def _agree_to_step(self) -> bool:
        """Whether every process has a batch and no reason to stop. All get the same answer."""
        if self.step < self._agreed_until:
            return True
        if jax.process_count() > 1:
            jax.block_until_ready(self.state)  # two programs' collectives must not interleave
        now, ready = time.monotonic(), self.batches.ready
        clean = len(list(itertools.takewhile(lambda x: x.non_finite <= self._masked, ready)))
        # Agree about once a second, so that a signal is answered soon.
        steps_a_second = int((self.step - self._agreed_step) / (now - self._agreed_at + 1e-3))
        stops, suspect, overdue, negated_steps = all_reduce_max(
            [
                bool(self.stop.received or self._error or not ready),
                clean == 0,
                now - self._saved_at >= SAVE_SECONDS,
                -max(min(clean, steps_a_second), 1),
            ]
        )
        self._suspect_batch, self._save_is_due = bool(suspect), bool(overdue)
        self._agreed_step, self._agreed_at = self.step, now
        self._agreed_until = self.step - negated_steps
        return not stops

    def _take_step(self) -> None:
        batch, non_finite = self.batches.ready.popleft()
        state = self.state
        if self._suspect_batch and self.strategy.options.donate:
            state = jax.tree.map(jnp.copy, state)
        state, metrics = self.strategy.step(state, batch)
        # NaN in a batch may be masked by the loss. The old state is kept until that is known.
        if self._suspect_batch:
            record = as_json(metrics)
            if _first_non_finite(record):
                raise divergence.bad_data(self.step + 1, non_finite - self._masked)
            if not record.get("skipped"):
                self._masked |= non_finite
        self.state, self.step = state, self.step + 1
        self._unread.append((self.step, metrics, non_finite))

    def _prefetch(self) -> None:
        with self.stop.interruptible():
            self.batches.fill()

    def _evaluates(self) -> bool:
        due = self.step % self.evaluate_every == 0 or self.step == self.steps
        return self.evaluate is not None and due

    def _saves(self) -> bool:
        every = self.checkpoint_every
        return self.writer is not None and (self.step % every == 0 if every else self._save_is_due)

    def _pause(self) -> None:
        """Wait for the devices, report the latest step, and evaluate or save its state if due."""
        jax.block_until_ready(self.state)
        if self.step > self.first_step:  # the first step compiles
            count = self.step - self._paused_step
            self.step_seconds += [(time.monotonic() - self._paused_at) / count] * count
        self._report(until=self.step)
        if self._saves():
            self._save(wait=False)
        self._paused_step, self._paused_at = self.step, time.monotonic()

    def _report(self, until: int) -> None:
        while self._unread and self._unread[0][0] <= until:
            record = self._read_metrics()
            if record["step"] == self.step and self._evaluates():
                self._evaluate(record)
            if self.log:
                self.log.catch_up(self.history)
            self.progress.show(record)
            if self.on_step and not self._error:
                with self._holding_errors():
                    self.on_step(record)
            if self.writer:
                self.writer.raise_if_failed()

    def _read_metrics(self) -> Record:
        """Wait for the oldest unread step, and add its record to the history."""
        step, metrics, non_finite = self._unread[0]
        record = {"step": step, "loss": None, **as_json(metrics)} | {"step": step}
        if name := _first_non_finite(record):
            self._healthy = False
            what = f"the {name} is {float(metrics[name])} at step {step}"
            losses = [earlier["loss"] for earlier in self.history]
            raise divergence.bad_step(what, step, non_finite, losses)
        if record.get("skipped") and record.get("loss_scale") == 1:
            self._error = self._error or divergence.loss_scale_exhausted(step)
        self._unread.popleft()
        self.history.append(record)
        return record

    def _evaluate(self, record: Record) -> None:
        assert self.evaluate
        self.progress.busy("evaluating")
        wait_seconds = FAILED_WAIT_SECONDS
        with self._holding_errors():
            add_to_record(record, self.evaluate(self.step, self.state))
            wait_seconds = _HEALTHY_WAIT_SECONDS
        # A process that failed may have left the others waiting in the evaluation's collectives.
        if not _all_arrive(f"evaluated-{self.step}", wait_seconds):
            raise self._error or RuntimeError(
                f"another process failed to evaluate step {self.step}"
            )

    @contextlib.contextmanager
    def _holding_errors(self) -> Iterator[None]:
        # Interrupting one of several processes could leave the others waiting in a collective.
        alone = jax.process_count() == 1
        try:
            with self.stop.interruptible() if alone else contextlib.nullcontext():
                yield
        except BaseException as error:
            self._error = self._error or error

    def _save(self, wait: bool) -> None:
        if not self.writer:
            return
        if self._healthy and self._saved_step < self.step:
            self.progress.busy("saving")
            arrays, shapes = self._checked_arrays()
            self._saving = True
            if self.log:  # no checkpoint is ever ahead of the log
                self.log.catch_up(self.history)
                self.log.sync()
            # After the loss scale is exhausted, all earlier checkpoints are kept.
            keep = None if isinstance(self._error, divergence.Diverged) else self.keep_checkpoints
            checkpoints.start_saving(self.writer, arrays, shapes, keep)
            self._saved_step, self._saved_at, self._save_is_due = self.step, time.monotonic(), False
        if wait:
            self._saving = True
            self.writer.wait()
        self._saving = False

    def _checked_arrays(self) -> tuple[State, State]:
        arrays, shapes = checkpoints.to_store(self.strategy, self.state)
        # A step's loss comes from before its update, so the state may be NaN despite a finite loss.
        if not checkpoints.is_finite(arrays):
            self._healthy = False
            raise divergence.diverged(f"the state holds NaN or infinity after step {self.step}")
        return arrays, shapes

    def _raise_if_stopped(self) -> None:
        saved = self.writer is not None and self.step > 0
        error = self._error or (None if self.batches.ready else self.batches.error)
        failure = _describe_any_failure(error)
        # A signal that killed a loader's workers is the cause of the loader's error.
        self.stop.agreed()
        self.stop.raise_if_agreed(self.step, saved)
        if error:
            raise error
        if failure:
            raise RuntimeError(failure)
        if self.step < self.steps:
            raise UsageError(
                f"the batches ran out after step {self.step}{', which is saved' * saved}, and "
                f"steps is {self.steps}: give more, as with itertools.cycle, or a function of "
                "the step"
            )


def _first_non_finite(record: Record) -> str | None:
    # Under float16 a gradient may overflow. That step changes nothing, and the run goes on.
    names = ("loss",) if record.get("skipped") else ("loss", "grad_norm")
    return next((name for name in names if record[name] is None), None)


def _describe_any_failure(error: BaseException | None) -> str:
    """One process's error as text, in every process. It is empty if no process has an error."""
    rank = jax.process_index()
    (failed,) = all_reduce_max([rank if error else -1])
    text = f"process {rank} raised {type(error).__name__}: {error}" if rank == failed else ""
    received = bytes(all_reduce_max(list(text.encode(errors="replace")[:500].ljust(500, b"\0"))))
    return received.rstrip(b"\0").decode(errors="replace")


def _all_arrive(name: str, seconds: float) -> bool:
    """A barrier that can time out. It uses no collective, so it cannot be mistaken for one."""
    if jax.process_count() == 1:
        return True
    import orbax.checkpoint as ocp

    try:
        ocp.multihost.get_barrier_sync_fn()(key=f"ddpkit-{name}", timeout_ms=int(1000 * seconds))
    except (jax.errors.JaxRuntimeError, TimeoutError):
        return False
    return True
