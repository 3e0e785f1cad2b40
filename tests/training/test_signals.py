import multiprocessing
import signal
import threading
import time

import pytest

from ddpkit.training import signals
from ddpkit.training.signals import StopRequest


@pytest.fixture(autouse=True)
def not_under_nohup():
    """The tests themselves may have been started with SIGHUP ignored."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_waits_for_the_loop_to_ask(number):
    with StopRequest() as stop:
        assert not stop.agreed()
        signal.raise_signal(number)
        assert stop.agreed()
    assert stop.signal_number == number


def test_under_nohup_a_closing_terminal_stops_nothing():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with StopRequest() as stop:
        signal.raise_signal(signal.SIGHUP)
        assert not stop.agreed()


def test_ctrl_c_again_stops_at_once_but_its_echo_does_not(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(signals.time, "monotonic", lambda: now[0])
    with StopRequest():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        now[0] = 2.0
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_process_stops_when_another_gets_the_signal(monkeypatch):
    answers = iter([[0], [signal.SIGTERM]])
    monkeypatch.setattr(signals, "all_reduce_max", lambda _: next(answers))
    with StopRequest() as stop:
        assert [stop.agreed(), stop.agreed()] == [False, True]
    assert (stop.received, stop.signal_number) == (0, signal.SIGTERM)


def test_slow_code_is_interrupted_only_after_a_signal_even_one_that_woke_nothing(monkeypatch):
    def signal_another_thread():
        assert undisturbed.wait(60)
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    undisturbed = threading.Event()
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.01)
    with StopRequest() as stop, pytest.raises(KeyboardInterrupt), stop.interruptible():
        threading.Thread(target=signal_another_thread).start()
        time.sleep(0.1)
        undisturbed.set()
        threading.Event().wait(300)
    assert undisturbed.is_set() and stop.received == signal.SIGTERM


def test_after_a_signal_a_dying_worker_raises_nothing():
    def like_a_data_loader(*_):
        raise RuntimeError("a worker was killed")

    before = signal.signal(signal.SIGCHLD, like_a_data_loader)
    try:
        with StopRequest():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGCHLD)
        assert signal.getsignal(signal.SIGCHLD) is like_a_data_loader
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.filterwarnings("ignore:.*fork")  # the child uses no other thread's locks
def test_a_worker_forked_during_a_run_can_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def work():
        started.set()
        while True:
            threading.Event().wait(0.01)

    with StopRequest() as stop:
        worker = context.Process(target=work, daemon=True)
        worker.start()
        try:
            assert started.wait(60)
            worker.terminate()
            worker.join(60)
            assert not worker.is_alive() and not stop.agreed()
        finally:
            worker.kill()


def test_a_run_in_a_thread_goes_without_signals():
    answers = []

    def run():
        with StopRequest() as stop:
            answers.append(stop.agreed())

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert answers == [False]
