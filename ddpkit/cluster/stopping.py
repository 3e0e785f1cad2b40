"""The signals that stop a run: SIGTERM from a scheduler, Ctrl-C, and a terminal's SIGHUP."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_HANG_UP = getattr(signal, "SIGHUP", signal.SIGTERM)  # Windows has no SIGHUP
STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, _HANG_UP})


@contextlib.contextmanager
def handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Inside `with`, these signals go to `handler`. Under `nohup`, SIGHUP stays ignored."""
    numbers = set(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(_HANG_UP) == signal.SIG_IGN:
        numbers.discard(_HANG_UP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
