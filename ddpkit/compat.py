"""What differs between the supported versions of JAX."""

from collections.abc import Sequence
from typing import Any


def apply_equation(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of one operation of a jaxpr."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # a pair in 0.7
    with equation.ctx.manager:
        outputs = equation.primitive.bind(*functions, *inputs, **params)
    return outputs if equation.primitive.multiple_results else [outputs]
