"""Checkers for lesson 7: a GPT."""

import jax
import numpy as np

from ddpkit.course.exercises.linear_problems import normal
from ddpkit.course.grading import Answer, expect
from ddpkit.devices import find_devices
from ddpkit.models.gpt import GPTConfig, param_shapes
from ddpkit.sharding import DATA_AXIS


def exercise_1(answer: Answer) -> None:
    for vocab, layers, width, context in [(11, 3, 8, 5), (65, 4, 128, 64)]:
        shapes = param_shapes(GPTConfig(vocab, layers, 1, width, context))
        right = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        mistakes = {
            "The table of tokens is counted twice: both ends share it.": right + vocab * width,
            "The table of positions is missing.": right - context * width,
            "The scale of the final normalisation is missing.": right - width,
            "The normalisations' scales are missing.": right - (2 * layers + 1) * width,
            "`qkv` is three times as wide as `project`.": right - 2 * layers * width**2,
        }
        got = answer(vocab, layers, width, context)
        expect(got, right, "The count", mistakes=mistakes, tolerance=0)


def exercise_2(answer: Answer) -> None:
    logits = np.array([0.5, 2.0, -1.0, 1.5, -0.5, 1.0], np.float32)
    for temperature, k in [(0.5, 3), (2.0, 5), (1.0, 1)]:
        kept, scaled = logits >= np.sort(logits)[-k], logits / temperature
        mistakes = {
            "The probabilities do not add up to 1: cut before the softmax, not after.": (
                kept * _softmax(scaled)
            ),
            "A logit of 0 still has a probability: use minus infinity.": _softmax(kept * scaled),
            "Divide the logits by the temperature.": _softmax(logits * temperature, kept),
            "The temperature has no effect.": _softmax(logits, kept),
            "One token too few is kept.": _softmax(scaled, logits >= np.sort(logits)[1 - k]),
        }
        got = answer(logits.copy(), temperature, k)
        expect(got, _softmax(scaled, kept), "The probability", mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    devices = find_devices()
    n, each, features = len(devices), 3, 4
    q, k, v = (normal(seed, n * each, features) for seed in range(3))
    rows, columns = np.ogrid[: n * each, : n * each]

    def attended(visible: np.ndarray, divisor: float = features**0.5) -> np.ndarray:
        return (_softmax(q @ k.T / divisor, visible) @ v).reshape(n, each, features)

    past = columns <= rows
    mistakes = {
        "Each device looks only at its own tokens: gather the keys and values.": attended(
            past & (rows // each == columns // each)
        ),
        "Every device masks as if it held the first tokens: add its offset.": attended(
            columns <= rows % each
        ),
        "Tokens can see the future: mask the later positions.": attended(past | ~past),
        "The scores are not divided by the square root of the features.": attended(past, 1),
    }
    run = jax.pmap(answer, DATA_AXIS, devices=devices)
    got = run(*(x.reshape(n, each, features) for x in (q, k, v)))
    expect(got, attended(past), mistakes=mistakes)


def _softmax(scores: np.ndarray, kept: np.ndarray | bool = True) -> np.ndarray:
    powers = kept * np.exp(scores)
    return powers / powers.sum(axis=-1, keepdims=True)
