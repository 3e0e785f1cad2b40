"""The options of `parallelize`. Those made with `setting` are flags of `ddpkit train` as well."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ddpkit.errors import UsageError
from ddpkit.utils.settings import COUNT, check_settings, one_of, setting

LossFn: TypeAlias = Callable[..., Any]

PRECISIONS = ("float32", "mixed", "bfloat16", "float16")
COMPRESSIONS = ("float16", "bfloat16")


@dataclass(frozen=True)
class Options:
    """What `parallelize` takes besides the loss, the optimizer, the name and the devices."""

    accumulate: int = setting(1, "Take a batch in this many pieces, to save memory.", "N", COUNT)
    remat: bool = setting(False, "Recompute activations in the backward pass, to save memory.")
    precision: str = setting(
        "float32", "float32, mixed, bfloat16 or float16.", "NAME", one_of(PRECISIONS)
    )
    donate: bool = False  # `step` reuses the memory of the state passed in, which is then gone
    has_aux: bool = False  # `loss_fn` also returns, last, a dict of metrics
    has_state: bool = False  # `loss_fn(params, model_state, batch) -> (losses, model_state)`
    eval_fn: LossFn | None = None  # what `evaluate` calls in place of `loss_fn`
    all_reduce: str | Callable[..., Any] = setting(
        "psum", "Sum gradients by hand: ring, tree, doubling, halving or server.", "NAME"
    )
    bucket_bytes: int | None = None  # gradients are sent in buckets of up to this size
    compress: str | None = setting(
        None, "Send gradients in 16 bits.", "float16|bfloat16", one_of(COMPRESSIONS)
    )
    mesh: Mapping[str, int] | None = setting(
        None,
        "Devices along each axis, of data, tensor, stage and context: data=2,tensor=2.",
        "SIZES",
    )
    microbatches: int | None = setting(None, "Parts of a batch in a pipeline.", "N", COUNT)
    schedule: str | None = setting(None, "The pipeline schedule of hybrid.", "gpipe|1f1b")
    zero: int = setting(0, "The ZeRO stage along the data axis.", "0|1|2|3", one_of(range(4)))
    trainable: Any = None  # booleans like the parameters, or a function of a leaf's name
    probe: bool = True  # test at the first step whether it can equal one device's

    def __post_init__(self) -> None:
        check_settings(self)
        if self.bucket_bytes is not None and not COUNT.holds(self.bucket_bytes):
            raise UsageError(f"bucket_bytes is {self.bucket_bytes!r}: use {COUNT.needed}")
        if self.has_state and self.accumulate > 1:
            raise UsageError(
                f"with accumulate={self.accumulate}, a model with state would see statistics of "
                "a piece and not of the whole batch: use accumulate=1, with more devices or remat"
            )
        if self.zero and (self.all_reduce != "psum" or self.bucket_bytes or self.compress):
            raise UsageError(
                f"zero={self.zero} sums gradients with a reduce-scatter, so it has no use for "
                "all_reduce, bucket_bytes or compress: leave out either them or zero"
            )
