"""A step is exact, or it refuses before its first update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from ddpkit.errors import UsageError
from ddpkit.options import LossFn
from ddpkit.sharding import Batch
from ddpkit.strategies._core import batches
from ddpkit.strategies._core.probe import Probe
from ddpkit.strategies._core.state import State
from ddpkit.strategies._core.step import Step


@dataclass
class Guard:
    """Chooses the step that is exact for a loss, and refuses a loss for which there is none."""

    step: Step
    partitioned: Step | None  # the same sharding, left to the compiler, where that is possible
    is_hand_written: bool  # whether the user's code shards the model or reduces its gradients
    note: Callable[[str], None]
    has_fractional_weights: bool = False  # whether a batch had weights other than 0 and 1
    _passed: set[Any] = field(default_factory=set)

    def choose(self, loss_fn: LossFn, state: State, batch: Batch) -> tuple[Step, Batch]:
        """Called while a step is traced, so it costs nothing later."""
        if not (self.partitioned and self._probe(loss_fn, state, batch).needs_whole_batch):
            return self.step, dict(batch)
        self.note(
            "The loss may couple the examples of a batch, so the compiler partitions it, as under "
            'the strategy "auto".'
        )
        return self.partitioned, batches.unpadded(batch)

    def require_exact(self, loss_fn: LossFn, state: State, batch: Batch) -> None:
        """Probe each loss once for each shape of its inputs."""
        shapes = tuple(x.shape for x in jax.tree.leaves(batch)), jax.tree.structure(batch)
        key = id(loss_fn), state.layouts, shapes, self.has_fractional_weights
        if key not in self._passed:
            if cause := self.mismatch(loss_fn, state, batch):
                raise UsageError(
                    f"this step would not compute what one device does: {cause}. "
                    "probe=False runs it unchecked"
                )
            self._passed.add(key)

    def mismatch(self, loss_fn: LossFn, state: State, batch: Batch) -> str | None:
        """Why the step differs from one device's, with the remedy, or None if it does not."""
        probe, model = self._probe(loss_fn, state, batch), (id(loss_fn), state.layouts)
        if self.has_fractional_weights and "weight" in probe.batch and probe.reads_weight():
            return (
                'loss_fn reads batch["weight"], which is also applied to its losses. If it is a '
                "feature, rename it. If it weights the examples, leave that to the strategy"
            )
        is_new_model = self.is_hand_written and model not in self._passed
        if not (is_new_model or probe.suspicions) or (self.partitioned and probe.needs_whole_batch):
            return None
        if not (cause := probe.mismatch(train=loss_fn is self.step.loss_fn)):
            self._passed.add(model)
        return cause

    def _probe(self, loss_fn: LossFn, state: State, batch: Batch) -> Probe:
        return Probe(self.step, loss_fn, state, jax.eval_shape(batches.unpadded, batch))
