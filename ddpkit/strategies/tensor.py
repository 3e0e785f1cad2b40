"""Tensor parallelism, Megatron's way: two operators around each part of a model that is split."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array, lax

from ddpkit.errors import UsageError, divisors, either
from ddpkit.models.layered import LayeredModel, Split
from ddpkit.sharding import TENSOR_AXIS, PyTree
from ddpkit.strategies.layout import Cut


@dataclass(frozen=True)
class DeviceSplit(Split):
    """One share for each device along a mesh axis."""

    axis_name: str
    all_reduce: Callable[[PyTree, str], PyTree]

    def enter(self, x: Array) -> Array:
        """Megatron's f: each share has used all of `x`, so their gradients for it add up."""
        return _with_backward(lambda x: x, self._sum)(x)

    def leave(self, x: Array) -> Array:
        """Megatron's g: the shares add up, and each receives the gradient of their sum."""
        return _with_backward(self._sum, lambda grad: grad)(x)

    def max(self, x: Array) -> Array:
        return lax.pmax(lax.stop_gradient(x), self.axis_name)

    def start(self, size: int) -> Array:
        return lax.axis_index(self.axis_name) * size

    def _sum(self, x: Array) -> Array:
        return self.all_reduce(x, self.axis_name)


def require_splittable(model: LayeredModel, count: int) -> None:
    """Refuse a device count that would cut through a head, or that has nothing to cut."""
    if count > 1 and not model.split_axes:
        raise UsageError(
            "the model has no split_axes: name the axes that tensor parallelism may cut"
        )
    for unit, number in model.units.items():
        if number % count:
            raise UsageError(
                f"{number} {unit} do not split over {count} tensor-parallel devices: "
                f"use {either(divisors(number))} devices along the tensor axis"
            )


def tensor_cuts(model: LayeredModel, name: str, shape: tuple[int, ...], count: int) -> list[Cut]:
    """The cut of one parameter over `count` devices, if the model asks for one."""
    if count == 1 or name not in model.split_axes:
        return []
    axis = model.split_axes[name]
    stacked = name.partition("/")[0] == "blocks"  # then axis 0 counts the layers
    if not stacked <= axis < len(shape):
        raise UsageError(
            f"split_axes asks to cut axis {axis} of {name} {shape}: name an axis from 0 on, or "
            'from 1 on under "blocks", where axis 0 is the layer'
        )
    if shape[axis] % count and name not in model.paddable:
        raise UsageError(
            f"axis {axis} of {name} {shape} does not split over {count} tensor-parallel devices: "
            f"use {either(divisors(shape[axis]))} devices along the tensor axis"
        )
    return [Cut.evenly(axis, TENSOR_AXIS, shape[axis], count)]


def _with_backward(
    forward: Callable[[Array], Array], backward: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    operator = jax.custom_vjp(lambda x: forward(x))
    operator.defvjp(lambda x: (forward(x), None), lambda _, grad: (backward(grad),))
    return operator
