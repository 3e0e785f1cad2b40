"""Ways to spread a training step over devices, each of which gives the one-device result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import optax

from ddpkit.devices import Device, find_devices
from ddpkit.errors import UsageError, either
from ddpkit.strategies.auto import Auto, Single
from ddpkit.strategies.base import Strategy
from ddpkit.strategies.ddp import DDP
from ddpkit.strategies.hybrid import GPipe, Hybrid, OneFOneB, Tensor
from ddpkit.strategies.options import LossFn, Options
from ddpkit.strategies.pmap import Pmap
from ddpkit.strategies.state import State
from ddpkit.strategies.zero import Zero1, Zero2, Zero3

__all__ = ["STRATEGIES", "Options", "State", "Strategy", "parallelize"]

STRATEGIES: dict[str, type[Strategy]] = {
    "single": Single,
    "pmap": Pmap,
    "ddp": DDP,
    "auto": Auto,
    "zero1": Zero1,
    "zero2": Zero2,
    "zero3": Zero3,
    "fsdp": Zero3,
    "tensor": Tensor,
    "gpipe": GPipe,
    "1f1b": OneFOneB,
    "hybrid": Hybrid,
}


def find_strategy(name: str) -> type[Strategy]:
    """The class of a strategy, or an error that lists the names."""
    if name not in STRATEGIES:
        raise UsageError(f"there is no strategy called {name!r}: use {either(STRATEGIES)}")
    return STRATEGIES[name]


def parallelize(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    name: str = "ddp",
    devices: Sequence[Device] | None = None,
    **options: Any,
) -> Strategy:
    """A strategy that minimizes the mean of `loss_fn(params, batch)` on `devices`.

    `loss_fn` returns one loss for each example or token, and knows nothing of devices. `devices`
    defaults to those of `setup()`. The further options are the fields of `Options`.
    """
    chosen = find_strategy(name)
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    for option, value in options.items():
        if option not in defaults:
            raise UsageError(f"there is no option called {option!r}: use {either(defaults)}")
        if value != defaults[option] and option not in chosen.supports:
            others = [other for other, kind in STRATEGIES.items() if option in kind.supports]
            raise UsageError(
                f"the strategy {name} has no use for {option}={value!r}: "
                f"leave it out, or use the strategy {either(others)}"
            )
    devices = find_devices() if devices is None else devices
    return chosen(loss_fn, optimizer, devices, Options(**options))
