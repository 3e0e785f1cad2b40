"""Hyperparameter search by successive halving: train many trials briefly, and the best longer."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from ddpkit.actors.common import Client, require_count
from ddpkit.errors import UsageError

TrainFn = Callable[[Any, Any, int, int], tuple[Any, float]]


@dataclass(frozen=True)
class Search:
    """The best trial, and every trial's losses. A trial's number is its index in `configs`."""

    best: int
    config: Any
    state: Any
    loss: float
    rungs: dict[int, dict[int, float]]  # steps trained so far -> trial -> loss
    errors: dict[int, Exception]  # the trials that raised; their last loss is NaN

    @property
    def steps_spent(self) -> int:
        """The total number of training steps over all trials."""
        starts = [0, *self.rungs][:-1]
        rungs = zip(starts, self.rungs.items(), strict=True)
        return sum((stop - start) * len(losses) for start, (stop, losses) in rungs)


def successive_halving(
    client: Client,
    train: TrainFn,
    configs: Iterable[Any],
    *,
    min_steps: int,
    max_steps: int,
    eta: int = 3,
) -> Search:
    """Train every config for `min_steps`, the best 1/`eta` to `eta` times as many, and so on.

    `train(config, state, start, stop)` runs steps `start` to `stop - 1` and returns the new state
    and a validation loss; `state` is None at first. States stay on the workers, so a promoted
    trial continues where it stopped. A trial that raises, or whose loss is not finite, drops out,
    and `errors` has the cause. A rung waits for all its trials. `plots.halving` draws the `rungs`.
    """
    require_count("min_steps", min_steps)
    require_count("max_steps", max_steps, minimum=min_steps)
    require_count("eta", eta, minimum=2)
    configs = list(configs)
    if not configs:
        raise UsageError("successive_halving got no configs: give it at least one")

    trials: dict[int, Any] = dict.fromkeys(range(len(configs)))  # futures of (state, loss)
    rungs: dict[int, dict[int, float]] = {}
    errors: dict[int, Exception] = {}
    start, stop = 0, min_steps
    while start < max_steps:
        trials = {
            i: client.submit(partial(_advance, train, configs[i], start, stop), last, pure=False)
            for i, last in trials.items()
        }
        losses = rungs[stop] = _losses(client, trials, errors)
        ranked = sorted((i for i in losses if math.isfinite(losses[i])), key=losses.__getitem__)
        if not ranked:
            cause = next((errors[i] for i in trials if i in errors), None)
            why = f"one raised {cause!r}" if cause else "try smaller learning rates"
            raise UsageError(f"no trial has a finite loss after {stop} steps: {why}") from cause
        trials = {i: trials[i] for i in sorted(ranked[: max(1, len(trials) // eta)])}
        start, stop = stop, min(stop * eta, max_steps)
    best = ranked[0]
    state, loss = trials[best].result()
    return Search(best, configs[best], state, loss, rungs, errors)


def _advance(train: TrainFn, config: Any, start: int, stop: int, last: Any) -> tuple[Any, float]:
    state, loss = train(config, None if last is None else last[0], start, stop)
    return state, float(loss)


def _losses(
    client: Client, trials: dict[int, Any], errors: dict[int, Exception]
) -> dict[int, float]:
    """Wait for every trial, and fetch its loss without its state. Exceptions go into `errors`."""
    futures = {i: client.submit(itemgetter(1), trial, pure=False) for i, trial in trials.items()}
    errors.update({i: error for i, future in futures.items() if (error := future.exception())})
    return {i: math.nan if i in errors else future.result() for i, future in futures.items()}
