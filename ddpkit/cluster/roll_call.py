"""Before JAX starts, every worker calls process 0, so that one who is missing can be named.

The roll call borrows the coordinator's port. Its lines stay open, for `watch.py`.
"""

import contextlib
import json
import selectors
import socket
import time
from typing import Any

from ddpkit.cluster.job import Job, is_loopback, listening_host, split_address
from ddpkit.errors import UsageError

_LONGEST_MESSAGE = 2**16


class Absent(TimeoutError):
    """A worker did not come to the roll call."""


class Line:
    """A connection to another worker, which carries one JSON object a line."""

    def __init__(self, connection: socket.socket, name: str = "") -> None:
        connection.settimeout(5)
        self.connection, self.name = connection, name
        self._unread = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # a broken line shows when it is read
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have come. Raises EOFError if the line is dead, or is not ours."""
        try:
            data = self.connection.recv(_LONGEST_MESSAGE)
            *whole, self._unread = (self._unread + data).split(b"\n")
            if not data or len(self._unread) > _LONGEST_MESSAGE:
                raise EOFError
            return [dict(json.loads(text)) for text in whole]
        except (OSError, ValueError, TypeError) as error:
            raise EOFError from error


def own_name(job: Job) -> str:
    """What messages call this process."""
    return f"worker {job.process_id} on {socket.gethostname()}"


def roll_call(job: Job) -> tuple[list[Line], str]:
    """Wait for everyone. Returns the open lines, and the address at which the others reach us."""
    return _answer(job) if job.process_id else _call(job)


def _call(job: Job) -> tuple[list[Line], str]:
    present: dict[int, Line] = {}
    try:
        with _listen(job) as server:
            _collect(server, job, present)
    except (Absent, UsageError) as error:
        for line in present.values():
            line.send(refused=str(error), absent=isinstance(error, Absent))
            line.connection.close()
        raise
    lines = list(present.values())
    address = min((line.connection.getsockname()[0] for line in lines), key=is_loopback)
    for line in lines:
        line.send(name=own_name(job), address=address)
    return lines, address


def _listen(job: Job) -> socket.socket:
    host, port = split_address(job.coordinator)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((listening_host(host), port), family=family, backlog=1024)
    except OSError as error:
        raise UsageError(
            f"worker 0 cannot listen at {job.coordinator} ({error.strerror.partition(' (')[0]}): "  # type: ignore[union-attr]
            "give a --coordinator with an address of its machine and a free port"
        ) from error


def _collect(server: socket.socket, job: Job, present: dict[int, Line]) -> None:
    deadline = time.monotonic() + job.timeout
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        while missing := [i for i in range(1, job.processes) if i not in present]:
            if time.monotonic() >= deadline:
                raise _never_arrived(missing, job)
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.fileobj is server:
                    line = Line(server.accept()[0])
                    selector.register(line, selectors.EVENT_READ, line)
                    continue
                try:
                    for hello in key.data.receive():
                        _admit(key.data, hello, job, present)
                        deadline = min(deadline, time.monotonic() + hello["seconds_left"])
                except (EOFError, KeyError):  # a stranger, or a worker that may yet come back
                    selector.unregister(key.data)
                    key.data.connection.close()
                    for number in [i for i, line in present.items() if line is key.data]:
                        del present[number]


def _admit(line: Line, hello: dict[str, Any], job: Job, present: dict[int, Line]) -> None:
    number, line.name = hello["process_id"], hello["name"]
    if hello["processes"] != job.processes:
        problem = f"{line.name} expects {hello['processes']} processes, worker 0 {job.processes}"
    elif number in present:
        problem = f"two processes say that they are worker {number}"
    else:
        present[number] = line
        return
    present[-1] = line  # so that it hears why
    raise UsageError(f"{problem}: give all the same --processes, and each its own --process-id")


def _answer(job: Job) -> tuple[list[Line], str]:
    deadline = time.monotonic() + job.timeout
    while True:
        try:
            line = Line(socket.create_connection(split_address(job.coordinator), timeout=2))
            break
        except OSError as error:
            if time.monotonic() >= deadline:
                raise _never_arrived([0], job, f" ({error.strerror or error})") from None
            time.sleep(0.1)
    left = deadline - time.monotonic()
    line.send(
        process_id=job.process_id, processes=job.processes, name=own_name(job), seconds_left=left
    )
    line.connection.settimeout(max(left, 0) + 5)  # worker 0 gives up first, and says who is missing
    try:
        while not (messages := line.receive()):
            pass
        reply = messages[0]
        if "refused" in reply:
            raise (Absent if reply["absent"] else UsageError)(reply["refused"])
        line.name, own = reply["name"], line.connection.getsockname()[0]
    except (EOFError, KeyError):
        raise Absent(
            f"worker 0 stopped, or another program holds {job.coordinator}: see worker 0's "
            "output, or use another port"
        ) from None
    line.connection.settimeout(5)
    return [line], reply["address"] if is_loopback(own) else own


def _never_arrived(missing: list[int], job: Job, cause: str = "") -> Absent:
    return Absent(
        f"{', '.join(f'worker {i}' for i in missing)} did not arrive at {job.coordinator} within "
        f"{job.timeout:g} s{cause}: check that all {job.processes} processes were started with "
        "that --coordinator and that no firewall blocks it, or raise --join-timeout"
    )
