"""Walk the jaxpr of a traced answer, for checkers that judge how it computes its result."""

from collections.abc import Iterator
from typing import Any


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, and of the calls, loops and maps within it."""
    for equation in jaxpr.eqns:
        yield equation
        yield from nested_equations(equation)


def nested_equations(equation: Any) -> Iterator[Any]:
    """Every equation of the functions that `equation` runs, such as the body of a scan."""
    for value in equation.params.values():
        for inner in value if isinstance(value, tuple) else (value,):
            if hasattr(inner, "eqns"):
                yield from all_equations(inner)
