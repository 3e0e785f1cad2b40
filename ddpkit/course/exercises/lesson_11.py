"""Checkers for lesson 11: ZeRO."""

import jax
import numpy as np

from ddpkit.costs.traffic import traffic
from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import DATA_AXIS


def exercise_1(answer: Answer) -> None:
    """The ZeRO paper's formulas."""
    count = 7.5e9
    for n in (64, 4):
        for stage, each in enumerate([16, 4 + 12 / n, 2 + 14 / n, 16 / n]):
            float32 = count * [16, 8 + 8 / n, 4 + 12 / n, 16 / n][stage]
            mistakes = {"That is for float32: mixed precision holds 2 + 2 + 12 bytes.": float32}
            what = f"At stage {stage} on {n} devices the result"
            expect(answer(count, n, stage), count * each, what, mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    """Clipping by the norm of the whole gradient."""
    devices = find_devices()
    mapped = jax.pmap(lambda shard: answer(shard, 2.0), DATA_AXIS, devices=devices)
    shards = np.random.default_rng(0).standard_normal((len(devices), 16, 8), np.float32)
    own = np.linalg.norm(shards, axis=(1, 2), keepdims=True)
    mistakes = {
        "Each device clipped by its own shard's norm.": 2 * shards / own,
        "Norms do not add up: add their squares.": 2 * shards / own.sum(),
    }
    expect(mapped(shards), 2 * shards / np.linalg.norm(shards), mistakes=mistakes)
    small = shards / np.linalg.norm(shards)
    mistakes = {"A gradient below the limit was scaled up: leave it as it is.": 2 * small}
    expect(mapped(small), small, mistakes=mistakes)
    if (sent := traffic(mapped, shards).bytes_sent) > 4 * len(devices):
        raise Wrong(f"The result is right, but a device sends {sent:,} bytes: send one number.")


def exercise_3(answer: Answer) -> None:
    """Stage 1 with flat, padded shards."""
    devices = find_devices()
    n, rng = len(devices), np.random.default_rng(0)
    w, velocity = rng.standard_normal((2, 11, 13), np.float32)
    gradients = rng.standard_normal((n, 11, 13), np.float32)

    def copies(x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, gradients.shape)

    def shards(x: np.ndarray) -> np.ndarray:
        return np.pad(x.ravel(), (0, -x.size % n)).reshape(n, -1)

    def step(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        new = 0.9 * velocity + gradient
        return copies(w - 0.1 * new), shards(new)

    mapped = jax.pmap(answer, DATA_AXIS, devices=devices)
    arguments = copies(w), gradients, shards(velocity)
    mistakes = {"The devices' gradients were summed: average them.": step(gradients.sum(0))}
    what = "The pair (w, velocity), with a device axis first,"
    expect(mapped(*arguments), step(gradients.mean(0)), what, mistakes=mistakes)
    laps = traffic(mapped, *arguments).bytes_sent / ((n - 1) * shards(w)[0].nbytes)
    if laps > 2.1:
        raise Wrong(f"The step is right, but it sends {laps:.0f} laps: use lax.psum_scatter.")
