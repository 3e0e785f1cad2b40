"""Arrays that are made or read a block of rows at a time, so that no process holds all of one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BLOCK = 2**20  # numbers, or one row if that has more


@dataclass(frozen=True)
class Streamed:
    """`blocks()` gives the rows in order. `np.asarray` joins them; `place` keeps shards."""

    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[np.ndarray]]
    dtype: Any = np.dtype(np.float32)  # noqa: RUF009 (a dtype never changes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole, start = np.empty(self.shape, dtype or self.dtype), 0
        for block in self.blocks():
            whole[start : start + len(block)] = block
            start += len(block)
        return whole


def row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Where each block of such an array starts and stops."""
    rows = max(1, BLOCK // max(1, math.prod(shape[1:])))
    return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def normals(seed: int | Sequence[int]) -> Callable[[tuple[int, ...], float], Streamed]:
    """`normal(shape, deviation)`: what one NumPy generator would draw, call after call."""
    shapes: list[tuple[int, ...]] = []
    states = {0: np.random.PCG64(seed).state}  # the generator's, at the start of each array

    def blocks(index: int, deviation: float) -> Iterator[np.ndarray]:
        for earlier in range(max(states), index):  # only drawing them shows where they end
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
