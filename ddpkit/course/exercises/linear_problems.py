"""Random problems for the linear layer of lessons 1 to 4, and their answers in plain NumPy."""

import numpy as np

from ddpkit.sharding import PyTree

INPUTS, OUTPUTS = 4, 3  # These differ from the lessons' sizes, which an answer must not assume.


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def parameters(*leading: int) -> dict[str, np.ndarray]:
    return {"w": normal(0, *leading, INPUTS, OUTPUTS), "b": normal(1, *leading, OUTPUTS)}


def points(*leading: int) -> tuple[np.ndarray, np.ndarray]:
    return normal(2, *leading, INPUTS), normal(3, *leading, OUTPUTS)


def errors(params: PyTree, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x @ params["w"] + params["b"] - y


def losses(params: PyTree, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (errors(params, x, y) ** 2).sum(axis=-1)


def gradients(params: PyTree, x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """The gradient of each point's loss, with the points' axes in front."""
    error = errors(params, x, y)
    return {"w": 2 * x[..., :, None] * error[..., None, :], "b": 2 * error}
