"""Metrics on held-out data, from a list of batches or from the caller's own function."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from ddpkit.errors import UsageError
from ddpkit.sharding import Batch, batch_size
from ddpkit.strategies import State, Strategy
from ddpkit.strategies.engine.batches import as_arrays
from ddpkit.training.logs import Record, as_json
from ddpkit.training.prefetching import require_batches

EvaluateFn: TypeAlias = Callable[[int, State], Mapping[str, float]]
Evaluation: TypeAlias = EvaluateFn | Iterable[Batch]

# An iterable without a length counts as endless beyond either limit.
_MAX_BATCHES = 10_000
_MAX_BYTES = 2**30


def as_function(strategy: Strategy, evaluate: Evaluation) -> EvaluateFn:
    """`fit`'s argument `evaluate` as a function of the step and the state."""
    if callable(evaluate):
        return evaluate
    held_out = _read_all(require_batches(evaluate))
    if not held_out:
        raise UsageError(
            "evaluate holds no batches: give a list of at least one, and remember that a "
            "generator can be read only once"
        )
    return lambda _, state: {
        f"val_{name}": mean for name, mean in mean_metrics(strategy, state, held_out).items()
    }


def add_to_record(record: Record, metrics: Mapping[str, float]) -> None:
    """Add an evaluation's metrics to a step's. A name that is taken gets the prefix "val_"."""
    for name, value in as_json(metrics).items():
        key = name
        while key in record or (key != name and key in metrics):
            key = f"val_{key}"
        record[key] = value


def mean_metrics(strategy: Strategy, state: State, batches: Iterable[Batch]) -> dict[str, Any]:
    """Each metric's mean over all the examples of unplaced batches, whatever their sizes."""
    sums: dict[str, Any] = {}
    total = 0.0
    for batch in batches:
        rows = as_arrays(batch)
        weight = float(rows["weight"].sum()) if "weight" in rows else batch_size(rows)
        for name, mean in strategy.evaluate_metrics(state, strategy.place_batch(batch)).items():
            sums[name] = sums.get(name, 0) + np.asarray(mean, float) * weight
        total += weight
    return {name: value / (total or 1) for name, value in sums.items()}


def _read_all(batches: Iterable[Batch]) -> list[Batch]:
    if operator.length_hint(batches):
        return list(batches)
    held: list[Batch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += sum(x.nbytes for x in jax.tree.leaves(as_arrays(batch)))
        if len(held) > _MAX_BATCHES or size > _MAX_BYTES:
            raise UsageError(
                f"evaluate seems endless, since it still goes on after {len(held):,} batches: give "
                "a list, such as list(itertools.islice(batches, 100))"
            )
    return held
