"""Parameters, batches and optimizers as people have them: one device's result, or a plain word."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpkit
from ddpkit import UsageError
from ddpkit.costs.memory import held_bytes
from ddpkit.models.layered import LayeredModel
from ddpkit.sharding import leaf_name, named_leaves

Pair = collections.namedtuple("Pair", "x y")
SGD = optax.sgd(0.1, momentum=0.5)


@dataclasses.dataclass
class Rows:
    x: np.ndarray
    y: np.ndarray


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32) / 2


BATCHES = {
    "dict": (lambda x, y: {"x": x, "y": y}, lambda b: (b["x"], b["y"])),
    "tuple": (lambda x, y: (x, y), tuple),
    "list": (lambda x, y: [x, y], tuple),
    "named tuple": (Pair, lambda b: (b.x, b.y)),
    "dataclass": (Rows, lambda b: (b.x, b.y)),
    "array": (lambda x, y: np.stack([x, y], 1), lambda b: (b[:, 0], b[:, 1])),
}
OPTIMIZERS = {
    "sgd": SGD,
    "adam": optax.adam(0.01, eps=1e-2),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), SGD),
    "lbfgs": optax.lbfgs(0.1, memory_size=6, linesearch=None),
    "lookahead": optax.lookahead(SGD, 2, 0.5),
}
LEAVES = st.one_of(
    st.builds(
        lambda shape, dtype: (4 * draw(*shape) * (1 + 1j if dtype == "complex64" else 1)).astype(
            dtype
        ),
        st.lists(st.integers(1, 7), max_size=2),
        st.sampled_from(["float32", "float32", jnp.bfloat16, "int32", "bool", "complex64"]),
    ),
    st.sampled_from([jnp.tanh, "a name", 3, True]),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(inner, inner) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    ),
    max_leaves=4,
)
STRATEGIES = [
    *((name, {}) for name in ("single", "pmap", "ddp", "auto", "zero1", "zero2", "zero3")),
    ("ddp", {"accumulate": 2, "all_reduce": "ring", "bucket_bytes": 64}),
    ("auto", {"zero": 3}),
]


def is_trained(x):
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def one_device(loss_fn, optimizer, params, batch, steps, trained=lambda name: True):
    """Trained leaves by name. One that came in 16 bits has a float32 master copy."""
    given = {n: x for n, x in named_leaves(params).items() if is_trained(x) and trained(n)}

    def loss(weights):
        cast = {name: x.astype(given[name].dtype) for name, x in weights.items()}
        mixed = jax.tree.map_with_path(lambda at, x: cast.get(leaf_name(at), x), params)
        return loss_fn(mixed, batch).mean()

    @jax.jit
    def step(weights, opt_state):
        updates, opt_state = optimizer.update(jax.grad(loss)(weights), opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    weights = {n: x.astype(np.promote_types(x.dtype, np.float32)) for n, x in given.items()}
    state = weights, jax.jit(optimizer.init)(weights)
    for _ in range(steps):
        state = step(*state)
    return state[0]


def train(strategy, params, batch, steps):
    state, placed = strategy.place(params), strategy.place_batch(batch)
    for _ in range(steps):
        state, _ = strategy.step(state, placed)
    return state


def assert_trained_as(got, want, params, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(params)
    for name, x in named_leaves(got).items():
        if name in want:
            np.testing.assert_allclose(x, want[name], tolerance, tolerance, strict=True)
        elif hasattr(x, "dtype"):
            np.testing.assert_array_equal(x, named_leaves(params)[name], strict=True)
        else:
            assert x is named_leaves(params)[name]


def equal_or_told(devices, tree, bare, form, size, n, optimizer, strategy, coupled):
    params = draw(5) if bare else {"w": draw(5), "rest": tree}
    (make, unpack), (name, options) = BATCHES[form], strategy

    def loss_fn(params, batch):
        (x, y), h = unpack(batch), 0.0
        for leaf in jax.tree.leaves(params):
            if callable(leaf):
                x = leaf(x)
            elif not isinstance(leaf, str):
                wide = jnp.ravel(leaf) * jnp.float32(1)
                h += jnp.sin(x[:, None] * (wide.real + 2 * wide.imag)).mean(1)
        return (h - coupled * h.mean() - y) ** 2

    batch = make(draw(size), draw(size + 1)[1:])
    try:
        chosen = ddpkit.parallelize(loss_fn, OPTIMIZERS[optimizer], name, devices[:n], **options)
        got = chosen.gather(train(chosen, params, batch, 2))
    except UsageError as error:
        if "would not compute what one device does" in str(error):
            assert coupled and (name == "pmap" or "accumulate" in options)
        else:
            assert optimizer == "lookahead" or "cannot be accumulated" in str(error)
    else:
        rounded = any(getattr(x, "dtype", 0) == jnp.bfloat16 for x in jax.tree.leaves(params))
        want = one_device(loss_fn, OPTIMIZERS[optimizer], params, batch, 2)
        assert_trained_as(got, want, params, 5e-3 if rounded else 1e-4)


any_case = given(
    tree=TREES,
    bare=st.sampled_from([False, False, False, True]),
    form=st.sampled_from(list(BATCHES)),
    size=st.integers(1, 13),
    n=st.integers(1, 5),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    strategy=st.sampled_from(STRATEGIES),
    coupled=st.sampled_from([False, False, True]),
)


@pytest.mark.system
@settings(max_examples=15)
@any_case
def test_any_case_equals_one_device_or_is_told(devices, **case):
    equal_or_told(devices, **case)


@pytest.mark.long
@settings(max_examples=600)
@any_case
def test_many_more_cases(devices, **case):
    equal_or_told(devices, **case)


def squared(params, batch):
    return (batch["x"] @ params["w"] - batch["y"]) ** 2


ROWS = {"x": draw(10, 5), "y": draw(10)}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_weights_that_come_in_16_bits_learn_and_resume_in_that_type(precision, devices, tmp_path):
    def pull(params, batch):
        assert params.dtype == jnp.bfloat16
        return (params.astype(jnp.float32) - batch["y"]) ** 2

    strategy = ddpkit.parallelize(pull, optax.adam(1e-3), "zero1", devices[:2], precision=precision)
    ddpkit.save(tmp_path, strategy, train(strategy, jnp.bfloat16(1), {"y": np.full(4, 2)}, 200))
    state = ddpkit.restore(tmp_path, strategy, jnp.bfloat16(0))
    assert state.params.dtype == jnp.bfloat16
    assert strategy.gather(state) == pytest.approx(1.19, abs=0.01)  # 1.0, without a master copy


def test_an_optimizers_own_array_is_not_mistaken_for_a_padded_parameter(devices):
    def loss_fn(w, batch):
        return squared({"w": w}, batch)

    optimizer = OPTIMIZERS["lbfgs"]  # it keeps 6 numbers, and 3 devices pad the 5 weights to 6
    strategy = ddpkit.parallelize(loss_fn, optimizer, "zero3", devices[:3])
    got = strategy.gather(train(strategy, draw(5), ROWS, 8))
    assert_trained_as(got, one_device(loss_fn, optimizer, draw(5), ROWS, 8), draw(5))


def block(w, h, batch, layer, split):
    h = w["activation"](h @ (w["base"] * w["scale"]) + h @ w["left"] @ w["right"])
    return jnp.roll(h, w["shift"], 1)


ADAPTED = LayeredModel(
    lambda ends, batch, _: batch.x @ ends["first"], block, lambda e, h, batch, _: h.var(1) * batch.y
)
ADAPTERS = {
    "first": draw(5, 16).astype(jnp.bfloat16),
    "blocks": {
        "base": np.int8(20 * draw(3, 16, 16)),
        "scale": np.full(3, 0.02, np.float32),
        "left": draw(3, 16, 2),
        "right": draw(3, 2, 16),
        "shift": np.int32([1, 2, 3]),
        "activation": jnp.tanh,
    },
}


def is_adapter(name):
    return name.endswith(("left", "right"))


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddp", {"trainable": is_adapter}),
        (
            "zero2",
            {"trainable": jax.tree.map_with_path(lambda p, _: is_adapter(leaf_name(p)), ADAPTERS)},
        ),
        ("1f1b", {"trainable": is_adapter, "mesh": {"data": 2, "stage": 2}, "zero": 3}),
    ],
)
def test_frozen_leaves_keep_their_value_and_type_through_a_checkpoint(
    name, options, devices, tmp_path
):
    strategy, batch = ddpkit.parallelize(ADAPTED, SGD, name, devices[:4], **options), Rows(**ROWS)
    ddpkit.fit(strategy, ADAPTERS, [batch], 1, tmp_path, quiet=True)
    got = ddpkit.fit(strategy, ADAPTERS, [batch] * 2, 2, tmp_path, True, evaluate=[batch]).params

    def plain(params, batch):
        h = batch.x @ params["first"]
        for layer in range(3):
            weights = {n: x if callable(x) else x[layer] for n, x in params["blocks"].items()}
            h = block(weights, h, batch, layer, None)
        return h.var(1) * batch.y

    assert_trained_as(got, one_device(plain, SGD, ADAPTERS, batch, 2, is_adapter), ADAPTERS)


@pytest.mark.parametrize("name", ["ddp", "zero1", "zero3"])
def test_a_frozen_leaf_has_no_optimizer_state_and_its_gradient_is_not_sent(name, devices):
    def loss_fn(params, batch):
        return squared({"w": params["table"] @ params["w"]}, batch)

    params, frozen = {"table": draw(5, 400), "w": draw(400)}, {"table": False, "w": True}
    strategy = ddpkit.parallelize(loss_fn, SGD, name, devices[:4], trainable=frozen)
    state, split = strategy.place(params), 1 if name == "ddp" else 4
    assert held_bytes(state.opt_state) == 1600 / split
    assert held_bytes(state.params["table"]) == (2000 if name == "zero3" else 8000)
    ops = ddpkit.traffic(strategy.step, state, strategy.place_batch(ROWS)).ops
    assert sum(op.bytes for op in ops if op.kind != "all-gather") == pytest.approx(1600, abs=16)
    assert strategy.gradients(state, strategy.place_batch(ROWS))["table"] is None
    assert ddpkit.check(strategy, params, ROWS)
    assert ddpkit.memory(strategy, params, ROWS).formula.parameters == held_bytes(state.params)


def test_memory_counts_the_weights_that_the_loss_closes_over(devices):
    table = draw(5, 40_000)
    project = jax.jit(lambda w: jnp.tanh(table * w[:, None]).sum(1))
    strategy = ddpkit.parallelize(lambda w, b: squared({"w": project(w)}, b), SGD, "ddp", devices)
    report = ddpkit.memory(strategy, draw(5), ROWS)
    assert report.rest == pytest.approx(table.nbytes, abs=100)
    assert report.compiler.arguments == pytest.approx(table.nbytes, abs=200)


def test_what_cannot_work_is_told_in_our_terms(devices):
    strategy = ddpkit.parallelize(squared, SGD, "ddp", devices[:4], donate=True)
    other = ddpkit.parallelize(squared, SGD, "ddp", devices[4:])
    params = {"w": draw(5)}
    state, placed = strategy.place(params), strategy.place_batch(ROWS)
    for arguments, message in [
        ((state, ROWS), r"not placed: pass strategy.place_batch\(batch\)"),
        ((state, tuple(ROWS.values())), "not placed"),
        ((state, {**ROWS, "file": ["a"] * 10}), "file holds text"),
        ((state, other.place_batch(ROWS)), "in the batch, .* not on this strategy's devices"),
        ((other.place(params), placed), "in the state, params/w is not on this strategy's devices"),
        ((params, placed), r"strategy.place\(params\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            strategy.step(*arguments)
    strategy.step(state, placed)
    with pytest.raises(UsageError, match="used up by an earlier step"):
        strategy.step(state, placed)
    with pytest.raises(UsageError, match="twice"):
        ddpkit.parallelize(squared, SGD, "ddp", [devices[0]] * 2)
    with pytest.raises(UsageError, match="ids holds integers beyond 32 bits"):
        strategy.place({**params, "ids": np.array([2**40])})
    wrapping = ddpkit.parallelize(squared, OPTIMIZERS["lookahead"], "ddp", devices[:2])
    with pytest.raises(UsageError, match=r"optax\.lookahead"):
        train(wrapping, params, ROWS, 1)


def test_an_unplaced_batch_that_divides_works_as_it_is(devices):
    strategy = ddpkit.parallelize(squared, SGD, "ddp", devices[:2])
    _, metrics = strategy.step(strategy.place({"w": draw(5)}), ROWS)
    np.testing.assert_allclose(metrics["loss"], squared({"w": draw(5)}, ROWS).mean(), rtol=1e-5)
