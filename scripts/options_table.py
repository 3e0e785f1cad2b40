"""Rewrite the table of options in docs/parallelize.md, from `Options` and `STRATEGIES`."""

from dataclasses import Field, fields
from pathlib import Path

from ddpkit.strategies import STRATEGIES, Options

PAGE = Path(__file__).parents[1] / "docs" / "parallelize.md"
START = "<!-- Written by scripts/options_table.py. -->\n"
END = "<!-- End of the table. -->\n"


def row(option: Field) -> str:
    names = [name for name, recipe in STRATEGIES.items() if option.name in recipe.supports]
    strategies = "all" if names == list(STRATEGIES) else ", ".join(f"`{name}`" for name in names)
    meaning = option.metadata["help"] if option.metadata else option.type.__metadata__[0]
    default = repr(option.default).replace("'", '"')
    return f"| `{option.name}` | `{default}` | {strategies} | {meaning} |\n"


def table() -> str:
    """The table, with the markers around it."""
    header = "| Option | Default | Strategies | Meaning |\n|---|---|---|---|\n"
    return f"{START}\n{header}{''.join(map(row, fields(Options)))}\n{END}"


if __name__ == "__main__":
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    PAGE.write_text(before + table() + after, encoding="utf-8")
