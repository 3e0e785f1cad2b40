"""How each array is sharded over a mesh, and padded where the shards would be uneven."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.errors import UsageError
from ddpkit.sharding import PyTree, leaf_name, named_leaves


class Cut(NamedTuple):
    """The sharding of one array axis: device i along `mesh_axis` holds the next `sizes[i]` rows."""

    axis: int
    mesh_axis: str
    sizes: tuple[int, ...]

    @classmethod
    def evenly(cls, axis: int, mesh_axis: str, length: int, count: int) -> "Cut":
        """Shards of `length / count` rows, rounded up. The last ones may have fewer rows."""
        size = -(-length // count)
        sizes = tuple(max(0, min(size, length - i * size)) for i in range(count))
        return cls(axis, mesh_axis, sizes)

    def segments(self) -> Iterator[tuple[int, int]]:
        """Each unbroken run of real rows, as its length and the length of the padding after it."""
        rows = padding = 0
        for size in self.sizes:
            if padding and size:
                yield rows, padding
                rows = padding = 0
            rows, padding = rows + size, padding + max(self.sizes) - size
        yield rows, padding

    def pad(self, x: Any) -> Any:
        """Fill the short shards up with zeros, because JAX needs equal shards on all devices."""
        if len(set(self.sizes)) == 1:
            return x
        xp, parts, start = np if isinstance(x, np.ndarray) else jnp, [], 0
        for rows, padding in self.segments():
            widths = [(0, padding * (axis == self.axis)) for axis in range(x.ndim)]
            parts.append(xp.pad(self._rows(x, start, rows), widths))
            start += rows
        return xp.concatenate(parts, self.axis)

    def unpad(self, x: Any) -> Any:
        """Remove the padding, if `x` has it."""
        if x.shape[self.axis] == sum(self.sizes):
            return x
        xp, parts, start = np if isinstance(x, np.ndarray) else jnp, [], 0
        for rows, padding in self.segments():
            parts.append(self._rows(x, start, rows))
            start += rows + padding
        return xp.concatenate(parts, self.axis)

    def _rows(self, x: Any, start: int, count: int) -> Any:
        return x[(slice(None),) * self.axis + (slice(start, start + count),)]


@dataclass(frozen=True)
class Layout:
    """An array's true shape and its sharding. It is replicated along a mesh axis with no cut."""

    shape: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()

    @property
    def spec(self) -> P:
        """The sharding as a `PartitionSpec`."""
        names = {cut.axis: cut.mesh_axis for cut in self.cuts}
        return P(*(names.get(axis) for axis in range(max(names, default=-1) + 1)))

    @property
    def padded_shape(self) -> tuple[int, ...]:
        lengths = {cut.axis: max(cut.sizes) * len(cut.sizes) for cut in self.cuts}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.shape))

    def cut_along(self, mesh_axis: str) -> Cut | None:
        """How the array is sharded along `mesh_axis`, or None if it is replicated there."""
        return next((cut for cut in self.cuts if cut.mesh_axis == mesh_axis), None)

    def with_cut(self, cut: Cut, name: str) -> "Layout":
        if any(other.axis == cut.axis for other in self.cuts):
            raise UsageError(
                f"two techniques shard axis {cut.axis} of {name}: let the one along "
                f"{cut.mesh_axis} choose an axis that is not in `taken`"
            )
        return replace(self, cuts=(*self.cuts, cut))

    def without(self, mesh_axes: Collection[str]) -> "Layout":
        """The layout after an all-gather along these mesh axes."""
        return replace(self, cuts=tuple(c for c in self.cuts if c.mesh_axis not in mesh_axes))

    def one_layer(self) -> "Layout":
        """The layout of one layer of a stacked parameter."""
        cuts = tuple(cut._replace(axis=cut.axis - 1) for cut in self.cuts if cut.axis)
        return Layout(self.shape[1:], cuts)

    def pad(self, x: Any) -> Any:
        """From `shape` to `padded_shape`."""
        return functools.reduce(lambda x, cut: cut.pad(x), self.cuts, x)

    def unpad(self, x: Any) -> Any:
        """From `padded_shape` to `shape`."""
        return functools.reduce(lambda x, cut: cut.unpad(x), self.cuts, x)

    def constrain(self, x: Any, mesh: Mesh) -> Any:
        """Under `jit`: `x`, padded and sharded as this layout says."""
        padded = self.without_gathering(self.pad, x, mesh)
        return lax.with_sharding_constraint(padded, NamedSharding(mesh, self.spec))

    def without_gathering(self, change: Callable[[Any], Any], x: Any, mesh: Mesh) -> Any:
        """Apply `pad` or `unpad` under `jit`, without giving any device the full array.

        Padding in the middle, as after a short pipeline stage, moves rows between devices, and the
        compiler would all-gather them. So the array is sharded along another axis in the meantime.
        """
        with_gaps = [cut for cut in self.cuts if len(list(cut.segments())) > 1]
        free = [axis for axis in range(x.ndim) if all(cut.axis != axis for cut in self.cuts)]
        if not (with_gaps and free):
            return change(x)
        axis = max(free, key=self.shape.__getitem__)
        cuts = tuple(cut._replace(axis=axis) if cut is with_gaps[0] else cut for cut in self.cuts)
        moved = NamedSharding(mesh, replace(self, cuts=cuts).spec)
        return lax.with_sharding_constraint(change(lax.with_sharding_constraint(x, moved)), moved)

    def matches(self, shape: tuple[int, ...]) -> bool:
        """Whether `shape` is this array's, with or without the padding of each axis."""
        lengths = zip(shape, self.shape, self.padded_shape, strict=False)
        return len(shape) == len(self.shape) and all(n in either for n, *either in lengths)


