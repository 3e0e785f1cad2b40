"""Formulas for the memory of a training step on one device. Nothing here needs a device."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ddpkit.errors import UsageError, either
from ddpkit.layers.layered import LayeredModel, is_stacked
from ddpkit.models.description import ModelConfig
from ddpkit.options import PRECISIONS
from ddpkit.sharding import named_leaves
from ddpkit.strategies.engine.layout import Cut
from ddpkit.strategies.partition import partition
from ddpkit.strategies.technique import Parameter
from ddpkit.strategies.tensor import tensor_parallel
from ddpkit.strategies.zero import zero3

ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3}
MOMENTS = {"adamw": 2, "sgd": 0}  # the optimizer's float32 values per parameter


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest device."""

    parameters: int
    gradients: int
    optimizer: int  # with the float32 master weights of mixed precision
    activations: int = 0
    buffers: int = 0  # all-gathered weights, unsharded gradients, and accumulated gradients

    @property
    def state(self) -> int:
        """What the ZeRO paper calls the model states."""
        return self.parameters + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.activations + self.buffers


@dataclass(frozen=True)
class ParallelConfig:
    """A parallel configuration: a strategy, with all the settings that decide a step's cost."""

    strategy: str = "ddp"
    data: int = 1  # the data-parallel size
    tensor: int = 1  # the tensor-parallel size
    stage: int = 1  # the pipeline-parallel size
    batch_size: int = 1  # the global batch size
    accumulate: int = 1
    microbatches: int = 1
    schedule: str | None = None  # None without a pipeline
    remat: bool = False
    precision: str = "float32"
    moments: float = MOMENTS["adamw"]
    zero: int = 0  # the ZeRO stage, where the strategy's name does not say it
    context: int = 1  # the context-parallel size

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise UsageError(f"precision is {self.precision!r}: use {either(PRECISIONS)}")
        for name in ("data", "tensor", "stage", "batch_size", "accumulate", "microbatches"):
            if getattr(self, name) < 1:
                raise UsageError(f"{name} is {getattr(self, name)}: use 1 or more")

    @property
    def devices(self) -> int:
        return self.data * self.tensor * self.stage * self.context

    @property
    def zero_stage(self) -> int:
        return ZERO_STAGES.get(self.strategy, self.zero)

    @property
    def itemsize(self) -> int:
        """The bytes of a weight, a gradient or an activation."""
        return 4 if self.precision == "float32" else 2

    def tokens(self, length: int) -> int:
        """How many tokens of a sequence a device has, padding included."""
        return length if self.context == 1 else 2 * -(-length // (2 * self.context))

    @property
    def examples(self) -> int:
        """The microbatch size on one device, padding included."""
        return -(-self.batch_size // (self.data * self.accumulate * self.microbatches))


class ParamSize(NamedTuple):
    """The size of one parameter on one device, in elements."""

    gathered: int  # after ZeRO's all-gather, when tensor and pipeline parallelism still shard it
    shard: int  # after all sharding, with padding
    layers: int  # how many layers the device holds, or 0 for a parameter outside the blocks
    frozen: bool = False


class _OnFullestDevice(Parameter):
    """A parameter of which only the largest shard is wanted.

    Listing every device's shard is too slow for a plan, which may try a million devices.
    """

    def cut_evenly(self, axis: int) -> Cut:
        return Cut(axis, self.mesh_axis, (-(-self.shape[axis] // self.devices),))


def param_sizes(
    shapes: Mapping[str, tuple[int, ...]], model: object, how: ParallelConfig
) -> list[ParamSize]:
    """Each parameter's size, as the techniques would shard it. `model` is the `loss_fn`."""
    techniques = [
        (tensor_parallel(), how.tensor if isinstance(model, LayeredModel) else 1),
        (zero3(), how.data if how.zero_stage else 1),  # Every ZeRO stage shards in the same way.
    ]
    sizes = []
    for name, shape in shapes.items():
        stacked, shard = is_stacked(model, name), list(shape)
        if stacked:
            shard[0] = _layers_of_largest_stage(model, shape[0], how.stage)
        taken: tuple[int, ...] = ()
        for technique, devices in techniques:
            gathered = math.prod(shard)  # ZeRO comes last, so this ends as the size before ZeRO.
            axis = technique.axis
            leaf = _OnFullestDevice(name, shape, stacked, taken, model, axis, devices, _ignore)
            if devices > 1 and (cut := technique.cut(leaf)):
                shard[cut.axis], taken = max(cut.sizes), (*taken, cut.axis)
        sizes.append(ParamSize(gathered, math.prod(shard), shard[0] if stacked else 0))
    return sizes


def model_param_sizes(model: ModelConfig, how: ParallelConfig) -> tuple[ParamSize, ...]:
    """`param_sizes` of a model's trained and frozen parameters."""
    return _model_param_sizes(model, how.data, how.tensor, how.stage, how.zero_stage)


@functools.lru_cache(64)  # The planner asks again for each setting that it tries on a mesh.
def _model_param_sizes(
    model: ModelConfig, data: int, tensor: int, stage: int, zero: int
) -> tuple[ParamSize, ...]:
    how = ParallelConfig(data=data, tensor=tensor, stage=stage, zero=zero)
    shapes, is_trained = _shapes(model), model.trainable or (lambda _: True)
    trained = {name: shape for name, shape in shapes.items() if is_trained(name)}
    frozen = {name: shape for name, shape in shapes.items() if name not in trained}
    # ZeRO-1 and ZeRO-2 shard only optimizer state and gradients, and frozen weights have neither.
    for_frozen = how if how.zero_stage == 3 else replace(how, data=1)
    return (
        *param_sizes(trained, model.loss(), how),
        *(size._replace(frozen=True) for size in param_sizes(frozen, model.loss(), for_frozen)),
    )


def state_memory(params: int, how: ParallelConfig, shard: int | None = None) -> Memory:
    """The ZeRO paper's formulas, for `params` parameters of which one device holds `shard`."""
    stage, itemsize = how.zero_stage, how.itemsize
    if shard is None:
        shard = -(-params // (how.data if stage else how.tensor * how.stage))
    has_master_weights = itemsize < 4
    return Memory(
        parameters=itemsize * (params if stage in (1, 2) else shard),
        gradients=itemsize * (params if stage == 1 else shard),
        optimizer=round(4 * (has_master_weights + how.moments) * shard),
    )


def weights_memory(sizes: Sequence[ParamSize], how: ParallelConfig) -> Memory:
    """Everything that grows with the parameters: the model states, and the step's buffers."""
    trained = [size for size in sizes if not size.frozen]
    gathered, shard = sum(size.gathered for size in trained), sum(size.shard for size in trained)
    memory = state_memory(gathered, how, shard)
    if any(size.layers for size in sizes):  # One block is in use, and all that is outside blocks.
        in_use = sum(size.gathered // max(size.layers, 1) for size in sizes)
    else:
        in_use = max((size.gathered for size in sizes), default=0)
    # ZeRO-2 holds the unsharded gradient of the parameters in use, and ZeRO-3 also their weights.
    buffers = max(how.zero_stage - 1, 0) * in_use * how.itemsize
    if how.accumulate > 1 or how.schedule:  # Gradients are accumulated in float32.
        buffers += 4 * memory.gradients // how.itemsize
    frozen = sum(size.shard for size in sizes if size.frozen) * how.itemsize
    return replace(memory, parameters=memory.parameters + frozen, buffers=buffers)


def model_activations(config: ModelConfig, how: ParallelConfig) -> int:
    """An estimate of the peak activation memory in bytes, without dropout masks."""
    itemsize, tokens = how.itemsize, how.tokens(config.context)
    sharded, attention_tile = config.costs.sharded_activations, 0.0
    if how.context > 1:
        # Ring attention saves no attention matrix. It works on one tile of it, with its gradient.
        sharded -= config.heads * config.context
        attention_tile = 4 * config.heads * tokens / how.tensor
    block = itemsize * (config.costs.replicated_activations + sharded / how.tensor)
    if itemsize < 4:  # The two layer norms also save their results in float32.
        block += 4 * 2 * config.width
    hidden = itemsize * config.width
    saved = -(-config.layers // how.stage) * (hidden if how.remat else block)
    logits = 2 * 4 * config.vocab_size / how.tensor  # with their gradient, in float32
    # A pipeline saves only a stage's input for each microbatch in flight, and recomputes the stage.
    microbatches = how.microbatches
    in_flight = {None: 0, "gpipe": microbatches, "1f1b": min(microbatches, how.stage)}
    # At the peak, one more block is being computed.
    per_token = saved + block + attention_tile + logits + in_flight[how.schedule] * hidden
    return round(how.examples * tokens * per_token)


def model_memory(model: ModelConfig, how: ParallelConfig) -> Memory:
    """The peak memory of a step on its fullest device, if the old state is donated."""
    memory = weights_memory(model_param_sizes(model, how), how)
    return replace(memory, activations=model_activations(model, how))


def _layers_of_largest_stage(model: Any, layers: int, stages: int) -> int:
    # The pipeline's own search gives the same answer for equal layers, but is too slow for a plan.
    if model.layer_costs is None:
        return -(-layers // stages)
    return max(partition(model.layer_costs, stages))


def _ignore(note: str) -> None:
    """A technique's remarks are for a real strategy."""


@functools.cache
def _shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in named_leaves(model.shapes()).items()}
