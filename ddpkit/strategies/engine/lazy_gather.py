"""ZeRO-3 for a function that does not show its layers: all-gather each weight at its first use.

JAX records the function as a list of operations (a jaxpr). This replays the list, and gathers a
weight at the first operation that needs it: once going forward, and once more going backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ddpkit.sharding import PyTree
from ddpkit.strategies.engine.loss import Result
from ddpkit.utils.compat import apply_equation

Gather: TypeAlias = Callable[
    [Sequence[Any]], Array
]  # From the arrays to wait for, to a full weight.

# A weight that has been through these is still a weight: as large, and as cheap to make again.
_VIEWS = ("slice", "squeeze", "reshape", "transpose", "convert_element_type", "broadcast_in_dim")
_CALLS, _CHECKPOINTS = ("jit", "pjit"), ("checkpoint", "remat2")


def gather_lazily(fn: Callable[[PyTree], Result], shapes: PyTree, gathers: PyTree) -> Result:
    """`fn(weights)`, where each weight has a shape in `shapes` and comes from its `Gather`."""
    traced, like = jax.make_jaxpr(fn, return_shape=True)(shapes)
    structure = jax.tree.structure(like)
    replay = _Replay(loss=jax.tree.unflatten(structure, traced.jaxpr.outvars).metrics["loss"])
    weights = [_Weight(gather) for gather in jax.tree.leaves(gathers)]
    outputs = replay.run(traced.jaxpr, traced.consts, weights)
    return jax.tree.unflatten(structure, replay.gathered(outputs))


def after(x: Array, others: Sequence[Any]) -> Array:
    """`x`, made to depend on `others`. Otherwise the compiler would gather every weight at once.

    The CPU compiler drops `lax.optimization_barrier`. So the dependency is a condition on each
    array that is always true, though the compiler cannot tell.
    """
    for other in others if jnp.issubdtype(x.dtype, jnp.number) else ():
        if jnp.size(other) and jnp.issubdtype(jax.typeof(other).dtype, jnp.floating):
            first = jnp.ravel(other)[0]
            x = jnp.where((first == first) | (first != first), x, 0)
    return x


@dataclass
class _Weight:
    gather: Gather
    copies: dict[bool, Array] = field(default_factory=dict)  # One for each of the two passes.


@dataclass
class _Replay:
    loss: Any  # The variable that ends the forward pass.
    backward: bool = False

    def run(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else known[variable]

        for equation in jaxpr.eqns:
            outputs = self.apply(equation, [read(variable) for variable in equation.invars])
            known.update(zip(equation.outvars, outputs, strict=True))
            self.backward |= any(variable is self.loss for variable in equation.outvars)
        return [read(variable) for variable in jaxpr.outvars]

    def apply(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, inner = equation.primitive.name, equation.params.get("jaxpr")
        arrays = [x for x in inputs if not isinstance(x, _Weight)]
        if len(arrays) == len(inputs):
            return apply_equation(equation, inputs)
        if name in _VIEWS:
            return [_Weight(lambda at: apply_equation(equation, self.gathered(inputs, at))[0])]
        if name in _CHECKPOINTS:  # The barrier is what makes a checkpoint recompute.
            fenced = iter(lax.optimization_barrier(arrays))
            inputs = [x if isinstance(x, _Weight) else next(fenced) for x in inputs]
        if inner is not None and name in _CALLS + _CHECKPOINTS:
            return self.run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), inputs)
        return apply_equation(equation, self.gathered(inputs, arrays))

    def gathered(self, values: Sequence[Any], wait_for: Sequence[Any] = ()) -> list[Any]:
        for x in values:
            if isinstance(x, _Weight) and self.backward not in x.copies:
                x.copies[self.backward] = x.gather(wait_for)
        return [x.copies[self.backward] if isinstance(x, _Weight) else x for x in values]
