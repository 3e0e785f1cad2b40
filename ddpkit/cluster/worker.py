"""A worker of `ddpkit launch`: it runs a command or a script, and exits if the launcher does."""

import os
import runpy
import sys
import threading
from pathlib import Path


def is_script(word: str) -> bool:
    """Whether a command's first word is a Python file, and not a subcommand of ddpkit."""
    return word.endswith(".py")


def _end_with_launcher() -> None:
    # Standard input is a pipe from the launcher. It closes even if the launcher is killed.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    if is_script(sys.argv[1]):
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module("ddpkit", run_name="__main__")
