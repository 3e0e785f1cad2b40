"""Checkers for lesson 8: what communication costs."""

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from ddpkit.costs.network import Link, crossover
from ddpkit.costs.traffic import traffic
from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import DATA_AXIS, make_mesh


def exercise_1(answer: Answer) -> None:
    """The size at which the ring catches up with recursive doubling."""
    for p, link in [(8, Link(2e-5, 1e9)), (1024, Link(5e-6, 2.5e10))]:
        size = crossover(p, link, "doubling", "ring")
        mistakes = {
            "That is the tree's: doubling takes lg p steps, not 2 lg p.": crossover(p, link),
            "Beta is one over the bandwidth, not the bandwidth.": size / link.bandwidth**2,
        }
        got = answer(p, link.latency, link.bandwidth)
        expect(got, size, f"On {p} devices the size", mistakes=mistakes, tolerance=1e-3)


def exercise_2(answer: Answer) -> None:
    """A mean that travels as float16, neither overflowing nor underflowing."""
    devices = find_devices()
    mapped = jax.pmap(answer, axis_name=DATA_AXIS, devices=devices)
    rng = np.random.default_rng(0)
    x = rng.uniform(0.6, 1, (len(devices), 4096)).astype(np.float32)
    x[0] /= 4  # so that each device's own largest value is the wrong scale
    got = mapped(x)
    if got.dtype != np.float32:
        raise Wrong(f"The result is {got.dtype}: convert it back to float32.")
    mean = np.broadcast_to(x.mean(0), x.shape)
    own = np.abs(x).max(1, keepdims=True)
    mistakes = {"Each device used its own scale: agree on one.": (x / own).mean(0) * own}
    expect(got, mean, "The mean", mistakes=mistakes, tolerance=5e-3)
    if traffic(mapped, x).bytes_sent > 1.1 * (len(x) - 1) / len(x) * x[0].nbytes:
        raise Wrong("The mean is right, but the array still travels as float32.")
    for scale, fault in [(1e6, "overflow"), (-1e-9, "underflow")]:
        if not np.allclose(np.asarray(mapped(x * np.float32(scale))) / scale, mean, rtol=1e-2):
            raise Wrong(
                f"Values near {scale:g} {fault}: scale by the largest absolute value first."
            )
    if np.asarray(mapped(0 * x)).any():
        raise Wrong("A gradient of zeros becomes NaN: do not divide by a scale of zero.")


def exercise_3(answer: Answer) -> None:
    """An all-reduce in two levels, which sends little between machines."""
    devices = find_devices()
    machines = 2 if len(devices) >= 4 else 1
    size = len(devices) // machines
    mesh = make_mesh(devices[: machines * size], between=machines, inside=size)
    x = np.random.default_rng(0).normal(size=(machines, size, 24 * size)).astype(np.float32)
    spec = P("between", "inside")
    mapped = jax.jit(
        jax.shard_map(
            lambda x: answer(x[0, 0])[None, None], mesh=mesh, in_specs=spec, out_specs=spec
        )
    )
    one_machine = np.broadcast_to(x.sum(1, keepdims=True), x.shape)
    mistakes = {'Each machine has only its own sum: add them along "between".': one_machine}
    what = "The result, with the mesh's two axes first,"
    expect(mapped(x), np.broadcast_to(x.sum((0, 1)), x.shape), what, mistakes=mistakes)
    messages = [message for step in traffic(mapped, x).steps() for message in step]
    leaving = sum(m.bytes for m in messages if m.sender < size <= m.receiver) / x[0, 0].nbytes
    if leaving > 1:
        raise Wrong(
            f"The sum is right, but {leaving:.3g} times the array leaves each of two machines, "
            "where once is enough: let each device take a different part across."
        )
