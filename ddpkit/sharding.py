"""Put arrays on devices and fetch them back."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from ddpkit.devices import Device
from ddpkit.errors import UsageError

PyTree: TypeAlias = Any
Batch: TypeAlias = Mapping[str, Any]

DATA_AXIS = "data"
TENSOR_AXIS = "tensor"
STAGE_AXIS = "stage"
CONTEXT_AXIS = "context"


def make_mesh(devices: Sequence[Device], **sizes: int) -> Mesh:
    """Devices as a grid with named axes: `make_mesh(devices, data=4, tensor=2)`.

    With no sizes, all the devices are on one axis called "data".
    """
    sizes = sizes or {DATA_AXIS: len(devices)}
    grid = np.array(devices).reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def replicate(tree: PyTree, devices: Sequence[Device]) -> PyTree:
    """Give each device a copy of every array, along the leading axis that `pmap` expects."""
    first = np.zeros(len(devices), int)
    copies = jax.tree.map(lambda x: to_host(x)[None][first], tree)
    return _one_row_each(copies, devices)


def unreplicate(tree: PyTree) -> PyTree:
    """The first device's copy of every array, without the device axis, as NumPy arrays."""

    def first_copy(x: Any) -> Any:
        if np.ndim(x) == 0:
            raise UsageError("a scalar has no device axis to drop: is it already unreplicated?")
        if isinstance(x, jax.Array):  # x[0] would run a program on every device
            x = min(x.addressable_shards, key=lambda piece: piece.index[0].start or 0).data
        return to_host(x)[0, ...]

    return jax.tree.map(first_copy, tree)


def shard(batch: PyTree, devices: Sequence[Device]) -> PyTree:
    """Split `(B, ...)` arrays into `(n, B/n, ...)`, with row `i` on device `i`."""
    size, n = batch_size(batch), len(devices)
    if size % n:
        below = size - size % n
        sizes = f"{below} or {below + n}" if below else str(n)
        raise UsageError(f"batch of {size} does not split over {n} devices: use {sizes}")
    rows = jax.tree.map(lambda x: to_host(x).reshape(n, size // n, *np.shape(x)[1:]), batch)
    return _one_row_each(rows, devices)


def unshard(batch: PyTree) -> PyTree:
    """Join `(n, B/n, ...)` arrays back into `(B, ...)`, as NumPy arrays."""

    def join(x: Any) -> Any:
        if x.ndim < 2:
            raise UsageError(f"unshard needs the shape (devices, examples, ...), not {x.shape}")
        return to_host(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    return jax.tree.map(join, batch)


def batch_size(batch: PyTree) -> int:
    """The number of examples, which every array of a batch must agree on."""
    shapes = {name: np.shape(x) for name, x in named_leaves(batch).items()}
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes:
        raise UsageError(
            "every array of a batch needs the same number of examples, at least one, along its "
            f"first axis; the shapes are {shapes}"
        )
    return sizes.pop()


def leaf_name(path: Sequence[Any]) -> str:
    """A leaf's path in its pytree, as in "blocks/mlp/up"."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves of a pytree, by their `leaf_name`."""
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def to_host(x: Any) -> Any:
    """The whole of `x` as a NumPy array. Every process must call this if `x` spans several."""
    if is_key(x):  # NumPy has no such dtype, so keys stay JAX arrays
        return jax.random.wrap_key_data(
            to_host(jax.random.key_data(x)), impl=jax.random.key_impl(x)
        )
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def put(x: Any, sharding: Sharding) -> jax.Array:
    """A copy of `x` on the devices. Each process transfers only its own devices' shards."""
    if is_key(x):
        data = put(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    host = to_host(x)
    dtype = jax.dtypes.canonicalize_dtype(host.dtype)
    # Copied, because a CPU device may otherwise share memory with the caller's array.
    return jax.make_array_from_callback(host.shape, sharding, lambda at: np.array(host[at], dtype))


def is_key(x: Any) -> bool:
    """Whether `x` is an array of random keys, as `jax.random.key` makes."""
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _one_row_each(tree: PyTree, devices: Sequence[Device]) -> PyTree:
    rows = NamedSharding(make_mesh(devices), P(DATA_AXIS))
    return jax.tree.map(lambda x: put(x, rows), tree)
