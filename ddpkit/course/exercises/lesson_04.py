"""Checkers for lesson 4: linear regression on many devices. Each answer runs under pmap."""

import jax
import numpy as np

from ddpkit.course.exercises.linear_problems import gradients, normal, parameters, points
from ddpkit.course.grading import Answer, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import DATA_AXIS, PyTree, replicate


def exercise_1(answer: Answer) -> None:
    devices = find_devices()
    n = len(devices)
    xs = normal(0, n, 5, 3) + np.arange(n * 3, dtype=np.float32).reshape(n, 1, 3)
    mean = xs.mean(axis=(0, 1))
    mistakes = {
        "Each device subtracted its own mean: they have to talk.": xs - xs.mean(1, keepdims=True),
        "The devices' means were summed: use pmean.": xs - n * mean,
        "pmean averages over devices only: average over the points too.": xs - xs.mean(axis=0),
        "Each column needs its own mean: average over axis 0 only.": xs - xs.mean(),
    }
    expect(jax.pmap(answer, DATA_AXIS, devices=devices)(xs), xs - mean, mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    devices = find_devices()
    n = len(devices)
    start, (xs, ys) = parameters(), points(n, 5)

    def alone(xs: np.ndarray, ys: np.ndarray, steps: int) -> PyTree:
        params = start
        for _ in range(steps):
            grads = gradients(params, xs, ys)
            params = {name: params[name] - 0.1 * grads[name].mean(axis=0) for name in params}
        return params

    def apart(steps: int) -> PyTree:
        replicas = [alone(x, y, steps) for x, y in zip(xs, ys, strict=True)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *replicas)

    def averaged(steps: int) -> PyTree:
        return _on_each(jax.tree.map(lambda leaf: leaf.mean(axis=0), apart(steps)), n)

    mistakes = {
        "The replicas still differ: average the parameters at the end.": apart(3),
        "The devices talked at every step: average only once, after the last.": _on_each(
            alone(np.concatenate(xs), np.concatenate(ys), 3), n
        ),
        "It took one step, where `steps` was 3.": averaged(1),
    }
    run = jax.pmap(lambda *args: answer(*args, 0.1, 3), DATA_AXIS, devices=devices)
    expect(run(replicate(start, devices), xs, ys), averaged(3), mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    devices = find_devices()
    n = len(devices)
    params, (xs, ys) = parameters(), points(n, 5)
    each = gradients(params, xs, ys)
    run = jax.pmap(answer, DATA_AXIS, devices=devices)

    def weighted(weights: np.ndarray) -> PyTree:
        return _on_each(jax.tree.map(lambda leaf: np.tensordot(weights, leaf, 2), each), n)

    weights = np.ones((n, 5), np.float32)
    weights[-1, 1:] = 0
    mistakes = {
        "The padding counts like real points: multiply each loss by its weight.": weighted(
            np.ones_like(weights) / weights.size
        ),
        "It is divided by the number of rows, padding included: divide by the total weight.": (
            weighted(weights / weights.size)
        ),
        "That is the mean of the devices' means, so a nearly empty device counts too much.": (
            weighted(weights / weights.sum(axis=1, keepdims=True) / n)
        ),
    }
    got = run(replicate(params, devices), xs, ys, weights)
    expect(got, weighted(weights / weights.sum()), "The gradient", mistakes=mistakes)
    if n > 1:
        weights[-1] = 0
        got = run(replicate(params, devices), xs, ys, weights)
        expect(
            got, weighted(weights / weights.sum()), "With only padding on a device, the gradient"
        )


def _on_each(tree: PyTree, n: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.stack([leaf] * n), tree)