@dataclass(frozen=True)
class Layouts:
    """The layout of each parameter by name. Gradients and optimizer state use the same layouts."""

    by_name: tuple[tuple[str, Layout], ...] = ()
    opt_state_overrides: tuple[tuple[str, Layout], ...] = ()  # See `with_optimizer_state`.

    @property
    def any_sharded(self) -> bool:
        return any(layout.cuts for _, layout in self.by_name)

    @property
    def any_padded(self) -> bool:
        return any(layout.shape != layout.padded_shape for _, layout in self.by_name)

    def map(self, fn: Callable[[Layout, Any], Any], tree: PyTree) -> PyTree:
        """Apply `fn(layout, leaf)` to parameters, gradients or an optimizer state.

        Adam's "0/mu/blocks/up" takes the layout of "blocks/up", since it ends in that name and has
        that shape. A leaf that mirrors no parameter, such as a step count, is replicated.
        """
        known = dict(self.opt_state_overrides + self.by_name)

        def visit(path: Any, leaf: Any) -> Any:
            for start in range(len(path) + 1):
                layout = known.get(leaf_name(path[start:]))
                if layout and layout.matches(leaf.shape):
                    return fn(layout, leaf)
            return fn(Layout(leaf.shape), leaf)

        return jax.tree.map_with_path(visit, tree)

    def with_optimizer_state(self, opt_state: PyTree) -> "Layouts":
        """These layouts, with a record of the optimizer state's unpadded shapes.

        One of its leaves may happen to have a parameter's padded shape, and must not be unpadded.
        """
        found = self.map(lambda layout, x: layout.shape != x.shape and Layout(x.shape), opt_state)
        overrides = tuple((name, layout) for name, layout in named_leaves(found).items() if layout)
        return replace(self, opt_state_overrides=overrides)

    def like(self, params: PyTree) -> PyTree:
        """The layouts as a tree with the structure of `params`, which may be a device's shards."""
        known = dict(self.by_name)
        return jax.tree.map_with_path(
            lambda path, x: known.get(leaf_name(path)) or Layout(jnp.shape(x)), params
        )

    def specs(self, tree: PyTree, without: Collection[str] = ()) -> PyTree:
        """The `PartitionSpec` of each leaf, replicated along the mesh axes in `without`."""
        if not self.any_sharded:
            return jax.tree.map(lambda _: P(), tree)
        return self.map(lambda layout, _: layout.without(without).spec, tree)

    def unpad(self, tree: PyTree, mesh: Mesh | None = None) -> PyTree:
        """Each leaf in its true shape. Under `jit`, give the `mesh`, so that it stays sharded."""
        if mesh is None:
            return self.map(Layout.unpad, tree)
        return self.map(lambda layout, x: layout.without_gathering(layout.unpad, x, mesh), tree)
