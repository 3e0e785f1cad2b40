"""Turn a user's batch into a dict of arrays, pad it, and split it into microbatches."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ddpkit.errors import UsageError
from ddpkit.sharding import Batch, batch_size, is_key, leaf_name, to_host

# A batch that is not a dict, such as a tuple, is wrapped in one, which has room for weights.
_WRAPPED = "_wrapped"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Fields:
    """A dataclass that JAX does not know as a pytree."""

    values: dict[str, Any]
    kind: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_with_keys_class
class Padded(dict[str, Any]):
    """A batch with extra rows, which remembers how many examples it had and if they had weights."""

    def __init__(self, arrays: Any, size: int, weighted: bool) -> None:
        super().__init__(arrays)
        self.size, self.weighted = size, weighted

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = tuple(sorted(self))
        arrays = [(jax.tree_util.DictKey(name), self[name]) for name in names]
        return arrays, (names, self.size, self.weighted)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Padded":
        return cls(zip(static[0], arrays, strict=True), *static[1:])


def as_arrays(batch: Any) -> dict[str, Any]:
    """The batch on the host, with float32 weights, or an error that says what is wrong with it."""
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        host = _arrays(dict(batch), ())
    else:  # A top-level list is (x, y), as a DataLoader gives it. A nested list is one array.
        host = {_WRAPPED: _arrays(batch, (), top=True)}
    if "weight" in host:
        host["weight"] = host["weight"].astype(np.float32)
        if not (np.isfinite(host["weight"]) & (host["weight"] >= 0)).all():
            raise UsageError('batch["weight"] holds a negative number or NaN: use 0 or more')
    batch_size(host.get(_WRAPPED, host))
    return host


def is_plain_dict(batch: Batch) -> bool:
    """Whether `original_form` would change nothing."""
    parts = jax.tree.leaves(batch, is_leaf=lambda x: isinstance(x, _Fields))
    return _WRAPPED not in batch and not any(isinstance(x, _Fields) for x in parts)


def original_form(batch: Batch) -> Any:
    """A batch from `as_arrays`, in the form that `loss_fn` was written for."""

    def rebuilt(x: Any) -> Any:
        if not isinstance(x, _Fields):
            return x
        instance = object.__new__(x.kind)  # Its constructor may expect NumPy arrays.
        for name, value in x.values.items():
            object.__setattr__(instance, name, original_form({_WRAPPED: value}))
        return instance

    tree = batch.get(_WRAPPED, batch)
    return jax.tree.map(rebuilt, tree, is_leaf=lambda x: isinstance(x, _Fields))


def _arrays(tree: Any, outer: tuple[Any, ...], top: bool = False) -> Any:
    def array(path: Any, x: Any) -> Any:
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            values = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
            return _Fields(_arrays(values, (*outer, *path)), type(x))
        try:
            host = to_host(x)
        except ValueError:  # It is a list of rows of unequal lengths.
            host = np.array(None)
        if not is_key(host) and host.dtype.kind in "OSUMm":
            name = leaf_name((*outer, *path)) or "its content"
            what = (
                "text" if host.dtype.kind in "SU" else "things that are not equal rows of numbers"
            )
            raise UsageError(
                f"in the batch, {name} holds {what}, which no device can take: leave it out, or "
                "turn it into an array of numbers"
            )
        return host

    def is_array(x: Any) -> bool:
        return isinstance(x, list) and not (top and x is tree)

    return jax.tree.map_with_path(array, tree, is_leaf=is_array)


def padded(batch: Batch, multiple: int) -> Batch:
    """The batch, filled up to a multiple with examples of weight zero."""
    size = batch_size(batch)
    if size % multiple == 0:
        return batch
    # We pad with real examples. Zeros could give an infinite loss, and 0 × infinity is NaN.
    rows = np.arange(size + -size % multiple) % size
    filled = jax.tree.map(lambda x: x[rows], {"weight": np.ones(size, np.float32), **batch})
    filled["weight"][size:] = 0
    return Padded(filled, size, "weight" in batch)


def repeated(batch: Batch, multiple: int) -> Batch:
    """The batch, repeated until its size is a multiple.

    BatchNorm would count padding in its statistics. Complete copies change no mean or variance.
    """
    size = batch_size(batch)
    rows = np.arange(math.lcm(size, multiple)) % size
    if len(rows) == size:
        return batch
    return Padded(jax.tree.map(lambda x: x[rows], batch), size, "weight" in batch)


def unpadded(batch: Batch) -> Batch:
    """The batch as it was before `padded` or `repeated`."""
    if not isinstance(batch, Padded):
        return batch
    arrays = {name: x for name, x in batch.items() if name != "weight" or batch.weighted}
    return jax.tree.map(lambda x: x[: batch.size], arrays)


def microbatch(batch: Batch, index: Any, count: int) -> Batch:
    """Every `count`-th example from `index` on, so that every device has some of them."""
    return jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:])[:, index], batch)
