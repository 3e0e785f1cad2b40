"""`ddpkit sample`."""

import math
from typing import Annotated

import typer

from ddpkit.errors import UsageError


def sample(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of a run.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(metavar="N", help="Tokens to add.")] = 300,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="0 takes the likeliest token; higher is bolder.")
    ] = 0.8,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed gives another text.")] = 0,
) -> None:
    """Print a prompt and a trained model's continuation of it."""
    for name, value in (("--tokens", tokens), ("--temperature", temperature), ("--seed", seed)):
        if not 0 <= value < math.inf:
            raise UsageError(f"{name} is {value}: use 0 or more")

    from ddpkit.devices import prepare
    from ddpkit.training import load_model

    prepare(1)  # leaves a GPU's memory to a run that may be training on it
    print(load_model(run).sample(prompt, tokens, temperature, seed))
