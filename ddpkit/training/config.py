"""The settings of a training run, and which of them a resumed run may change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddpkit.errors import UsageError, divisors, either
from ddpkit.models.presets import PRESETS

LEARNING_RATES = {"adamw": 3e-3, "sgd": 0.1, "muon": 1.2e-2}  # the defaults, up to TUNED_WIDTH
TUNED_WIDTH = 128
FINE_TUNING_RATES = {"adamw": 1e-4, "sgd": 1e-3, "muon": 1e-4}  # more undoes what was learned
FINE_TUNING_CONTEXT = 128  # GPT-2's own 1,024 need tens of GB at the default batch size

# These decide the losses, so a run keeps them from start to end. So does the text itself.
FIXED = (
    "model", "init_from", "layers", "heads", "width", "context", "dropout",
    "batch_size", "optimizer", "lr", "warmup", "seed",
)  # fmt: skip
# These belong to one strategy, so a run that changes strategy leaves them behind.
STRATEGY_OPTIONS = ("mesh", "microbatches", "schedule", "all_reduce", "bucket_mb", "compress")

_COUNTS = (
    "layers", "heads", "width", "context", "steps", "batch_size",
    "devices", "microbatches", "accumulate", "checkpoint_every", "keep_checkpoints",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """One field for each flag of `ddpkit train`. Without `out`, nothing is written."""

    data: str | Path = "python-docs"
    model: str = "tiny"
    init_from: str | None = None  # a published GPT-2, in place of `model`
    layers: int | None = None  # these four override the model's own
    heads: int | None = None
    width: int | None = None
    context: int | None = None
    dropout: float = 0.0

    steps: int = 1000
    batch_size: int = 16
    optimizer: str = "adamw"
    lr: float | None = None
    warmup: int = 50
    seed: int = 0

    strategy: str = "ddp"
    devices: int | None = None
    mesh: Mapping[str, int] | None = None
    microbatches: int | None = None
    schedule: str | None = None
    all_reduce: str | None = None
    bucket_mb: float | None = None
    compress: str | None = None
    accumulate: int = 1
    remat: bool = False
    precision: str = "float32"

    out: str | Path | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3

    def __post_init__(self) -> None:
        for name in _COUNTS:
            self._require(name, lambda count: count >= 1, "1 or more")
        for name in ("seed", "warmup"):
            self._require(name, lambda count: 0 <= count < 2**31, f"0 to {2**31 - 1}")
        for name in ("lr", "bucket_mb"):
            self._require(name, lambda size: 0 < size < math.inf, "a number above 0")
        self._require("dropout", lambda rate: 0 <= rate < 1, "at least 0 and less than 1")
        self._require("model", lambda name: name in PRESETS, either(PRESETS))
        self._require("optimizer", lambda name: name in LEARNING_RATES, either(LEARNING_RATES))
        if self.batch_size % self.accumulate:
            raise UsageError(
                f"--accumulate {self.accumulate} does not divide --batch-size {self.batch_size}: "
                f"use {either(divisors(self.batch_size))}"
            )

    def _require(self, name: str, is_valid: Any, needed: str) -> None:
        value = getattr(self, name)
        if value is not None and not is_valid(value):
            raise UsageError(f"{flag(name)} is {value!r}: use {needed}")

    @property
    def peak_lr(self) -> float:
        """The learning rate at the end of the warm-up."""
        if self.lr or self.init_from:
            return self.lr or FINE_TUNING_RATES[self.optimizer]
        # In a wider layer more weights move at once, so each must move less.
        width = self.width or PRESETS[self.model]["width"]
        return LEARNING_RATES[self.optimizer] * min(1, TUNED_WIDTH / width)

    def resumed_with(self, changes: Mapping[str, Any]) -> "TrainConfig":
        """A stored run's settings with `changes`, none of which may alter what it computes."""
        for name in FIXED:
            if name in changes and changes[name] != getattr(self, name):
                raise UsageError(
                    f"the run in {self.out} has {flag(name)} {getattr(self, name)}, not "
                    f"{changes[name]}: leave the flag out to resume it, or start a new run in "
                    "another --out"
                )
        dropped: dict[str, Any] = {}
        if changes.get("strategy", self.strategy) != self.strategy:
            dropped |= dict.fromkeys(STRATEGY_OPTIONS)
        if "mesh" in changes:
            dropped["devices"] = None
        return replace(self, **{**dropped, **changes})


def flag(name: str) -> str:
    """The flag for a field: "batch_size" is "--batch-size"."""
    return "--" + name.replace("_", "-")


def parse_mesh(text: str) -> dict[str, int]:
    """The sizes in a text such as "data=2,tensor=2"."""
    pairs = [[word.strip() for word in part.partition("=")] for part in text.split(",")]
    mesh = {name: int(size) for name, _, size in pairs if size.isdecimal() and int(size) > 0}
    if len(mesh) != len(pairs):
        raise UsageError(
            f"--mesh is {text!r}: name each axis once with a size of 1 or more, as in "
            "data=2,tensor=2,stage=2"
        )
    return mesh
