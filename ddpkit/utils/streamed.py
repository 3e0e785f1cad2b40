"""Lazy arrays, made or read a block of rows at a time, so that no process holds a full array."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BLOCK = 2**20  # elements in a block, unless a single row has more


@dataclass(frozen=True)
class Streamed:
    """`blocks()` yields the rows in order. `np.asarray` keeps all; `place` keeps local shards."""

    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[np.ndarray]]
    dtype: Any = np.dtype(np.float32)  # noqa: RUF009 (a dtype never changes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        full, start = np.empty(self.shape, dtype or self.dtype), 0
        for block in self.blocks():
            full[start : start + len(block)] = block
            start += len(block)
        return full


def row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The start and stop row of each block of an array with this shape."""
    rows = max(1, BLOCK // max(1, math.prod(shape[1:])))
    return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def normals(seed: int | Sequence[int]) -> Callable[[tuple[int, ...], float], Streamed]:
    """A function `normal(shape, deviation)` that makes lazy arrays of normal random numbers.

    In whatever order they are read, they hold what one NumPy generator would draw, call after call.
    """
    shapes: list[tuple[int, ...]] = []
    states = {0: np.random.PCG64(seed).state}  # the generator's state before each array

    def blocks(index: int, deviation: float) -> Iterator[np.ndarray]:
        for earlier in range(max(states), index):  # Drawing them advances the state to this array.
            for _ in blocks(earlier, 1):
                pass
        rng, shape = np.random.default_rng(), shapes[index]
        rng.bit_generator.state = states[index]
        for start, stop in row_ranges(shape):
            yield deviation * rng.standard_normal((stop - start, *shape[1:]), np.float32)
        states[index + 1] = rng.bit_generator.state

    def normal(shape: tuple[int, ...], deviation: float) -> Streamed:
        index = len(shapes)
        shapes.append(shape)
        return Streamed(shape, lambda: blocks(index, deviation))

    return normal
