import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from jax import lax
from jax.sharding import PartitionSpec as P

from ddpkit.collectives import ALL_REDUCES, find_all_reduce, ring_all_reduce
from ddpkit.errors import UsageError
from ddpkit.sharding import make_mesh


def by_shard_map(fn, devices):
    """`fn` on each device's row, as under pmap, with shard_map's checks on."""

    def on_rows(*rows):
        return jax.tree.map(lambda y: y[None], fn(*jax.tree.map(lambda x: x[0], rows)))

    specs = {"in_specs": P("data"), "out_specs": P("data")}
    return jax.jit(jax.shard_map(on_rows, mesh=make_mesh(devices), **specs))


def by_pmap(fn, devices):
    return jax.pmap(fn, axis_name="data", devices=devices)


def every_algorithm(x):
    return {name: all_reduce(x, "data") for name, all_reduce in ALL_REDUCES.items()}


def assert_sums(results, tree):
    """Every device holds the exact sum, in the dtype it was given."""
    for name, result in results.items():
        for got, x in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True):
            want = np.broadcast_to(x.sum(0, dtype=x.dtype), x.shape)
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


def whole_numbers(*shape, dtype=np.float32):
    """Small enough that their sums are exact in any order, even in bfloat16."""
    return np.random.default_rng(0).integers(-15, 16, shape).astype(dtype)


@pytest.mark.parametrize("n", range(1, 9))
def test_every_algorithm_sums_on_any_device_count(devices, n):
    x = whole_numbers(n, 3, 7)
    assert_sums(by_shard_map(every_algorithm, devices[:n])(x), x)


@pytest.mark.parametrize(("run", "n"), [(by_pmap, 3), (by_shard_map, 2)])
def test_pytrees_of_scalars_integers_and_bfloat16(devices, run, n):
    tree = {
        "scalar": whole_numbers(n),
        "nested": [whole_numbers(n, 5, dtype=np.int32) * 10_000_001],  # too long for a float32
        "half": whole_numbers(n, 2, 1, 3, dtype=jnp.bfloat16),
        "empty": whole_numbers(n, 0, 2),
    }
    assert_sums(run(every_algorithm, devices[:n])(tree), tree)


def test_booleans_and_constants_count_as_in_psum(devices):
    def count(flag):
        return ring_all_reduce((flag, 1), "data"), lax.psum((flag, 1), "data")

    ours, builtin = by_pmap(count, devices[:3])(np.array([True, False, True]))
    np.testing.assert_array_equal(ours, builtin)


@settings(max_examples=10)
@given(st.integers(1, 8), array_shapes(min_dims=0, max_dims=3, max_side=9), st.integers(0, 99))
def test_the_ring_is_psum_for_any_shape(devices, n, shape, seed):
    x = np.random.default_rng(seed).normal(size=(n, *shape)).astype(np.float32)
    both = by_pmap(lambda x: (ring_all_reduce(x, "data"), lax.psum(x, "data")), devices[:n])
    np.testing.assert_allclose(*both(x), atol=1e-5)


def test_replicas_get_the_very_same_bits(devices):
    """Otherwise they would drift apart over a long run."""
    x = np.random.default_rng(0).normal(size=(6, 50)).astype(np.float32)
    for name, copies in by_shard_map(every_algorithm, devices[:6])(x).items():
        assert (np.asarray(copies) == np.asarray(copies)[0]).all(), name


def test_gradients_are_those_of_a_sum(devices):
    x, weights = whole_numbers(3, 5), whole_numbers(6, 5)[3:]

    def gradients(x, weights):
        return {
            name: jax.grad(lambda x, f=f: (f(x, "data") * weights).sum())(x)
            for name, f in ALL_REDUCES.items()
        }

    assert_sums(by_shard_map(gradients, devices[:3])(x, weights), weights)


def test_inside_scan_with_checks_on_and_on_one_axis_of_a_mesh(devices):
    def twice(x):
        return {
            name: lax.scan(lambda x, _, f=f: (f(x, "data"), None), x, length=2)[0]
            for name, f in ALL_REDUCES.items()
        }

    mesh, spec = make_mesh(devices[:6], data=3, tensor=2), P("data", "tensor")
    x = whole_numbers(3, 10)
    assert_sums(jax.jit(jax.shard_map(twice, mesh=mesh, in_specs=spec, out_specs=spec))(x), 3 * x)


def test_no_algorithm_hides_a_built_in_collective(devices):
    text = by_shard_map(every_algorithm, devices[:6]).lower(whole_numbers(6, 5)).as_text()
    assert "stablehlo.collective_permute" in text
    for builtin in ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]:
        assert f"stablehlo.{builtin}" not in text


def test_names(devices):
    assert find_all_reduce("psum") is lax.psum
    assert find_all_reduce("ring") is find_all_reduce(ring_all_reduce) is ring_all_reduce
    with pytest.raises(UsageError, match=r"'rign'.*psum, ring, tree, doubling, halving or server"):
        find_all_reduce("rign")


@pytest.mark.parametrize("name", ALL_REDUCES)
def test_a_missing_axis_is_explained(devices, name):
    with pytest.raises(UsageError, match=r"no device axis named 'data'.*jax\.pmap"):
        ALL_REDUCES[name](np.ones(3), "data")
    with pytest.raises(UsageError, match="named 'batch' here: use 'data'"):
        by_shard_map(lambda x: ALL_REDUCES[name](x, "batch"), devices)(np.ones(8))
