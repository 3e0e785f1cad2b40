"""Turn a signal into a stop at the end of a step, the same step in every process."""

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from ddpkit.cluster.stopping import handled_by
from ddpkit.processes import all_reduce_max

GRACE_SECONDS = 3.0  # a signal interrupts a loader, evaluation or callback that takes longer


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which has saved its state if it has a folder."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number  # as shells report a signal


class StopRequest:
    """Inside `with`, a signal is only recorded, and the loop checks for it between steps."""

    def __init__(self) -> None:
        self.received = 0  # the first signal that this process got
        self.signal_number = 0  # the signal that any process got, as of the last `agreed()`
        self._received_at = 0.0
        self._interruptible_since: float | None = None
        self._pid = os.getpid()
        self._handlers = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._handlers.enter_context(handled_by(self._on_signal))
        if os.name == "posix" and threading.current_thread() is threading.main_thread():
            self._handle(signal.SIGURG, self._on_wakeup)  # a signal that is otherwise ignored
            done = threading.Event()
            watchdog = threading.Thread(target=self._wake_when_stalled, args=(done,), daemon=True)
            watchdog.start()
            self._handlers.callback(watchdog.join)
            self._handlers.callback(done.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def agreed(self) -> bool:
        """Whether any process has got a signal. This is a collective: all processes call it."""
        (self.signal_number,) = all_reduce_max([self.received])
        return bool(self.signal_number)

    def raise_if_agreed(self, step: int, saved: bool) -> None:
        """Raise `Interrupted` if the last `agreed()` found a signal."""
        if self.signal_number:
            message = f"Stopped by {signal.Signals(self.signal_number).name} after step {step}"
            raise Interrupted(message + ", which is saved" * saved, self.signal_number)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Code inside `with` gets a `KeyboardInterrupt` after a signal, unless it is quick.

        A scheduler also signals a data loader's workers, and the loader may wait for ever for them.
        """
        self._interruptible_since = time.monotonic()
        try:
            yield
        finally:
            self._interruptible_since = None

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:
            _exit_forked_worker(number)
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            if os.name == "posix":
                # PyTorch's DataLoader raises from SIGCHLD when a worker dies, even during a save.
                self._handle(signal.SIGCHLD, lambda *_: None)
                atexit.register(_limit_wait_for_workers)
        # A launcher forwards Ctrl-C at once, so only a later one is the user's second Ctrl-C.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt

    def _wake_when_stalled(self, done: threading.Event) -> None:
        # Python runs handlers only in the main thread, and a signal that arrives just before that
        # thread blocks does not wake it. So we cannot wait for `received` before waking it.
        while not done.wait(GRACE_SECONDS / 3):
            if self._is_stalled():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _on_wakeup(self, *_: object) -> None:
        if self.received and self._is_stalled():
            self._interruptible_since = time.monotonic()  # its cleanup gets as long again
            raise KeyboardInterrupt

    def _is_stalled(self) -> bool:
        since = self._interruptible_since
        return since is not None and time.monotonic() - since >= GRACE_SECONDS

    def _handle(self, number: int, handler: Callable[..., Any]) -> None:
        earlier = signal.signal(number, handler)
        self._handlers.callback(signal.signal, number, earlier or signal.SIG_DFL)


def _limit_wait_for_workers() -> None:
    """At exit, a `multiprocessing.Pool` waits for ever for a lock that a killed worker held."""

    def give_up(*_: object) -> None:
        if multiprocessing.active_children():
            raise TimeoutError("gave up waiting for worker processes that a signal has ended")

    if multiprocessing.active_children():
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS)
        # Python restores the default handler as it exits, and that one would kill the process.
        multiprocessing.util.Finalize(None, signal.alarm, (0,), exitpriority=-100)


def _exit_forked_worker(number: int) -> NoReturn:
    """A forked worker inherits our handler, and its parent would wait for ever to terminate it."""
    # An exception releases the locks that the worker shares. The alarm ends it if cleanup hangs.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(1)
    raise SystemExit(128 + number)
