"""The alpha-beta model: a message of n bytes takes alpha + n * beta seconds.

Alpha is a link's latency, and beta is one over its bandwidth. An algorithm is a list of steps, and
a step lasts as long as its slowest message. All of it is modelled: nothing here is measured.

The model covers the five algorithms of `ddpkit.collectives`, and two more.

- "hierarchical": a reduce-scatter inside each machine, rings between them, an all-gather inside.
- "byteps": p machines and k spare servers share the summing, in 2p(p - 1)n * beta / (p² + kp - 2k)
  and two latencies, with a ring inside each machine. More than p servers gain nothing.

`ddpkit.costs.timeline.step_timeline` lays out a whole step, and `plots.timelines` draws it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpkit.errors import UsageError, either

ALGORITHMS = ("ring", "tree", "doubling", "halving", "server", "hierarchical", "byteps")


@dataclass(frozen=True)
class Link:
    """A connection with a `latency` in seconds, and a `bandwidth` in bytes a second each way."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        if not (self.latency >= 0 and self.bandwidth > 0):
            raise UsageError(
                f"{self} is invalid: use a latency of 0 or more seconds, and a bandwidth above 0"
            )

    def time(self, nbytes: float) -> float:
        """The seconds that one message takes."""
        return self.latency + nbytes / self.bandwidth


@dataclass(frozen=True)
class Cluster:
    """Machines of `machine_size` devices, which share their machine's one `between` link."""

    inside: Link
    between: Link
    machine_size: int

    def __post_init__(self) -> None:
        if self.machine_size < 1:
            raise UsageError(f"machine_size is {self.machine_size}: use 1 or more devices")


class Step(NamedTuple):
    """Messages of one size that travel at once along (sender, receiver) pairs, `repeats` times."""

    pairs: Sequence[tuple[int, int]]
    bytes: float
    repeats: int = 1


def all_reduce_time(
    algorithm: str, devices: int, nbytes: float, network: Link | Cluster, spare_servers: int = 0
) -> float:
    """Modelled seconds to all-reduce `nbytes`. Only "byteps" makes use of `spare_servers`."""
    cluster = network if isinstance(network, Cluster) else Cluster(network, network, 1)
    if spare_servers < 0 or (spare_servers and algorithm != "byteps"):
        raise UsageError(
            f'spare_servers is {spare_servers} for {algorithm!r}: use 0, or more with "byteps"'
        )
    if algorithm == "byteps":
        return _byteps_time(devices, nbytes, cluster, spare_servers)
    steps = all_reduce_steps(algorithm, devices, nbytes, cluster.machine_size)
    return sum(step.repeats * _step_time(step, cluster) for step in steps)


def crossover(
    devices: int, network: Link | Cluster, small: str = "tree", large: str = "ring"
) -> float:
    """The size in bytes up to which `small` is faster than `large`: 0 if never, inf if always."""

    def small_wins(nbytes: float) -> bool:
        times = [all_reduce_time(name, devices, nbytes, network) for name in (small, large)]
        return times[0] < times[1]

    low, high = 1.0, 1e15
    if not small_wins(low):
        return 0.0
    if small_wins(high):
        return math.inf
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if small_wins(middle) else (low, middle)
    return low


def all_reduce_steps(algorithm: str, p: int, nbytes: float, machine_size: int = 1) -> list[Step]:
    """The steps of an all-reduce over `p` devices, as `ddpkit.collectives` takes them."""
    _check(p, nbytes)
    distances = [2**level for level in range((p - 1).bit_length())]
    match algorithm:
        case "ring" | "psum":
            steps = [_rings([range(p)], nbytes)]
        case "tree":
            up = [Step([(i, i - d) for i in range(d, p, 2 * d)], nbytes) for d in distances]
            steps = _there_and_back(up)
        case "server":
            steps = _there_and_back([Step([(i, 0)], nbytes) for i in range(1, p)])
        case "doubling" | "halving":
            power_of_two = 2 ** (p.bit_length() - 1)
            swaps = {
                d: [(i, i ^ d) for i in range(power_of_two)] for d in distances if d < power_of_two
            }
            if algorithm == "doubling":
                steps = [Step(pairs, nbytes) for pairs in swaps.values()]
            else:
                steps = _there_and_back([Step(swaps[d], nbytes / (2 * d)) for d in swaps])
            steps = _there_and_back(
                [Step([(i, i - power_of_two) for i in range(power_of_two, p)], nbytes)], steps
            )
        case "hierarchical":  # reduce-scatter inside machines, all-reduce across, all-gather inside
            size = _devices_per_machine(p, machine_size)
            local = _rings([range(first, first + size) for first in range(0, p, size)], nbytes, 1)
            across = _rings([range(i, p, size) for i in range(size)], nbytes / size)
            steps = [local, across, local]
        case _:
            raise UsageError(f"there is no model of {algorithm!r}: use {either(ALGORITHMS)}")
    return [step for step in steps if step.pairs and step.repeats]


def _step_time(step: Step, cluster: Cluster) -> float:
    size = cluster.machine_size
    crossing = Counter(a // size for a, b in step.pairs if a // size != b // size)
    inside = cluster.inside.time(step.bytes) if crossing.total() < len(step.pairs) else 0.0
    between = cluster.between.time(step.bytes * max(crossing.values())) if crossing else 0.0
    return max(inside, between)


def _byteps_time(devices: int, nbytes: float, cluster: Cluster, spare_servers: int) -> float:
    """Jiang et al. (2020): the summing is spread over the p machines and k spare CPU servers."""
    _check(devices, nbytes)
    size = _devices_per_machine(devices, cluster.machine_size)
    inside = all_reduce_time("ring", size, nbytes, cluster.inside)
    p = devices // size
    if p == 1:
        return inside
    k = min(spare_servers, p)  # At k = p each machine sends its array once, which is the minimum.
    copies = 2 * p * (p - 1) / (p**2 + k * p - 2 * k)
    # A push and a pull cost two latencies.
    return inside + cluster.between.latency + cluster.between.time(copies * nbytes)


def _rings(rings: Sequence[range], nbytes: float, rounds: int = 2) -> Step:
    n = len(rings[0])
    pairs = [(ring[i], ring[(i + 1) % n]) for ring in rings for i in range(n)]
    return Step(pairs, nbytes / n, rounds * (n - 1))


def _there_and_back(there: list[Step], between: Sequence[Step] = ()) -> list[Step]:
    """The steps `there`, then `between`, then `there` in reverse order and direction."""
    back = [Step([(b, a) for a, b in step.pairs], step.bytes) for step in reversed(there)]
    return [*there, *between, *back]


def _devices_per_machine(devices: int, machine_size: int) -> int:
    if devices > machine_size and devices % machine_size:
        raise UsageError(
            f"{devices} devices do not fill machines of {machine_size}: use a multiple of that"
        )
    return min(devices, machine_size)


def _check(devices: int, nbytes: float) -> None:
    if not (isinstance(devices, int) and devices >= 1 and nbytes >= 0):
        raise UsageError(
            f"cannot model {nbytes!r} bytes on {devices!r} devices: use a size of 0 or more, and "
            "an int of 1 or more"
        )
