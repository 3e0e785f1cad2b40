import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from ddpkit.errors import UsageError
from ddpkit.fusion import compressed, fill_buckets, fused


def gradients(n):
    rng = np.random.default_rng(0)
    shapes = {"a": (3, 5), "b": (), "d": (7,), "e": (40,), "f": (0,)}
    tree = {name: rng.normal(size=(n, *shape)).astype(np.float32) for name, shape in shapes.items()}
    return tree | {"c": np.full((n, 2), 100_001, np.int32)}


def recording(sent):
    def psum(tree, axis_name):
        sent.extend((x.size, x.dtype.name) for x in jax.tree.leaves(tree))
        return lax.psum(tree, axis_name)

    return psum


def run(all_reduce, tree, devices):
    sums = jax.pmap(lambda x: all_reduce(x, "data"), axis_name="data", devices=devices)(tree)
    return jax.tree.map(np.asarray, sums)


def test_fusion_sends_buckets_and_gives_the_same_sums(devices):
    tree, sent = gradients(3), []
    sums = run(fused(recording(sent), 100), tree, devices[:3])
    assert sent == [(23, "float32"), (2, "int32"), (40, "float32"), (0, "float32")]
    for name, x in tree.items():
        assert sums[name].dtype == x.dtype
        np.testing.assert_allclose(sums[name][1], x.sum(0), atol=1e-6)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["f2", "f4", "i4"]))), st.integers(1, 99)
)
def test_buckets_hold_each_array_once_and_keep_to_the_limit(specs, limit):
    arrays = [np.zeros(size, dtype) for size, dtype in specs]
    buckets = fill_buckets(arrays, limit)
    assert sorted(i for bucket in buckets for i in bucket) == list(range(len(arrays)))
    for bucket in buckets:
        assert len({arrays[i].dtype for i in bucket}) == 1
        assert len(bucket) == 1 or sum(arrays[i].nbytes for i in bucket) <= limit


def test_compression_narrows_floats_only(devices):
    tree, sent = gradients(3), []
    sums = run(compressed(recording(sent), "float16"), tree, devices[:3])
    assert [dtype for _, dtype in sent] == ["float16", "float16", "int32", *["float16"] * 3]
    assert (sums["c"] == 300_003).all()
    assert sums["e"].dtype == np.float32
    assert 0 < np.abs(sums["e"] - tree["e"].sum(0)).max() < 1e-2


@pytest.mark.parametrize("dtype", ["float16", jnp.bfloat16])
@pytest.mark.parametrize("name", ["ring", "tree", "doubling", "halving", "server"])
def test_compressed_replicas_get_the_very_same_bits(devices, name, dtype):
    """A compiler that skips a rounding on the sender alone would make them drift apart."""
    x = gradients(3)["e"]
    copies = run(compressed(fused(name, 1000), dtype), x, devices[:3])
    assert (copies == copies[0]).all()
    np.testing.assert_allclose(copies[0], x.sum(0), atol=0.05)


def test_bad_options():
    for size in [0, -1, "25MB", float("nan")]:
        with pytest.raises(UsageError, match="use a positive number"):
            fused("ring", size)
    for dtype in ["int8", "fp16", jnp.float32, True]:
        with pytest.raises(UsageError, match="use float16 or bfloat16"):
            compressed("ring", dtype)
