"""The progress bar and printed lines of a run. Only process 0 shows them."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Self

from tqdm import tqdm

from ddpkit.processes import is_leader
from ddpkit.training.logs import Record


def say(line: str, quiet: bool) -> None:
    """Print a line, once for all processes."""
    if not quiet and is_leader():
        with _ignoring_closed_output():
            tqdm.write(line)  # above the progress bar
            sys.stdout.flush()


def _ignoring_closed_output() -> contextlib.suppress:
    """A closed terminal, or the `tee` that Ctrl-C has ended too, must not prevent a save."""
    return contextlib.suppress(OSError)


class Progress:
    """A bar of steps, with a line for each evaluation."""

    def __init__(self, done: int, steps: int, quiet: bool, notes: Iterable[str]) -> None:
        self._quiet, self._loss = quiet or not is_leader(), ""
        if done:
            say(f"Resuming from the checkpoint of step {done}.", quiet)
        for line in notes:
            say(line, quiet)
        every = 0.2 if sys.stderr.isatty() else 30  # seconds; a log file keeps each redraw
        timing = {"mininterval": every, "maxinterval": 60}
        self._bar = tqdm(total=steps, initial=done, unit="step", disable=self._quiet, **timing)
        if done < steps:
            self._bar.set_postfix_str("compiling")  # until the first step's loss takes its place

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _ignoring_closed_output():
            self._bar.set_postfix_str(self._loss, refresh=False)
            self._bar.close()

    def busy(self, doing: str) -> None:
        """Show why the bar has paused, until the next step. Only a terminal is redrawn for it."""
        with _ignoring_closed_output():
            self._bar.set_postfix_str(f"{self._loss} {doing}", refresh=sys.stderr.isatty())

    def show(self, record: Record) -> None:
        self._loss = f"loss={record['loss']:.3f}"
        with _ignoring_closed_output():
            self._bar.set_postfix_str(self._loss, refresh=False)
            self._bar.update()
            numbers = {name: x for name, x in record.items() if isinstance(x, float)}
            found = [f"{name} {x:.3f}" for name, x in numbers.items() if name.startswith("val_")]
            if found:
                line = f"step {record['step']}: loss {record['loss']:.3f}, {', '.join(found)}"
                say(line.replace("val_estimate", "validation about"), self._quiet)
