"""Start a Dask cluster on this machine, or join one that is running."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ddpkit.actors.common import require_count
from ddpkit.errors import UsageError

try:
    import dask.config
    from distributed import Client, LocalCluster
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ddpkit.actors needs Dask, which is an optional extra: run "
        '`pip install ".[actors]"` in your clone of ddpkit, or `pip install distributed`',
        name=error.name,
    ) from error

LOOPBACK = "127.0.0.1"
# Otherwise each worker would claim most of the GPU's memory with its first JAX operation.
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
LOCAL_SETTINGS = {
    "distributed.worker.multiprocessing-method": "spawn",  # forking JAX can deadlock
    "distributed.worker.profile.enabled": False,
    # Dask opens an HTTP port even without a dashboard. With no routes it serves no data.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


def connect(workers: int | None = None, *, address: str | None = None, timeout: int = 30) -> Client:
    """A Dask client. Use it in a `with` block, or call its `close` when done.

    Without `address`, this starts `workers` processes (2 by default) that use only the CPU and
    listen only on loopback; closing the client stops them. With a scheduler's `address`, it waits
    `timeout` seconds for that scheduler and for `workers` (1 by default) to have joined it;
    closing the client leaves that cluster running.
    """
    if workers is not None:
        require_count("workers", workers)
    if address is None:
        return _LocalClient(workers or 2)
    return _connect_to_scheduler(address, workers or 1, timeout)


class _LocalClient(Client):
    """A client whose `close` also stops its cluster and deletes the cluster's scratch folder."""

    def __init__(self, workers: int) -> None:
        self._owned = ExitStack()
        with ExitStack() as stack:  # undoes a start that fails half-way
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ddpkit-actors-"))
            cluster = stack.enter_context(_local_cluster(workers, scratch))
            super().__init__(cluster)
            self._owned = stack.pop_all()

    def close(self, *args: Any, **kwargs: Any) -> None:
        with self._owned:
            super().close(*args, **kwargs)


def _local_cluster(workers: int, scratch: str) -> LocalCluster:
    # A spawned process imports the user's script before Dask applies `env`, so the first workers
    # also inherit CPU_ONLY from here. `env` covers those that Dask starts to replace dead ones.
    with dask.config.set(LOCAL_SETTINGS, temporary_directory=scratch), _environment(CPU_ONLY):
        try:
            return LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                processes=True,
                host=LOOPBACK,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},  # Dask's HTTP port
                local_directory=scratch,
                env=CPU_ONLY,
                silence_logs=logging.CRITICAL,  # a task's error reaches the caller as an exception
            )
        except RuntimeError as error:
            error.add_note(
                "Each worker imports your script again: is the code that calls `connect` under "
                '`if __name__ == "__main__":`?'
            )
            raise


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and afterwards restore all of them, also those that Dask set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _connect_to_scheduler(address: str, workers: int, timeout: int) -> Client:
    try:
        client = Client(address, timeout=timeout)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"no Dask scheduler answered at {address!r} ({error}): give the address that "
            f"`dask scheduler` prints, as in tcp://{LOOPBACK}:8786"
        ) from error
    try:
        client.wait_for_workers(workers, timeout=timeout)
    except TimeoutError:
        found = len(client.nthreads())
        client.close()
        raise UsageError(
            f"the scheduler at {address!r} has {found} of the {workers} workers needed after "
            f"{timeout} s: start more with `dask worker`"
        ) from None
    return client
