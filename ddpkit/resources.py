"""Find the folders that ship with the package."""

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parent


def bundled(name: Literal["data", "notebooks"]) -> Path:
    """The folder `name`: inside the package when installed from a wheel, beside it in a clone."""
    for folder in (PACKAGE / "_bundled" / name, PACKAGE.parent / name):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(f"ddpkit's {name} folder is missing from {PACKAGE}: reinstall ddpkit")
