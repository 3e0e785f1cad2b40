import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit import UsageError, replicate, shard, unreplicate, unshard
from ddpkit.sharding import batch_size, make_mesh, named_leaves, put, to_host

counts = st.integers(1, 8)
dtypes = st.sampled_from([np.float32, np.float16, np.int32, np.uint8, np.bool_])
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def assert_same(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want)


def held_by(device, x):
    (piece,) = [piece for piece in x.addressable_shards if piece.device == device]
    return np.asarray(piece.data)


@given(n=counts, share=st.integers(1, 3), shape=shapes, dtype=dtypes, data=st.data())
def test_each_device_gets_its_run_of_examples_and_unshard_joins_them(
    devices, n, share, shape, dtype, data
):
    chosen = data.draw(st.permutations(devices))[:n]
    x = data.draw(hnp.arrays(dtype, (n * share, *shape)))
    batch = {"x": x, "nested": [np.arange(n * share, dtype=np.int32)]}
    sharded = shard(batch, chosen)
    for i, device in enumerate(chosen):
        assert_same(held_by(device, sharded["x"]), x[None, i * share : (i + 1) * share])
    assert_same(unshard(sharded), batch)


@given(n=counts, x=hnp.arrays(dtypes, shapes))
def test_each_device_gets_one_copy_and_unreplicate_returns_it(devices, n, x):
    copies = replicate({"x": x}, devices[:n])
    assert copies["x"].shape == (n, *x.shape)
    for device in devices[:n]:
        assert_same(held_by(device, copies["x"]), x[None])
    assert_same(unreplicate(copies), {"x": x})


@given(n=st.integers(2, 8), whole=st.integers(0, 5), data=st.data())
def test_a_batch_that_does_not_divide_is_offered_the_nearest_that_do(devices, n, whole, data):
    size = n * whole + data.draw(st.integers(1, n - 1))
    offer = f"{n * whole} or {n * whole + n}" if whole else n
    with pytest.raises(UsageError, match=f"batch of {size} .* {n} devices: use {offer}$"):
        shard(np.zeros(size), devices[:n])


@pytest.mark.parametrize(
    "batch", [{"x": np.zeros(4), "y": np.zeros(2)}, {"x": np.zeros(0)}, {"x": 1.0}, {}]
)
def test_a_batch_needs_one_number_of_examples(batch):
    with pytest.raises(UsageError, match="same number of examples"):
        batch_size(batch)


def test_arrays_without_a_device_axis_are_refused():
    with pytest.raises(UsageError, match=r"not \(4,\)"):
        unshard(np.zeros(4))
    with pytest.raises(UsageError, match="already unreplicated"):
        unreplicate({"step": np.float32(1)})


@pytest.mark.parametrize("order", [(0, 1, 2), (5, 2)])
def test_pmap_takes_and_returns_these_arrays(devices, order):
    chosen = [devices[i] for i in order]
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    run = jax.pmap(lambda w, x: (w * x, x[0], x.sum()), devices=chosen)
    scaled, first, total = run(replicate(3.0, chosen), shard(x, chosen))
    assert_same(unshard(scaled), 3 * x)
    assert_same(unreplicate(first), x[0])
    assert_same(unreplicate(total), x[: 6 // len(chosen)].sum())


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_stay_typed(devices, impl):
    key = jax.random.key(7, impl=impl)
    keys = jax.random.split(key, 6)
    sharded, copies = shard(keys, devices[:3]), replicate(key, devices[:3])
    assert (sharded.shape, copies.shape) == ((3, 2), (3,))
    assert sharded.sharding.device_set == copies.sharding.device_set == set(devices[:3])
    for got, want in [(unshard(sharded), keys), (unreplicate(copies), key)]:
        assert got.dtype == want.dtype
        assert_same(jax.random.key_data(got), jax.random.key_data(want))


def test_numpy_defaults_become_32_bit_and_bfloat16_stays(devices):
    tree = [np.zeros(2), np.arange(2), 0.5, np.zeros(2, jnp.bfloat16)]
    kinds = [leaf.dtype.name for leaf in replicate(tree, devices[:2])]
    assert kinds == ["float32", "int32", "float32", "bfloat16"]


def test_changing_the_callers_array_does_not_change_the_shards(devices):
    # A CPU device can adopt a buffer without copying only if it is aligned to 64 bytes.
    memory = np.zeros(2 * 64 + 16, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][: 2 * 64]
    sharded = jax.block_until_ready(shard(x, devices[:2]))
    x[:] = 1
    assert not unshard(sharded).any()


def test_donating_a_placed_array_leaves_the_callers_usable(devices):
    sharding = NamedSharding(make_mesh(devices[:2]), P())
    mine = jax.device_put(np.ones(4, np.float32), sharding)
    placed = put(mine, sharding)
    jax.jit(lambda x: x + 1, donate_argnums=0)(placed)
    assert placed.is_deleted()
    assert_same(to_host(mine), np.ones(4, np.float32))


def test_a_mesh_has_its_axes_in_the_order_given(devices):
    assert dict(make_mesh(devices[:3]).shape) == {"data": 3}
    mesh = make_mesh(devices[:6], tensor=2, data=3)
    assert list(mesh.shape.items()) == [("tensor", 2), ("data", 3)]
    assert mesh.devices[1, 0] == devices[3]


def test_leaves_are_named_by_their_path():
    assert named_leaves({"blocks": [{"up": 1}], "b": 2}) == {"b": 2, "blocks/0/up": 1}
