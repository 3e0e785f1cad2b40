"""Raise a loss's small coefficients, so that rounding cannot hide the terms that they multiply."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from ddpkit.layers.layered import LayeredModel
from ddpkit.strategies.probe.independence import equations

_SMALL = 0.011


def small_coefficients(jaxpr: Any) -> set[float]:
    """The small constants that something is multiplied by."""
    factors = {_factor(each, x) for each in equations(jaxpr) for x in each.invars}
    return {factor for factor in factors if 0 < factor < _SMALL}


def with_raised(loss_fn: Any, coefficients: Collection[float]) -> Any:
    """`loss_fn` with 1 in place of these constants. It couples examples if the original does."""

    def rewritten(item: Any) -> Any:
        if type(item) is tuple:  # These may be the branches of a `cond`.
            return tuple(map(rewritten, item))
        if isinstance(item, Jaxpr):
            return item.replace(eqns=list(map(rewritten_equation, item.eqns)))
        return item.replace(jaxpr=rewritten(item.jaxpr)) if isinstance(item, ClosedJaxpr) else item

    def rewritten_equation(equation: Any) -> Any:
        inputs = [
            Literal(np.ones((), x.aval.dtype), x.aval)
            if _factor(equation, x) in coefficients
            else x
            for x in equation.invars
        ]
        options = {name: rewritten(value) for name, value in equation.params.items()}
        return equation.replace(invars=inputs, params=options)

    def raised(fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            traced, like = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
            return jax.tree.unflatten(jax.tree.structure(like), jaxpr_as_fun(rewritten(traced))())

        return call

    if not isinstance(loss_fn, LayeredModel):
        return raised(loss_fn)
    embed, block, head = map(raised, (loss_fn.embed, loss_fn.block, loss_fn.head))
    return replace(loss_fn, embed=embed, block=block, head=head)


def _factor(equation: Any, x: Any) -> float:
    """The magnitude of the operand `x` if it is a constant factor, and otherwise 0."""
    is_factor = equation.primitive.name == "mul" and isinstance(x, Literal) and not np.ndim(x.val)
    return float(np.abs(x.val)) if is_factor else 0
