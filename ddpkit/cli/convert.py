"""`ddpkit convert`."""

from pathlib import Path
from typing import Annotated

import typer


def convert(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a run's model as a folder that transformers loads, with its tokenizer."""
    from ddpkit import training
    from ddpkit.devices import prepare

    prepare(1)  # This leaves a GPU's memory to a run that may be training on it.
    written = training.convert(run, out)
    print(f"Wrote {written}. In transformers:")
    print(f"  AutoModelForCausalLM.from_pretrained({str(written)!r})")
    print(f"  AutoTokenizer.from_pretrained({str(written)!r})")
