"""How each array is cut over a mesh, and padded where the cuts are uneven."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.sharding import PyTree, leaf_name


class Cut(NamedTuple):
    """One axis of an array, cut into consecutive pieces: one for each device along a mesh axis."""

    axis: int
    mesh_axis: str
    sizes: tuple[int, ...]

    @classmethod
    def evenly(cls, axis: int, mesh_axis: str, length: int, count: int) -> "Cut":
        """Equal pieces; the last ones come up short if `count` does not divide `length`."""
        size = -(-length // count)
        return cls(
            axis, mesh_axis, tuple(max(0, min(size, length - i * size)) for i in range(count))
        )

    def runs(self) -> Iterator[tuple[int, int]]:
        """Each stretch of real rows, as its length and that of the padding after it."""
        rows = padding = 0
        for size in self.sizes:
            if padding and size:
                yield rows, padding
                rows = padding = 0
            rows, padding = rows + size, padding + max(self.sizes) - size
        yield rows, padding


@dataclass(frozen=True)
class Layout:
    """An array's shape and cuts. Devices hold equal blocks, so short pieces end in zeros."""

    shape: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()

    @property
    def spec(self) -> P:
        """The layout as JAX writes it."""
        names = {cut.axis: cut.mesh_axis for cut in self.cuts}
        return P(*(names.get(axis) for axis in range(max(names, default=-1) + 1)))

    @property
    def padded_shape(self) -> tuple[int, ...]:
        lengths = {cut.axis: max(cut.sizes) * len(cut.sizes) for cut in self.cuts}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.shape))

    def pad(self, x: Any) -> Any:
        """From `shape` to `padded_shape`."""
        xp = np if isinstance(x, np.ndarray) else jnp
        for cut in self._uneven():
            parts, start = [], 0
            for rows, padding in cut.runs():
                widths = [(0, padding * (axis == cut.axis)) for axis in range(x.ndim)]
                parts.append(xp.pad(_rows(x, cut.axis, start, rows), widths))
                start += rows
            x = xp.concatenate(parts, cut.axis)
        return x

    def unpad(self, x: Any) -> Any:
        """From `padded_shape` to `shape`."""
        xp = np if isinstance(x, np.ndarray) else jnp
        for cut in self._uneven():
            runs = list(cut.runs())
            starts = itertools.accumulate(map(sum, runs), initial=0)
            parts = [
                _rows(x, cut.axis, at, rows) for at, (rows, _) in zip(starts, runs, strict=False)
            ]
            x = xp.concatenate(parts, cut.axis)
        return x

    def sideways(self, change: Callable[[Any], Any], x: Any, mesh: Mesh) -> Any:
        """Apply `pad` or `unpad` under `jit`, without giving any device the whole array.

        Padding in the middle, as after a short stage, moves rows between devices, and the compiler
        would gather them all. So the array is cut along another axis meanwhile.
        """
        gapped = [cut for cut in self.cuts if len(list(cut.runs())) > 1]
        free = [axis for axis in range(x.ndim) if all(cut.axis != axis for cut in self.cuts)]
        if not (gapped and free):
            return change(x)
        axis = max(free, key=self.shape.__getitem__)
        cuts = tuple(cut._replace(axis=axis) if cut is gapped[0] else cut for cut in self.cuts)
        turned = NamedSharding(mesh, replace(self, cuts=cuts).spec)
        return lax.with_sharding_constraint(change(lax.with_sharding_constraint(x, turned)), turned)

    def _uneven(self) -> list[Cut]:
        return [cut for cut in self.cuts if len(set(cut.sizes)) > 1]


@dataclass(frozen=True)
class Layouts:
    """The layout of each parameter by name, which also serves whatever mirrors the parameters."""

    by_name: tuple[tuple[str, Layout], ...] = ()

    def map(self, fn: Callable[[Layout, Any], Any], tree: PyTree) -> PyTree:
        """Apply `fn(layout, leaf)` to parameters, gradients or an optimizer's state.

        Adam's "0/mu/blocks/up" takes the layout of "blocks/up", since it ends in that name and has
        that shape. A leaf that mirrors no parameter, such as a step count, is not cut.
        """
        known = dict(self.by_name)

        def visit(path: Any, leaf: Any) -> Any:
            for start in range(len(path) + 1):
                layout = known.get(leaf_name(path[start:]))
                if layout and leaf.shape in (layout.shape, layout.padded_shape):
                    return fn(layout, leaf)
            return fn(Layout(leaf.shape), leaf)

        return jax.tree.map_with_path(visit, tree)

    def specs(self, tree: PyTree) -> PyTree:
        """The `PartitionSpec` of each leaf."""
        return self.map(lambda layout, _: layout.spec, tree)

    def unpad(self, tree: PyTree) -> PyTree:
        """Each leaf in its true shape."""
        return self.map(Layout.unpad, tree)


def _rows(x: Any, axis: int, start: int, count: int) -> Any:
    return x[(slice(None),) * axis + (slice(start, start + count),)]
