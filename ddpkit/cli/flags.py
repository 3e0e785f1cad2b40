"""Flags that several commands have, and those made from the fields of `TrainConfig`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, get_args

import typer

from ddpkit.cluster.job import JOIN_SECONDS
from ddpkit.training.config import TrainConfig, flag, parse_mesh


def option(text: str, metavar: str = "N") -> Any:
    """A flag with a value. Its help shows its default, unless that is None."""
    return typer.Option(help=text, metavar=metavar)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
# With these flags, a process joins the others.
Coordinator = Annotated[
    str | None, option("For several machines: where rank 0 listens.", "HOST:PORT")
]
Processes = Annotated[int | None, option("The world size, if you start each process yourself.")]
ProcessId = Annotated[int | None, option("This process's rank, from 0.", "I")]
JoinTimeout = Annotated[
    float | None, option(f"How long to wait for all ranks.  [default: {JOIN_SECONDS:g}]", "SECONDS")
]


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each named setting, or for every setting if none is named.

    The command's last parameter, `**given`, receives only the flags that the user has typed.
    """
    settings = [each for each in fields(TrainConfig) if each.name in names or not names]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def wrapped(**flags: Any) -> None:
            given = {name: value for name, value in flags.items() if value is not None}
            command(**given | ({"mesh": parse_mesh(given["mesh"])} if "mesh" in given else {}))

        parameters = [*map(_parameter, settings), *own]
        parameters.sort(key=lambda each: each.default is not each.empty)
        vars(wrapped)["__signature__"] = inspect.Signature(parameters)
        wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapped

    return decorate


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    name, text = setting.name, setting.metadata["help"]
    types = setting.type, *get_args(setting.type)
    kind: Any = next((each for each in (bool, int, float) if each in types), str)
    if kind is bool:
        shown = typer.Option(f"{flag(name)}/{flag(f'no_{name}')}", help=text, show_default=False)
    else:
        default = "" if setting.default is None else f"  [default: {setting.default}]"
        shown = option(text + default, setting.metadata["metavar"])
    position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, position, default=None, annotation=Annotated[kind | None, shown])
