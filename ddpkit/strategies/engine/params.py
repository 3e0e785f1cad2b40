"""Parameter trees as users have them: some leaves are frozen, and some are not arrays at all."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpkit.errors import UsageError
from ddpkit.sharding import PyTree, is_key, leaf_name, named_leaves
from ddpkit.utils.streamed import Streamed

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, Streamed)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Static:
    """Hides a leaf that is not an array, such as an activation function, from JAX."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and _same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


@dataclass(frozen=True)
class ParamRoles:
    """The leaves, by name, that are not plain trainable float32 arrays."""

    frozen: frozenset[str] = frozenset()  # These have no gradient and no optimizer state.
    half_dtypes: tuple[tuple[str, Any], ...] = ()  # These were given in 16 bits.

    def trainable(self, tree: PyTree) -> PyTree:
        """A tree like the parameters, with None for each frozen leaf, as optax expects it."""
        return jax.tree.map_with_path(
            lambda path, x: None if leaf_name(path) in self.frozen else x, tree, is_leaf=_is_static
        )


def partition_params(params: PyTree, trainable: Any) -> tuple[PyTree, ParamRoles]:
    """The parameters as arrays only, with the trainable ones in float32, and their roles."""
    is_trainable = _trainable_by_name(params, trainable)
    frozen, half_dtypes = set(), []

    def classify(path: Any, x: Any) -> Any:
        name, is_array = leaf_name(path), isinstance(x, _ARRAYS)
        has_gradient = is_inexact(x) if is_array else isinstance(x, float | complex)
        if not (has_gradient and is_trainable(name)):
            frozen.add(name)
            return _within_32_bits(name, x) if is_array else Static(x)
        if is_array and x.dtype.itemsize < 4:  # Small updates would be lost in 16 bits.
            half_dtypes.append((name, x.dtype))
            if isinstance(x, Streamed):
                return replace(x, dtype=np.dtype(np.float32))
            is_shape = isinstance(x, jax.ShapeDtypeStruct)
            return jax.ShapeDtypeStruct(x.shape, np.float32) if is_shape else x.astype(np.float32)
        return x

    params = jax.tree.map_with_path(classify, params)
    if len(frozen) == len(named_leaves(unwrap_static(params))):
        raise UsageError(
            "no parameter is trained: give a pytree with at least one float array, which "
            "trainable= does not freeze (for a Flax model, its nnx.state)"
        )
    return params, ParamRoles(frozenset(frozen), tuple(half_dtypes))


def unwrap_static(tree: PyTree) -> PyTree:
    """The tree with the value of each `Static` in its place."""
    return jax.tree.map(lambda x: x.value if _is_static(x) else x, tree, is_leaf=_is_static)


def combine(some: PyTree, everything: PyTree) -> PyTree:
    """The leaves of `some`, and those of `everything` where it has None."""
    return jax.tree.map(
        lambda x, other: other if x is None else x, some, everything, is_leaf=lambda x: x is None
    )


def is_inexact(x: Any) -> bool:
    """Whether an array can have a gradient: it is real or complex, and not an integer or a key."""
    return jax.dtypes.issubdtype(x.dtype, jnp.inexact)


def _trainable_by_name(params: PyTree, trainable: Any) -> Callable[[str], bool]:
    names = list(named_leaves(params))
    # An Equinox model of booleans is callable too, but it is not a leaf.
    if callable(trainable) and jax.tree.leaves(trainable) == [trainable]:
        marks = {name: trainable(name) for name in names}
    else:
        marks = named_leaves(True if trainable is None else trainable)

    def mark_of(name: str) -> str | None:  # One boolean may stand for a whole subtree.
        branches = [name[:end] for end in range(len(name)) if name[end] == "/"]
        return next((mark for mark in (name, *branches, "") if mark in marks), None)

    used = {mark_of(name) for name in names}
    unknown = [mark for mark in marks if mark not in used]
    missing = [name for name in names if mark_of(name) is None]
    odd = [mark for mark, x in marks.items() if not isinstance(x, bool | np.bool_)]
    if unknown or missing or odd:
        problem = f"has no True or False for {(odd or missing or [''])[0]!r}"
        if unknown and not odd:
            problem = f"names {unknown[0]!r}, which is no parameter{suggestion(unknown[0], names)}"
        raise UsageError(
            f"trainable {problem}: give a pytree of booleans like the parameters, or a function "
            "from a leaf's name to True or False"
        )
    return lambda name: marks[mark_of(name) or ""]


def suggestion(name: str, names: list[str]) -> str:
    """A suggestion for a misspelled name, to follow it in a message."""
    return "".join(f" (is it {x!r}?)" for x in difflib.get_close_matches(name, names, 1))


def _within_32_bits(name: str, x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic) and not is_key(x) and x.dtype.kind not in "bfcV":
        if x.dtype.kind not in "iu":
            return Static(x)
        if (x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) != x).any():
            raise UsageError(
                f"{name} holds integers beyond 32 bits, which JAX would truncate: make them "
                "smaller, or set jax_enable_x64"
            )
    return x


def _is_static(x: Any) -> bool:
    return isinstance(x, Static)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
