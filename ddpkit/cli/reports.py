"""Print a benchmark's result, and store it with its picture."""

import json
import sys
from pathlib import Path
from typing import Any


def publish(name: str, result: Any, picture: Any, out: Path, as_json: bool) -> None:
    """Print the result, then save it. In that order, an unwritable folder loses no measurement."""
    text = json.dumps(result.as_json(), indent=2)
    print(text if as_json else result)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    picture.save(out / f"{name}.png")
    print(f"Wrote {name}.json and {name}.png in {out}", file=sys.stderr)
