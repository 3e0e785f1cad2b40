"""The training loop: step, log, and pause now and then to validate or to save."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddpkit.data.corpus import Corpus
from ddpkit.sharding import is_key
from ddpkit.strategies import State, Strategy
from ddpkit.training import checkpoints
from ddpkit.training.config import TrainConfig
from ddpkit.training.logs import MetricsLog, Record
from ddpkit.training.signals import StopRequest

ESTIMATE_BATCHES = 8  # of validation text, for each point of the curve


class Diverged(ArithmeticError):
    """The loss, the gradient or the weights stopped being finite numbers."""

    exit_status = 1


@dataclass
class Loop:
    """A run in progress. `state` is the result of `step` steps."""

    config: TrainConfig
    corpus: Corpus
    strategy: Strategy
    state: State
    step: int
    stop: StopRequest
    on_step: Callable[[Record], None]
    log: MetricsLog | None
    checkpoint_folder: Path | None
    step_seconds: list[float] = field(default_factory=list)

    def run(self) -> None:
        """Train to the last step, or until a signal comes, and save."""
        config, first = self.config, self.step + 1
        estimate_every = max(config.steps // 10, 50)
        save_every = config.checkpoint_every or config.steps
        while self.step < config.steps and not self.stop.signal_number:
            pauses = [(self.step // every + 1) * every for every in (estimate_every, save_every)]
            # The first step compiles, so it goes alone and is not timed.
            metrics, seconds = self._advance(
                first if self.step < first else min(config.steps, *pauses)
            )
            if self.step > first:
                self.step_seconds += seconds
            if self.step % estimate_every == 0:
                metrics["val_estimate"] = self.validate(ESTIMATE_BATCHES)
            self._record(self.step, metrics)
            if self.step % save_every == 0 or self.step == config.steps or self.stop.signal_number:
                self._save()

    def _advance(self, last: int) -> tuple[dict[str, Any], list[float]]:
        """Step up to `last`. Returns its metrics, not yet recorded, and the steps' times."""
        config, metrics, clock = self.config, None, [time.perf_counter()]
        while True:
            self.step += 1
            batch = self.corpus.batch(self.step, config.batch_size, config.seed, config.dropout > 0)
            earlier = metrics
            self.state, metrics = self.strategy.step(self.state, self.strategy.place_batch(batch))
            # Reading a loss waits for its step. Read a step late, the devices always have work.
            if earlier is not None:
                self._record(self.step - 1, earlier)
            if self.stop.agreed(after=self.state) or self.step == last:
                break
            clock.append(time.perf_counter())
        jax.block_until_ready(self.state)
        seconds = [end - start for start, end in itertools.pairwise([*clock, time.perf_counter()])]
        # The first pass waited for no step, and the last for two.
        seconds[0] = seconds[-1] = (seconds[0] + seconds[-1]) / 2
        return dict(metrics), seconds

    def validate(self, at_most: int | None = None) -> float:
        """The mean loss over the validation text, or over `at_most` batches of it."""
        total = tokens = 0.0
        for batch in self.corpus.validation_batches(self.config.batch_size, at_most):
            weight = float(batch["weight"].sum())
            loss = self.strategy.evaluate(self.state, self.strategy.place_batch(batch))
            total, tokens = total + float(loss) * weight, tokens + weight
            if at_most is None and self.stop.agreed():  # the whole of a large text takes long
                break
        if not math.isfinite(total):
            raise self._diverged(f"the validation loss is {total} after step {self.step}")
        return total / tokens

    def _record(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        broken = [name for name, value in values.items() if not math.isfinite(value)]
        # Under float16 a gradient may overflow. That step changes nothing, and the run goes on.
        if "loss" in broken or (broken and not values.get("skipped")):
            name = "loss" if "loss" in broken else broken[0]
            raise self._diverged(f"the {name} is {values[name]} at step {step}")
        record = {"step": step, "loss": values["loss"], **values, **dict.fromkeys(broken)}
        if self.log:
            self.log.write(record)
        self.on_step(record)

    def _save(self) -> None:
        if self.checkpoint_folder is None:
            return
        whole = self.strategy.gather_state(self.state)
        # A step's loss comes from before its update, so a finite loss does not vouch for this.
        if not all(is_key(x) or np.isfinite(x).all() for x in jax.tree.leaves(whole)):
            raise self._diverged(f"the state holds NaN or infinity after step {self.step}")
        if self.log:
            self.log.sync()
        checkpoints.write(self.checkpoint_folder, whole, self.step, self.config.keep_checkpoints)

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"training diverged to NaN or infinity: {what}. Earlier checkpoints are untouched; "
            f"start a new run with an --lr below {self.config.peak_lr:g}"
        )
