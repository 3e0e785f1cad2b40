"""End every worker, with the reason, as soon as one of them is lost.

JAX notices a dead worker only when its heartbeat times out, and then aborts the others from C++,
where Python can set neither the message nor the exit status. A closed connection shows a death at
once. No exception can wake a worker that waits in a collective, so a thread ends the whole process.
"""

import contextlib
import os
import sys
import threading
import time
from typing import NoReturn

from ddpkit.cluster.job import Job
from ddpkit.cluster.rendezvous import Peer

BAD_INPUT = 2  # the exit status after a `UsageError`
WORKER_LOST = 3  # the exit status of a worker that stops because another worker is gone
HEARTBEAT_TIMEOUT = 40  # seconds; it must be well below JAX's own timeout, which is 100
_ADVICE = "so all workers stop. `ddpkit train --resume` goes on from the last checkpoint"


class Watchdog:
    """Rank 0 watches all the other ranks and relays a failure. They watch only rank 0."""

    def __init__(self, job: Job, peers: list[Peer]) -> None:
        self._job, self._peers = job, peers
        self._missed_heartbeats = dict.fromkeys(peers, 0)
        self._finished = {peer: threading.Event() for peer in peers}
        self._stopped = threading.Event()
        self._exiting = threading.Lock()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        for peer in peers:
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()

    def finish(self) -> None:
        """Wait until every worker has finished. JAX's own barrier would give up after 5 minutes."""
        if self._job.process_id != 0:
            self._peers[0].send(finished=True)
        for finished in self._finished.values():
            finished.wait()
        self._stopped.set()
        if self._job.process_id == 0:
            for peer in self._peers:
                peer.send(finished=True)

    def abort(self, reason: str, status: int, peer_status: int = WORKER_LOST) -> NoReturn:
        """Exit with `status`, and make the other workers exit with `peer_status`."""
        self._exiting.acquire()  # never released, because only the first failure is the cause
        for peer in self._peers:
            peer.send(error=reason, status=peer_status)
        if status != BAD_INPUT or self._job.local_id == 0:  # report bad input once on each machine
            print_error(reason)
        if self._job.process_id == 0:
            time.sleep(1)  # JAX would abort the other workers if their coordinator went first
        os._exit(status)  # a normal exit would wait for the lost worker

    def _listen(self, peer: Peer) -> None:
        while True:
            try:
                message = peer.receive()
            except EOFError:
                if self._stopped.is_set():
                    return
                self.abort(f"{peer.name} died, {_ADVICE}", WORKER_LOST)
            self._missed_heartbeats[peer] = 0
            if "error" in message:
                self.abort(message["error"], message["status"], message["status"])
            if "finished" in message:
                if self._job.process_id != 0:  # rank 0 says so only when all have finished
                    self._stopped.set()
                self._finished[peer].set()

    def _send_heartbeats(self) -> None:
        # Count heartbeats and not seconds, so that a pause of the whole job is not a failure.
        while not self._stopped.wait(1):
            for peer in self._peers:
                peer.send()
                self._missed_heartbeats[peer] += 1
                if self._missed_heartbeats[peer] > HEARTBEAT_TIMEOUT:
                    reason = f"{peer.name} has been silent for {HEARTBEAT_TIMEOUT} s, {_ADVICE}"
                    self.abort(reason, WORKER_LOST)


def print_error(reason: str) -> None:
    """Print an error with one write, so that the lines of several workers do not mix."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"\nError: {reason}\n" if sys.stderr.isatty() else f"Error: {reason}\n")
        sys.stderr.flush()
