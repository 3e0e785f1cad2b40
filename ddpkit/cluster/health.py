"""Check that devices can communicate, with one small all-reduce under a time limit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.devices import Device
from ddpkit.sharding import DATA_AXIS, make_mesh, put

T = TypeVar("T")

FIRST_COLLECTIVE_SECONDS = 120.0


class Unhealthy(ConnectionError):
    """A collective timed out, or gave a wrong result."""


def within(seconds: float, what: str, work: Callable[[], T]) -> T:
    """The result of `work`. After `seconds` this raises `Unhealthy`, and `work` keeps running."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # a thread pool would block the exit
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise Unhealthy(f"{what} did not finish within {seconds:g} s")
    return outcome.result()


def check_all_reduce(devices: Sequence[Device], seconds: float) -> None:
    """Sum a different number from each device, and check the result on every local device."""
    n = len(devices)
    what = f"an all-reduce over {n} devices"
    for got in within(seconds, what, lambda: _all_reduce(devices)):
        if (got != n * (n + 1) // 2).any():
            raise Unhealthy(f"{what} gave the wrong sum")


def require_working_collectives(devices: Sequence[Device]) -> None:
    """Fail with advice before a long run starts, if its first collective would hang."""
    if len(devices) == 1 or (devices[0].platform == "cpu" and jax.process_count() == 1):
        return
    try:
        check_all_reduce(devices, FIRST_COLLECTIVE_SECONDS)
    except Unhealthy as error:
        raise Unhealthy(
            f"{error}. {remedies(devices)[0]} `ddpkit doctor`, started the same way, says more."
        ) from None


def remedies(devices: Sequence[Device]) -> list[str]:
    """The usual remedies for a failed all-reduce on these devices, the likeliest first."""
    found = []
    if jax.process_count() > 1:
        found.append(
            "Let the machines reach each other on all TCP ports, not only the coordinator's."
        )
        found.append("Run the same command, with the same version of JAX, in every process.")
    if devices[0].platform == "gpu":
        found += [
            "Try NCCL_P2P_DISABLE=1: if that cures it, turn off ACS or the IOMMU in the BIOS.",
            "In a container, give more shared memory (docker run --shm-size=1g).",
            "Between machines, name the network with NCCL_SOCKET_IFNAME, or try NCCL_IB_DISABLE=1.",
            "Set NCCL_DEBUG=INFO to see where NCCL stops.",
        ]
    return [*found, "Stop other programs that keep the devices busy, or ask for fewer --devices."]


def _all_reduce(devices: Sequence[Device]) -> list[np.ndarray]:
    mesh = make_mesh(devices)
    numbers = np.arange(1, len(devices) + 1, dtype=np.int32).repeat(2**16)
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, DATA_AXIS), mesh=mesh, in_specs=P(DATA_AXIS), out_specs=P()
    )
    total = jax.jit(summed)(put(numbers, NamedSharding(mesh, P(DATA_AXIS))))
    return [np.asarray(shard.data) for shard in total.addressable_shards]
