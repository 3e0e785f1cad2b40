"""The options of `parallelize`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ddpkit.errors import UsageError, either

LossFn: TypeAlias = Callable[..., Any]

PRECISIONS = ("float32", "mixed", "bfloat16", "float16")
COMPRESSIONS = ("float16", "bfloat16")

# Groups of options, from which each strategy states what it supports.
COMMON = frozenset({"accumulate", "remat", "precision", "donate", "has_aux", "eval_fn"})
STATEFUL = frozenset({"has_state"})
SUMMING = frozenset({"all_reduce", "bucket_bytes", "compress"})


@dataclass(frozen=True)
class Options:
    """What `parallelize` takes besides the loss, the optimizer, the name and the devices.

    Attributes:
        accumulate: Work through each batch in this many pieces, one after the other.
        remat: Recompute activations in the backward pass instead of keeping them.
        precision: "float32", or 16-bit weights and gradients: "mixed" picks "bfloat16" where the
            device has it, and else "float16" with loss scaling.
        donate: Let `step` reuse the memory of the state passed in, which is then gone.
        has_aux: `loss_fn` also returns, last, a dict of metrics for each example or token.
        has_state: The loss is `loss_fn(params, model_state, batch) -> (losses, model_state)`.
        eval_fn: What `evaluate` calls in place of `loss_fn`, with the same signature.
        all_reduce: "psum", a name in `collectives.ALL_REDUCES`, or such a function.
        bucket_bytes: Send gradients joined into buckets of up to this size.
        compress: Send gradients as "float16" or "bfloat16".
        mesh: Devices along each axis, as in `{"data": 2, "tensor": 2, "stage": 2}`.
        microbatches: Pieces of a batch in a pipeline; by default one for each stage.
        schedule: The pipeline schedule of `hybrid`: "1f1b" (the default) or "gpipe".
    """

    accumulate: int = 1
    remat: bool = False
    precision: str = "float32"
    donate: bool = False
    has_aux: bool = False
    has_state: bool = False
    eval_fn: LossFn | None = None
    all_reduce: str | Callable[..., Any] = "psum"
    bucket_bytes: int | None = None
    compress: str | None = None
    mesh: Mapping[str, int] | None = None
    microbatches: int | None = None
    schedule: str | None = None

    def __post_init__(self) -> None:
        for name in ("accumulate", "bucket_bytes", "microbatches"):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise UsageError(f"{name} is {value!r}: use a whole number of 1 or more")
        if self.precision not in PRECISIONS:
            raise UsageError(f"precision is {self.precision!r}: use {either(PRECISIONS)}")
        if self.compress not in (None, *COMPRESSIONS):
            raise UsageError(f"compress is {self.compress!r}: use {either(COMPRESSIONS)}")
        if self.has_state and self.accumulate > 1:
            raise UsageError(
                f"with accumulate={self.accumulate}, a model with state would see statistics of "
                "a piece and not of the whole batch: use accumulate=1, with more devices or remat"
            )
