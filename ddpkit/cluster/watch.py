"""End every worker, with the reason, as soon as one of them is lost.

A worker that waits in a collective for a dead one cannot be woken by an exception. So a thread
listens on the lines of the roll call, and ends the whole process.
"""

import contextlib
import os
import selectors
import sys
import threading
import time
from typing import Any, NoReturn

from ddpkit.cluster.job import Job
from ddpkit.cluster.roll_call import Line

LOST = 3  # the exit status of a worker that stops because another is gone
SILENT_SECONDS = 40  # without a heartbeat, after which a worker counts as gone
_ADVICE = "so all workers stop. `ddpkit train --resume` goes on from the last checkpoint"


class Watch:
    """Process 0 has a line to every other worker, and passes on what it learns."""

    def __init__(self, job: Job, lines: list[Line]) -> None:
        self._job, self._lines = job, lines
        self._silent = dict.fromkeys(lines, 0)
        self._working = set(lines)
        self._done = self._said_done = False
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait until every worker is done, and stop watching."""
        self._done = True
        self._thread.join()
        for line in self._lines:
            line.connection.close()

    def fail(self, reason: str, status: int, others: int = LOST) -> NoReturn:
        """Exit with `status`, and have the other workers exit with `others`."""
        self._ending.acquire()  # never released: the first reason is the true one
        for line in self._lines:
            line.send(failed=reason, status=others)
        if status != 2 or self._job.local_id == 0:  # a mistake in the flags: once a machine
            last_words(reason)
        if self._job.process_id == 0:
            time.sleep(1)  # the others go first, or JAX aborts them for losing their coordinator
        os._exit(status)  # a normal exit would wait for the lost worker

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            for line in self._lines:
                selector.register(line, selectors.EVENT_READ, line)
            beat = time.monotonic()
            while self._working or not self._said_done:
                for key, _ in selector.select(0.1):
                    self._hear(key.data)
                # The others report to process 0, whose own word ends the job.
                if self._done and not (self._job.process_id == 0 and self._working):
                    self._say_done()
                if time.monotonic() - beat >= 1 and (self._working or not self._said_done):
                    beat = time.monotonic()
                    self._beat()

    def _say_done(self) -> None:
        if not self._said_done:
            self._said_done = True
            self._tell(done=True)

    def _hear(self, line: Line) -> None:
        try:
            messages = line.receive()
        except EOFError:
            self.fail(f"{line.name} died, {_ADVICE}", LOST)
        self._silent[line] = 0
        for message in messages:
            if "failed" in message:
                self.fail(message["failed"], message["status"], message["status"])
            if "done" in message:
                self._working.discard(line)

    def _beat(self) -> None:
        # Beats are counted, not read off the clock, so that a whole job survives Ctrl-Z.
        self._tell()
        for line in self._lines:
            self._silent[line] += 1
            if self._silent[line] > SILENT_SECONDS:
                self.fail(f"{line.name} has been silent for {SILENT_SECONDS} s, {_ADVICE}", LOST)

    def _tell(self, **message: Any) -> None:
        for line in self._lines:
            line.send(**message)


def last_words(reason: str) -> None:
    """Print an error in one piece, so that several workers' lines do not mix."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"\nError: {reason}\n" if sys.stderr.isatty() else f"Error: {reason}\n")
        sys.stderr.flush()
