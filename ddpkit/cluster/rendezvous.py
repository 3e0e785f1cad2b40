"""The rendezvous before `jax.distributed.initialize`: every worker connects to rank 0.

When JAX's own rendezvous times out, it aborts the process without naming the missing rank. So
rank 0 first listens on the coordinator's port itself. The connections stay open for `watch.py`.
"""

import contextlib
import json
import socket
import time
from typing import Any

from ddpkit.cluster.job import Job, is_loopback, listening_host, split_address
from ddpkit.errors import UsageError

_MAX_MESSAGE_BYTES = 2**20
_REPLY_SECONDS = 10  # the time allowed for a message that the other side sends at once


class MissingWorker(TimeoutError):
    """A worker did not arrive at the rendezvous."""


class Peer:
    """The connection to another worker. Each message is a JSON object on a line of its own."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.name = connection, ""
        self._reader = connection.makefile("rb")

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` is what reports a broken connection
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """The next message. Raises EOFError if none comes, or if another program is talking."""
        try:
            self.connection.settimeout(timeout)
            return dict(json.loads(self._reader.readline(_MAX_MESSAGE_BYTES)))
        except (OSError, ValueError, TypeError) as error:
            raise EOFError from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # this wakes a thread that is in `receive`
        self._reader.close()
        self.connection.close()


def rendezvous(job: Job) -> tuple[list[Peer], str]:
    """Wait for all ranks. Returns this worker's peers, and the address at which they reach it."""
    deadline = time.monotonic() + job.timeout
    return _connect(job, deadline) if job.process_id else _accept_all(job, deadline)


def _accept_all(job: Job, deadline: float) -> tuple[list[Peer], str]:
    peers: list[Peer] = []
    missing = set(range(1, job.processes))
    try:
        with _listen(job) as server:
            while missing:
                server.settimeout(max(deadline - time.monotonic(), 0.01))
                try:
                    peer = Peer(server.accept()[0])
                except TimeoutError:
                    raise _did_not_arrive(sorted(missing), job) from None
                try:
                    hello = peer.receive(_REPLY_SECONDS)
                    peer.name, rank, world_size = hello["name"], hello["rank"], hello["world_size"]
                except (EOFError, KeyError):  # some other program has connected to this port
                    peer.close()
                    continue
                peers.append(peer)
                if world_size != job.processes:
                    raise _conflict(f"{peer.name} expects {world_size} processes", job)
                if rank not in missing:
                    raise _conflict(f"two processes say that they are worker {rank}", job)
                missing.remove(rank)
                deadline = min(deadline, time.monotonic() + hello["seconds_left"])
    except (MissingWorker, UsageError) as error:
        for peer in peers:
            peer.send(error=str(error), missing=isinstance(error, MissingWorker))
            peer.close()
        raise
    # If any worker is on another machine, the workers on this one must not listen on loopback.
    address = min((peer.connection.getsockname()[0] for peer in peers), key=is_loopback)
    for peer in peers:
        peer.send(name=job.worker_name, address=address)
    return peers, address


def _listen(job: Job) -> socket.socket:
    host, port = split_address(job.coordinator)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((listening_host(host), port), family=family, backlog=1024)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UsageError(
            f"worker 0 cannot listen at {job.coordinator} ({cause}): give a --coordinator with an "
            "address of its machine and a free port"
        ) from error


def _connect(job: Job, deadline: float) -> tuple[list[Peer], str]:
    while True:
        try:
            leader = Peer(socket.create_connection(split_address(job.coordinator), timeout=2))
            break
        except OSError as error:
            if time.monotonic() >= deadline:
                raise _did_not_arrive([0], job, f" ({error.strerror or error})") from None
            time.sleep(0.1)
    # Rank 0 gives up at the earliest deadline of any worker, and tells all who is missing.
    left = max(deadline - time.monotonic(), 0)
    leader.send(
        name=job.worker_name, rank=job.process_id, world_size=job.processes, seconds_left=left
    )
    try:
        reply = leader.receive(left + _REPLY_SECONDS)
        if "error" in reply:
            leader.close()
            raise (MissingWorker if reply["missing"] else UsageError)(reply["error"])
        leader.name, address = reply["name"], leader.connection.getsockname()[0]
        return [leader], reply["address"] if is_loopback(address) else address
    except (EOFError, KeyError):
        leader.close()
        raise MissingWorker(
            f"worker 0 stopped, or another program holds {job.coordinator}: see worker 0's "
            "output, or use another port"
        ) from None


def _conflict(problem: str, job: Job) -> UsageError:
    return UsageError(
        f"{problem}: give every worker --processes {job.processes}, as worker 0 has, and a "
        "--process-id of its own"
    )


def _did_not_arrive(ranks: list[int], job: Job, cause: str = "") -> MissingWorker:
    return MissingWorker(
        f"{', '.join(f'worker {rank}' for rank in ranks)} did not arrive at {job.coordinator} "
        f"within {job.timeout:g} s{cause}: check that all {job.processes} processes were started "
        "with that --coordinator and that no firewall blocks it, or raise --join-timeout"
    )
