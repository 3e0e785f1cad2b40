"""Choose a strategy on paper: each one's memory, traffic and modelled time, best first."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ddpkit.costs.footprint import (
    MOMENTS,
    Arrangement,
    Memory,
    gpt_arrays,
    gpt_memory,
    state_memory,
)
from ddpkit.costs.step import Hardware, bubble, bytes_sent, step_seconds
from ddpkit.errors import UsageError, divisors, either
from ddpkit.models.gpt import PRESETS, GPTConfig, preset

GB = 1e9
DATA_PARALLEL = ("ddp", "zero1", "zero2", "zero3")
SIMPLEST_FIRST = ("single", *DATA_PARALLEL, "tensor", "1f1b", "gpipe", "hybrid")
SMALLEST_DEFAULT_BATCH = 16  # as in `ddpkit train`
MOST_DEVICES = 2**20


@dataclass(frozen=True)
class Choice:
    """One way to train. Without the model's shape there are no activations and no `seconds`."""

    how: Arrangement
    memory: Memory
    bytes_sent: int  # by the busiest device, in a step
    seconds: float | None
    fits: bool
    model_flags: tuple[str, ...]

    @property
    def options(self) -> dict[str, Any]:
        """The options of `parallelize` for this choice, besides `donate=True`."""
        how = self.how
        mesh = {axis: size for axis, size in self.mesh.items() if size > 1}
        options = {
            "mesh": how.strategy == "hybrid" and mesh,
            "microbatches": how.schedule and how.microbatches,
            "accumulate": how.accumulate > 1 and how.accumulate,
            "remat": how.remat,
            "precision": how.precision != "float32" and how.precision,
        }
        return {name: value for name, value in options.items() if value}

    @property
    def mesh(self) -> dict[str, int]:
        return {"data": self.how.data, "tensor": self.how.tensor, "stage": self.how.stage}

    @property
    def label(self) -> str:
        """The strategy, with its mesh if the name does not imply one."""
        return f"{self.how.strategy} {_written(self.options.get('mesh', ''))}".strip()

    @property
    def command(self) -> str:
        """The command that trains this way."""
        how = self.how
        words = ["ddpkit", "train", *self.model_flags, "--strategy", how.strategy]
        words += ["--devices", str(how.devices), "--batch-size", str(how.batch_size)]
        for name, value in self.options.items():
            words += [f"--{name}"] if value is True else [f"--{name}", _written(value)]
        return shlex.join(words)

    def as_json(self) -> dict[str, Any]:
        how, memory, shaped = self.how, self.memory, self.seconds is not None
        return {
            "strategy": how.strategy,
            "state_gb": memory.state / GB,
            "fits": self.fits,
            "total_gb": memory.total / GB,
            "parameters_gb": memory.parameters / GB,
            "gradients_gb": memory.gradients / GB,
            "optimizer_gb": memory.optimizer / GB,
            "activations_gb": memory.activations / GB if shaped else None,
            "buffers_gb": memory.buffers / GB if shaped else None,
            "traffic_gb": self.bytes_sent / GB,
            "step_seconds": self.seconds,
            "bubble": bubble(how),
            "mesh": self.mesh,
            "options": self.options,
            "command": self.command,
        }


