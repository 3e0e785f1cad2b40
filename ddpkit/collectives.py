"""Five ways to all-reduce, each built from point-to-point sends (`lax.ppermute`) alone.

Each takes an array or a pytree and an axis name, under `pmap` or `shard_map`, and leaves the value
of `lax.psum` on every device. `shard_map` cannot infer that the copies are equal: to return the
result as replicated, pass it `check_vma=False`.

They take any device count, and can be differentiated. Sums are taken in the array's own type, and
all devices get the same bits. For B bytes on p devices, with lg = log₂:

| name | steps | the busiest device sends | if p is not a power of two |
|---|---|---|---|
| `ring` | 2(p − 1) | 2B(p − 1)/p | the same |
| `tree` | 2 lg p | B lg p | lg p rounds up |
| `doubling` | lg p | B lg p | p rounds down to one; 2 steps and B bytes more |
| `halving` | 2 lg p | 2B(p − 1)/p | p rounds down to one; 2 steps and B bytes more |
| `server` | 2(p − 1) | B(p − 1) | the same |

`ring` and `halving` pad an array to whole chunks, and send the padding. Each array goes on its own.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpkit.errors import UsageError, either
from ddpkit.sharding import PyTree

AllReduce: TypeAlias = Callable[[PyTree, str], PyTree]


def axis_size(axis_name: str) -> int:
    """The number of devices along a named axis."""
    try:
        return lax.axis_size(axis_name)
    except NameError:
        bound = [repr(name) for name in jax.sharding.get_abstract_mesh().manual_axes]
        raise UsageError(
            f"there is no device axis named {axis_name!r} here: "
            + (f"use {either(bound)}, or " if bound else "")
            + f"call this inside jax.pmap(..., axis_name={axis_name!r}), or inside jax.shard_map "
            "over a mesh with that axis"
        ) from None


def _for_pytrees(algorithm: Callable[[Array, str], Array]) -> AllReduce:
    """Extend an algorithm for one flat array to all that `lax.psum` accepts."""

    @functools.wraps(algorithm)
    def all_reduce(x: PyTree, axis_name: str) -> PyTree:
        alone = axis_size(axis_name) == 1

        def reduce_leaf(leaf: Any) -> Array:
            leaf = jnp.asarray(leaf)
            if leaf.dtype == bool:  # lax.psum counts them
                leaf = leaf.astype(jnp.int32)
            if alone or leaf.size == 0:
                return leaf
            return algorithm(leaf.ravel(), axis_name).reshape(leaf.shape)

        return jax.tree.map(reduce_leaf, x)

    return all_reduce


@_for_pytrees
def ring_all_reduce(x: Array, axis_name: str) -> Array:
    """Pass chunks round a ring, once to sum them and once to share the sums.

    2(n-1) steps, in each of which every device sends 1/n of the array.
    """
    n, me = axis_size(axis_name), lax.axis_index(axis_name)
    to_next = [(i, (i + 1) % n) for i in range(n)]
    chunks = _chunks(x, n)

    def add_mine(step: Array, partial: Array) -> Array:
        return lax.ppermute(partial, axis_name, to_next) + chunks[(me - step - 1) % n]

    def pass_on(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, totals = carry
        total = lax.ppermute(total, axis_name, to_next)
        return total, lax.dynamic_update_index_in_dim(totals, total, (me - step) % n, 0)

    # Reduce-scatter: device i ends with the sum of chunk i. The loops' carries start from this
    # device's own chunks, not from zeros, which shard_map would type as equal on all devices.
    total = lax.fori_loop(1, n, add_mine, chunks[(me - 1) % n])
    # All-gather: each sum goes round, and every device stores it in its place.
    _, totals = lax.fori_loop(1, n, pass_on, (total, jnp.broadcast_to(total, chunks.shape)))
    return totals.ravel()[: x.size]


@_for_pytrees
def tree_all_reduce(x: Array, axis_name: str) -> Array:
    """Sum up a binomial tree to device 0, and send the total back down it.

    2⌈lg n⌉ steps, each of which moves the whole array.
    """
    n = axis_size(axis_name)
    levels = [
        [(child, child - distance) for child in range(distance, n, 2 * distance)]
        for distance in _distances(n)
    ]
    for pairs in levels:
        x = x + lax.ppermute(x, axis_name, pairs)  # A device that is sent nothing gets zeros.
    for pairs in reversed(levels):
        x = _overwrite(x, axis_name, [(parent, child) for child, parent in pairs])
    return x


@_for_pytrees
def doubling_all_reduce(x: Array, axis_name: str) -> Array:
    """Recursive doubling: swap and add whole arrays with the partner 1, 2, 4, ... devices away.

    lg n steps, the fewest possible, and two more if n is not a power of two.
    """

    def double(x: Array, n: int) -> Array:
        for distance in _distances(n):
            x = x + _swap(x, axis_name, n, distance)
        return x

    return _on_a_power_of_two(double, x, axis_name)


@_for_pytrees
def halving_all_reduce(x: Array, axis_name: str) -> Array:
    """Recursive halving, then doubling (Rabenseifner's algorithm).

    The ring's bytes in 2 lg n steps, and two whole-array steps more if n is not a power of two.
    """
    me = lax.axis_index(axis_name)

    def halve_then_double(x: Array, n: int) -> Array:
        part = _chunks(x, n).ravel()
        for distance in _distances(n):  # keep one half, and give the other to the partner
            halves, mine = part.reshape(2, -1), me // distance % 2
            part = halves[mine] + _swap(halves[1 - mine], axis_name, n, distance)
        for distance in reversed(_distances(n)):  # swap finished sums, and join them in order
            theirs, first = _swap(part, axis_name, n, distance), me // distance % 2 == 0
            part = jnp.concatenate([jnp.where(first, part, theirs), jnp.where(first, theirs, part)])
        return part[: x.size]

    return _on_a_power_of_two(halve_then_double, x, axis_name)


@_for_pytrees
def server_all_reduce(x: Array, axis_name: str) -> Array:
    """A parameter server: device 0 receives every array, sums them, and sends each the total.

    2(n-1) steps, each of which moves the whole array over the server's one link.
    """
    workers = range(1, axis_size(axis_name))
    for worker in workers:
        x = x + lax.ppermute(x, axis_name, [(worker, 0)])
    for worker in reversed(workers):
        x = _overwrite(x, axis_name, [(0, worker)])
    return x


ALL_REDUCES: Mapping[str, AllReduce] = {
    "ring": ring_all_reduce,
    "tree": tree_all_reduce,
    "doubling": doubling_all_reduce,
    "halving": halving_all_reduce,
    "server": server_all_reduce,
}


def find_all_reduce(choice: str | AllReduce) -> AllReduce:
    """The all-reduce with this name, where "psum" is JAX's own. A function is returned as it is."""
    if callable(choice):
        return choice
    known: dict[str, AllReduce] = {"psum": lax.psum, **ALL_REDUCES}
    if choice not in list(known):
        raise UsageError(f"there is no all-reduce named {choice!r}: use {either(known)}")
    return known[choice]


def _chunks(x: Array, n: int) -> Array:
    """A flat array as `n` equal rows, padded with zeros."""
    return jnp.pad(x, (0, -x.size % n)).reshape(n, -1)


def _distances(n: int) -> list[int]:
    """1, 2, 4, ... up to, but not including, `n`."""
    return [2**level for level in range((n - 1).bit_length())]


def _swap(x: Array, axis_name: str, n: int, distance: int) -> Array:
    """The `x` of the device whose number differs from this one's in the bit `distance`."""
    return lax.ppermute(x, axis_name, [(i, i ^ distance) for i in range(n)])


def _overwrite(x: Array, axis_name: str, pairs: list[tuple[int, int]]) -> Array:
    """Send `x` along (sender, receiver) pairs. Devices that are sent nothing keep their own."""
    receives = (lax.axis_index(axis_name) == jnp.array([to for _, to in pairs])).any()
    return jnp.where(receives, lax.ppermute(x, axis_name, pairs), x)


def _on_a_power_of_two(algorithm: Callable[[Array, int], Array], x: Array, axis_name: str) -> Array:
    """Run `algorithm` on the first 2^k devices. The others send theirs, and get the sum."""
    n = axis_size(axis_name)
    core = 2 ** (n.bit_length() - 1)
    if core == n:
        return algorithm(x, n)
    x = x + lax.ppermute(x, axis_name, [(i, i - core) for i in range(core, n)])
    return _overwrite(algorithm(x, core), axis_name, [(i - core, i) for i in range(core, n)])
