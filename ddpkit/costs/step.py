"""Formulas for the communication volume and the time of a training step."""

import math
from dataclasses import dataclass, fields

from ddpkit.costs.footprint import ParallelConfig, ParamSize, model_param_sizes
from ddpkit.errors import UsageError
from ddpkit.models.description import ModelConfig


@dataclass(frozen=True)
class Hardware:
    """What one device achieves. The defaults are round figures for a data-centre GPU."""

    tflops: float = 100.0  # sustained, not peak
    link: float = 100.0  # GB/s that it sends within its machine, over NVLink or PCIe
    network: float = 10.0  # GB/s that it sends to other machines, over InfiniBand or Ethernet
    machine_size: int = 8

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (value := getattr(self, field.name)) < math.inf:
                raise UsageError(f"{field.name} is {value!r}: use a number above 0")


def bubble(how: ParallelConfig) -> float:
    """The pipeline bubble: the fraction of a step in which a stage is idle."""
    return (how.stage - 1) / (how.microbatches + how.stage - 1)


def bytes_sent(model: ModelConfig | int, how: ParallelConfig) -> dict[str, float]:
    """What the busiest device sends in a step along each axis, for a model or a parameter count."""
    if isinstance(model, int):  # These are the ZeRO paper's figures.
        rounds = 3 if how.zero_stage == 3 else 2
        return {"data": rounds * _ring_fraction(how.data) * model * how.itemsize}
    sizes = model_param_sizes(model, how)
    data = sum(_data_parallel_elements(size, how) for size in sizes) * how.itemsize

    tokens = how.examples * how.tokens(model.context)
    activation = tokens * model.width * how.itemsize
    # A block has two all-reduces forward and two backward. A pipeline repeats the forward two.
    # Remat repeats only one, since nothing in a block needs the result of its last all-reduce.
    per_block = 4 + 2 * bool(how.schedule) + how.remat
    # The embedding and the output head add one each, and the loss adds three scalars per token.
    all_reduced = (-(-model.layers // how.stage) * per_block + 2) * activation + 3 * 4 * tokens
    tensor = 2 * _ring_fraction(how.tensor) * all_reduced * how.microbatches * how.accumulate

    # At every tick, idle or not, a stage sends to each of its neighbours.
    ticks = 2 * (how.microbatches + how.stage - 1) * how.accumulate
    stage: float = ticks * min(how.stage - 1, 2) * activation
    # The stages all-reduce the gradients of the embedding and the output head.
    outside_blocks = sum(size.shard for size in sizes if not (size.layers or size.frozen))
    stage += 2 * _ring_fraction(how.stage) * outside_blocks * how.itemsize
    sent = {"data": data, "tensor": tensor, "stage": stage}
    if how.context > 1:
        # Keys and values go round the ring in each pass, and then their gradients, in float32.
        kv = model.layers * how.accumulate * tokens * model.costs.kv_elements / how.tensor
        ring = (how.context - 1) * kv * ((2 + how.remat) * how.itemsize + 4)
        gradient = sum(size.shard for size in sizes if not size.frozen) * how.itemsize
        sent["context"] = ring + 2 * _ring_fraction(how.context) * gradient
    return sent


def step_seconds(config: ModelConfig, how: ParallelConfig, hardware: Hardware) -> float:
    """The modelled step time: computation plus communication, with no overlap and no latency."""
    blocks = -(-config.layers // how.stage) * config.costs.block_flops
    head = config.costs.head_flops
    # The backward pass costs two forward passes, or one under LoRA. A pipeline recomputes one more.
    passes = (2 if config.lora else 3) + bool(how.schedule)
    flops_per_token = (passes * (blocks + head) + how.remat * blocks) / how.tensor
    tokens = how.examples * how.tokens(config.context) * how.microbatches * how.accumulate
    seconds = tokens * flops_per_token / (hardware.tflops * 1e12) / (1 - bubble(how))

    # The tensor axis is innermost, then context, stage and data. A group spans this many ranks.
    spans = {"tensor": how.tensor, "context": how.tensor * how.context}
    spans |= {"stage": how.devices // how.data, "data": how.devices}
    size = hardware.machine_size
    for axis, sent in bytes_sent(config, how).items():
        in_one_machine = how.devices <= size or size % spans[axis] == 0
        seconds += sent / ((hardware.link if in_one_machine else hardware.network) * 1e9)
    return seconds


def _data_parallel_elements(size: ParamSize, how: ParallelConfig) -> float:
    """The elements that a device sends along the data axis for one parameter."""
    # A block communicates for each pipeline microbatch, and other parameters once per accumulation.
    uses = how.accumulate * (how.microbatches if size.layers else 1)
    scatters = uses if how.zero_stage >= 2 else 1  # ZeRO-2 and 3 accumulate only sharded gradients.
    scatters *= not size.frozen
    if size.shard == size.gathered:  # ZeRO does not shard it, so its gradient is all-reduced.
        return 2 * scatters * _ring_fraction(how.data) * size.shard
    # ZeRO-3 all-gathers a block for each pass (a pipeline has three), and other parameters once.
    passes = 2 + bool(how.schedule) if size.layers else 1
    gathers = uses * passes if how.zero_stage == 3 else 1
    return (scatters + gathers) * (how.data - 1) * size.shard


def _ring_fraction(devices: int) -> float:
    """The fraction of an array that a device sends in a reduce-scatter or an all-gather."""
    return (devices - 1) / devices