@dataclass(frozen=True)
class Problem:
    """What there is to train, and on what."""

    model: GPTConfig | int
    devices: int
    memory_gb: float
    precision: str
    optimizer: str
    batch_size: int | None
    hardware: Hardware
    model_flags: tuple[str, ...]

    @property
    def base(self) -> Arrangement:
        """Plain data parallelism, of which every other arrangement is a variation."""
        evenly = self.devices * -(-SMALLEST_DEFAULT_BATCH // self.devices)
        return Arrangement(
            data=self.devices,
            batch_size=self.batch_size or evenly,
            precision=self.precision,
            moments=MOMENTS[self.optimizer],
        )

    @property
    def params(self) -> int:
        if isinstance(self.model, int):
            return self.model
        return sum(array.whole for array in gpt_arrays(self.model, self.base))

    def choices(self) -> list[Choice]:
        """Each strategy and mesh with the settings that suit it best, best first."""
        best = (min(map(self.cost, self._settings(how)), key=_rank) for how in self._meshes())
        return sorted(best, key=_rank)

    def cost(self, how: Arrangement) -> Choice:
        """What one arrangement costs."""
        model, seconds = self.model, None
        if isinstance(model, int):
            memory = state_memory(model, how)
        else:
            memory, seconds = gpt_memory(model, how), step_seconds(model, how, self.hardware)
        sent = round(sum(bytes_sent(model, how).values()))
        fits = memory.total <= self.memory_gb * GB
        return Choice(how, memory, sent, seconds, fits, self.model_flags)

    def _meshes(self) -> Iterator[Arrangement]:
        base, n, model = self.base, self.devices, self.model
        for name in DATA_PARALLEL if n > 1 else ("single",):
            yield replace(base, strategy=name)
        if isinstance(model, int):  # tensor and pipeline parallelism depend on the model's shape
            return
        for tensor, stage in itertools.product(divisors(model.heads), range(1, model.layers + 1)):
            if tensor * stage == 1 or n % (tensor * stage):
                continue
            how = replace(base, data=n // (tensor * stage), tensor=tensor, stage=stage)
            if stage == n:
                yield from (
                    replace(how, strategy=name, schedule=name) for name in ("1f1b", "gpipe")
                )
            else:
                name = "tensor" if tensor == n else "hybrid"
                yield replace(how, strategy=name, schedule="1f1b" if stage > 1 else None)

    def _settings(self, how: Arrangement) -> Iterator[Arrangement]:
        """The ways to trade time for memory: cutting the batch into pieces, and recomputing."""
        if isinstance(self.model, int):
            yield how
            return
        examples = how.examples
        if how.schedule:
            variants = [replace(how, microbatches=count) for count in divisors(examples)]
        else:
            counts = divisors(how.batch_size)  # `ddpkit train` takes no others
            last = next(count for count in counts if count >= examples)
            variants = [replace(how, accumulate=count) for count in counts if count <= last]
        yield from variants
        yield from (replace(variant, remat=True) for variant in variants)


@dataclass(frozen=True, repr=False)
class Plan(Sequence[Choice]):
    """The choices for a problem, best first. It prints as a table."""

    problem: Problem
    choices: tuple[Choice, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.choices[index]

    def __len__(self) -> int:
        return len(self.choices)

    def __repr__(self) -> str:
        from ddpkit.costs.plan_text import describe

        return describe(self)

    def enough_devices(self) -> "Plan | None":
        """A plan in which something fits: this one, or one with more devices. None if none does."""

        def with_devices(count: int) -> Plan:
            problem = replace(self.problem, devices=count)
            return Plan(problem, tuple(problem.choices()))

        too_few, enough = self.problem.devices, self
        while not enough[0].fits:
            too_few = enough.problem.devices
            if too_few >= MOST_DEVICES:
                return None
            enough = with_devices(min(2 * too_few, MOST_DEVICES))
        while enough.problem.devices - too_few > 1:
            middle = with_devices((too_few + enough.problem.devices) // 2)
            if middle[0].fits:
                enough = middle
            else:
                too_few = middle.problem.devices
        return enough

    def as_json(self) -> list[dict[str, Any]]:
        """What `ddpkit plan --json` prints."""
        enough = self.enough_devices()
        needed = {} if enough is self else {"devices_needed": enough and enough.problem.devices}
        return [choice.as_json() | needed for choice in self]


def plan(
    model: GPTConfig | float,
    devices: int,
    memory_gb: float,
    *,
    precision: str = "float32",
    optimizer: str = "adamw",
    batch_size: int | None = None,
    hardware: Hardware | None = None,
    data: str | None = None,
) -> Plan:
    """The ways to train a GPT, or any model of so many parameters, on `devices` of `memory_gb`.

    What fits comes first: by modelled time, or by traffic if `model` is a count; then by
    simplicity. What does not fit follows, smallest first. `data` only goes into the commands.
    """
    if not isinstance(model, GPTConfig):
        model = _count("the number of parameters", model, 10**18)
    if not 0 < memory_gb < math.inf:
        raise UsageError(f"the memory is {memory_gb!r}: use one device's gigabytes, above 0")
    if optimizer not in MOMENTS:
        raise UsageError(f"the optimizer is {optimizer!r}: use {either(MOMENTS)}")
    flags = _shape_flags(model) if isinstance(model, GPTConfig) else []
    flags += [] if data is None else ["--data", data]
    flags += [] if optimizer == "adamw" else ["--optimizer", optimizer]
    problem = Problem(
        model,
        _count("the number of devices", devices, MOST_DEVICES),
        memory_gb,
        precision,
        optimizer,
        None if batch_size is None else _count("the batch size", batch_size, 10**8),
        hardware or Hardware(),
        tuple(flags),
    )
    return Plan(problem, tuple(problem.choices()))


def _rank(choice: Choice) -> tuple[Any, ...]:
    how = choice.how
    cost = choice.bytes_sent if choice.seconds is None else choice.seconds
    # Three digits are more than the model deserves, and let the simpler of two equals win.
    first = float(f"{cost:.3g}") if choice.fits else choice.memory.total
    return not choice.fits, first, SIMPLEST_FIRST.index(how.strategy), how.remat, how.accumulate


def _shape_flags(config: GPTConfig) -> list[str]:
    """The nearest named model, and the flags that turn it into `config`."""

    def changes(name: str) -> list[str]:
        differ = [key for key, size in PRESETS[name].items() if getattr(config, key) != size]
        return [word for key in differ for word in (f"--{key}", str(getattr(config, key)))]

    alike = [name for name in PRESETS if preset(name, 1).bias == config.bias]
    name = min(alike, key=lambda name: len(changes(name)))
    return ["--model", name, *changes(name)]


def _count(what: str, value: Any, most: int) -> int:
    if isinstance(value, str) or not 1 <= value <= most or value != int(value):
        raise UsageError(f"{what} is {value!r}: use a whole number from 1 to {most:,}")
    return int(value)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{axis}={size}" for axis, size in value.items())
    return str(value)
