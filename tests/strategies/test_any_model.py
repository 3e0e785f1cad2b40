"""The strategies that take any model, on the cases that train and yet come out wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ddpkit

ANY_MODEL = ["single", "pmap", "ddp", "auto", "zero1", "zero2", "zero3"]
RNG = np.random.default_rng(0)
PARAMS = {
    "hidden": RNG.normal(size=(7, 11)).astype(np.float32) / 3,
    "out": [RNG.normal(size=11).astype(np.float32) / 3, np.float32(0.5)],
}
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)


def in_ci(*names):
    """Every strategy for any model, of which CI takes only these."""
    return [pytest.param(x, marks=[pytest.mark.long] * (x not in names)) for x in ANY_MODEL]


def loss_fn(params, batch):
    weights, bias = params["out"]
    return (jnp.tanh(batch["x"] @ params["hidden"]) @ weights + bias - batch["y"]) ** 2


def make_batch(*shape):
    rng = np.random.default_rng(1)
    return {"x": rng.normal(size=(*shape, 7)), "y": rng.normal(size=shape)}


def one_device(optimizer, mean_loss, steps):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, opt_state):
        loss, grads = jax.value_and_grad(mean_loss)(params)
        extra = {"value": loss, "grad": grads, "value_fn": mean_loss}
        updates, opt_state = optimizer.update(grads, opt_state, params, **extra)
        return optax.apply_updates(params, updates), opt_state

    state = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        state = step(*state)
    return state[0]


def train(strategy, batch, steps, params=PARAMS, model_state=None):
    state, placed = strategy.place(params, model_state), strategy.place_batch(batch)
    for _ in range(steps):
        state, metrics = strategy.step(state, placed)
    return state, metrics


@pytest.mark.parametrize("n", range(1, 9))
@pytest.mark.parametrize("name", ["pmap", "ddp", "auto", "zero3"])
def test_sgd_on_any_device_count_counts_ten_examples_once_each(name, n, devices):
    batch = make_batch(10)
    strategy = ddpkit.parallelize(loss_fn, optax.sgd(0.1), name, devices[:n])
    state, _ = train(strategy, batch, 2)
    jax.tree.map(assert_close, strategy.gather(state), ten_examples_on_one_device())


@functools.cache
def ten_examples_on_one_device():
    return one_device(optax.sgd(0.1), lambda p: loss_fn(p, make_batch(10)).mean(), 2)


@pytest.mark.system
@pytest.mark.parametrize("name", in_ci("ddp", "zero3"))
def test_shards_of_seven_one_and_no_tokens_with_accumulation_and_metrics(name, devices):
    weight = np.arange(4) < np.array([4, 3, 1, 0, 0, 0])[:, None]
    batch = {**make_batch(6, 4), "weight": weight}

    def with_metric(params, batch):
        losses = loss_fn(params, batch)
        return losses, {"error": losses**0.5}

    strategy = ddpkit.parallelize(
        with_metric, optax.sgd(0.1), name, devices[:3], accumulate=2, has_aux=True, remat=True
    )
    state, metrics = train(strategy, batch, 1)
    want = one_device(optax.sgd(0.1), lambda p: loss_fn(p, batch)[weight].mean(), 1)
    jax.tree.map(assert_close, strategy.gather(state), want)
    assert_close(metrics["error"], np.sqrt(loss_fn(PARAMS, batch))[weight].mean())
    loss = strategy.evaluate(state, strategy.place_batch(batch))
    assert_close(loss, np.asarray(loss_fn(want, batch))[weight].mean())


OPTIMIZERS = {
    "clipped": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9)),
    "lamb": optax.lamb(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "masked": optax.adamw(
        0.01, weight_decay=1.0, mask=lambda params: jax.tree.map(lambda x: x.ndim == 2, params)
    ),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8)),
}


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        *(pytest.param("zero1", optimizer, marks=pytest.mark.long) for optimizer in OPTIMIZERS),
        *(("zero3", optimizer) for optimizer in OPTIMIZERS),
        ("zero2", "adafactor"),
        ("pmap", "line search"),
    ],
)
def test_optimizers_that_look_at_whole_arrays(name, optimizer, devices):
    batch, optimizer = make_batch(8), OPTIMIZERS[optimizer]
    strategy = ddpkit.parallelize(loss_fn, optimizer, name, devices[:4])
    state, _ = train(strategy, batch, 3)
    want = one_device(optimizer, lambda p: loss_fn(p, batch).mean(), 3)
    jax.tree.map(assert_close, strategy.gather(state), want)


@pytest.mark.parametrize("all_reduce", ddpkit.collectives.ALL_REDUCES)
def test_trains_through_each_hand_written_all_reduce(all_reduce, devices):
    strategy = ddpkit.parallelize(
        loss_fn, optax.sgd(0.1), "ddp", devices[:6], all_reduce=all_reduce, bucket_bytes=1000
    )
    state, _ = train(strategy, make_batch(10), 2)
    jax.tree.map(assert_close, strategy.gather(state), ten_examples_on_one_device())
    program = strategy.step.lower(state, strategy.place_batch(make_batch(10))).as_text()
    assert "collective_permute" in program


def test_a_scalar_mean_on_a_padded_batch_is_exact_or_refused(devices):
    def mean_loss(params, batch):
        return loss_fn(params, batch).mean()

    for name, n in ("ddp", 4), ("pmap", 5):
        strategy = ddpkit.parallelize(mean_loss, optax.sgd(0.1), name, devices[:n])
        state, _ = train(strategy, make_batch(10), 2)
        jax.tree.map(assert_close, strategy.gather(state), ten_examples_on_one_device())
    with pytest.raises(ddpkit.UsageError, match="one value for each example"):
        train(strategy, make_batch(11), 1)


def test_a_batch_of_no_weight_changes_nothing(devices):
    strategy = ddpkit.parallelize(loss_fn, optax.sgd(0.1), "ddp", devices)
    state, metrics = train(strategy, {**make_batch(3), "weight": np.zeros(3)}, 1)
    assert metrics["loss"] == 0
    jax.tree.map(np.testing.assert_array_equal, strategy.gather(state), PARAMS)


@pytest.mark.parametrize("name", ["pmap", "ddp"])
def test_typed_keys_travel_in_a_padded_batch(name, devices):
    def noisy(params, batch):
        noise = jax.vmap(lambda key: jax.random.normal(key, (7,)))(batch["key"])
        return loss_fn(params, {**batch, "x": batch["x"] + noise})

    batch = {**make_batch(5), "key": jax.random.split(jax.random.key(0), 5)}
    strategy = ddpkit.parallelize(noisy, optax.sgd(0.1), name, devices[:3])
    want = one_device(optax.sgd(0.1), lambda p: noisy(p, batch).mean(), 1)
    jax.tree.map(assert_close, strategy.gather(train(strategy, batch, 1)[0]), want)


@functools.cache
def network(synchronized):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(7, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs), nnx.Linear(5, 1, rngs=rngs)
    )
    model = ddpkit.sync_batch_norm(model) if synchronized else model
    graph, params, stats = nnx.split(model, nnx.Param, nnx.BatchStat)

    def loss(params, stats, batch, train=True):
        model = nnx.merge(graph, params, jax.tree.map(lambda x: x, stats))
        model.train() if train else model.eval()
        return (model(batch["x"])[:, 0] - batch["y"]) ** 2, nnx.state(model, nnx.BatchStat)

    return loss, params, stats


@pytest.mark.system
@pytest.mark.every_version
@pytest.mark.parametrize("name", in_ci("pmap", "ddp", "zero2"))
def test_batch_norm_uses_the_whole_uneven_batch(name, devices):
    batch, (plain, params, stats) = make_batch(10), network(False)

    def mean_loss(params):
        losses, new_stats = plain(params, stats, batch)
        return losses.mean(), new_stats

    grads, want_stats = jax.jit(jax.grad(mean_loss, has_aux=True))(params)
    want = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    loss = plain if name in ("auto", "zero2") else network(True)[0]
    in_eval_mode = functools.partial(loss, train=False)
    strategy = ddpkit.parallelize(
        loss, optax.sgd(0.1), name, devices[:4], has_state=True, eval_fn=in_eval_mode
    )
    state, _ = train(strategy, batch, 1, params, stats)
    whole = strategy.gather_state(state)
    jax.tree.map(assert_close, (whole.params, whole.model_state), (want, want_stats))
    assert_close(
        strategy.evaluate(state, strategy.place_batch(batch)),
        plain(want, want_stats, batch, train=False)[0].mean(),
    )


@pytest.mark.parametrize(("name", "probe"), [("pmap", True), ("ddp", False), ("zero3", False)])
def test_batch_norm_that_would_differ_by_device_is_refused(name, probe, devices):
    loss, params, stats = network(False)
    options = {"has_state": True, "probe": probe}
    strategy = ddpkit.parallelize(loss, optax.sgd(0.1), name, devices[:4], **options)
    with pytest.raises(ddpkit.UsageError, match="sync_batch_norm"):
        train(strategy, make_batch(8), 1, params, stats)


@pytest.mark.parametrize("name", ["single", "pmap", "ddp", "zero3"])
@pytest.mark.parametrize("donate", [False, True])
def test_the_callers_arrays_stay_usable(name, donate, devices):
    mine = jax.tree.map(jnp.array, PARAMS)
    strategy = ddpkit.parallelize(loss_fn, optax.adam(0.1), name, devices[:2], donate=donate)
    state, batch = strategy.place(mine), strategy.place_batch(make_batch(4))
    _, first = strategy.step(state, batch)
    assert state.params["hidden"].is_deleted() == donate
    _, again = strategy.step(strategy.place(mine) if donate else state, batch)
    assert first["loss"] == again["loss"] and first["loss"].shape == ()
    jax.tree.map(np.testing.assert_array_equal, mine, PARAMS)


@pytest.mark.parametrize("name", ANY_MODEL)
def test_later_steps_compile_nothing(name, devices, caplog):
    strategy = ddpkit.parallelize(loss_fn, optax.adam(0.1), name, devices[:3])
    state, _ = train(strategy, make_batch(6), 1)
    with jax.log_compiles():
        strategy.step(state, strategy.place_batch(make_batch(6)))
    assert "Compiling" not in caplog.text
