"""The error for a mistake that the caller can put right."""

import importlib
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix; the command line exits with 2."""


def either(choices: Iterable[object]) -> str:
    """Choices for a message: `either([1, 2, 4])` is "1, 2 or 4"."""
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def divisors(number: int) -> list[int]:
    """The counts that divide `number`, for a message that offers one."""
    return [count for count in range(1, number + 1) if number % count == 0]


def import_extra(module: str, extra: str) -> ModuleType:
    """A module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'this needs {module}, which is not installed: run `pip install ".[{extra}]"` in '
            "your clone of ddpkit"
        ) from error
