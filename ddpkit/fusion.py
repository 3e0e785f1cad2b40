"""Make any all-reduce cheaper: fewer messages (fusion) or smaller ones (compression)."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpkit.collectives import AllReduce, find_all_reduce
from ddpkit.errors import UsageError, either
from ddpkit.sharding import PyTree

COMPRESSIONS = {"float16": jnp.float16, "bfloat16": jnp.bfloat16}


def fused(all_reduce: str | AllReduce, bucket_bytes: float) -> AllReduce:
    """An all-reduce that packs arrays into buckets and sends those (Horovod's Tensor Fusion)."""
    reduce = find_all_reduce(all_reduce)
    if not (isinstance(bucket_bytes, Real) and bucket_bytes > 0):
        raise UsageError(
            f"bucket_bytes is {bucket_bytes!r}: use a positive number, such as 25 * 2**20 (25 MiB)"
        )

    def reduce_buckets(tree: PyTree, axis_name: str) -> PyTree:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        buckets = fill_buckets(leaves, bucket_bytes)
        packed = [jnp.concatenate([leaves[i].ravel() for i in bucket]) for bucket in buckets]
        for bucket, total in zip(buckets, reduce(packed, axis_name), strict=True):
            ends = np.cumsum([leaves[i].size for i in bucket])
            for i, piece in zip(bucket, jnp.split(total, ends[:-1]), strict=True):
                leaves[i] = piece.reshape(leaves[i].shape)
        return structure.unflatten(leaves)

    return reduce_buckets


def fill_buckets(arrays: Sequence[Any], bucket_bytes: float) -> list[list[int]]:
    """The arrays' indices, in buckets of one dtype each. An array above the limit goes alone."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}  # dtype -> its open bucket, and the bytes in it
    for i, array in enumerate(arrays):
        size = array.size * array.dtype.itemsize
        bucket, used = filling.get(array.dtype, ([], 0))
        if not bucket or used + size > bucket_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(i)
        filling[array.dtype] = bucket, used + size
    return buckets


def compressed(all_reduce: str | AllReduce, dtype: Any) -> AllReduce:
    """An all-reduce that sends wider floats as `dtype`, and returns them in their own type.

    The sum is taken in 16 bits too, and float16 ends at 65,504: divide before summing, not after.
    Nothing is rescaled, so there values below 3e-8 vanish. A gradient changes in its third digit.
    """
    reduce = find_all_reduce(all_reduce)
    narrow = next((t for name, t in COMPRESSIONS.items() if dtype in (name, t)), None)
    if narrow is None:
        raise UsageError(f"cannot compress to {dtype!r}: use {either(COMPRESSIONS)}")

    def is_wide(x: Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 2

    def reduce_narrow(tree: PyTree, axis_name: str) -> PyTree:
        tree = jax.tree.map(jnp.asarray, tree)
        sums = reduce(
            jax.tree.map(lambda x: x.astype(narrow) if is_wide(x) else x, tree), axis_name
        )
        return jax.tree.map(lambda x, y: y.astype(x.dtype) if is_wide(x) else y, tree, sums)

    return reduce_narrow
