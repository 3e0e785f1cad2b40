"""A step equals one device's, or it refuses before its first update and names the true cause."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import ddpkit
from ddpkit import MismatchWarning, UsageError
from ddpkit.fusion import compressed
from ddpkit.models.gpt import GPTConfig
from ddpkit.models.layered import LayeredModel
from ddpkit.models.llama import LlamaConfig
from ddpkit.strategies.probe import diagnosis

SGD = optax.sgd(0.1)
REFUSED = "would not compute what one device does.*"


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


PARAMS = {"w": draw(3)}
BATCH = {"x": draw(16, 3), "y": draw(16), "mask": np.float32(np.arange(16) < 5)}
BLANK = jax.tree.map(np.ones_like, BATCH)  # every way to split it gives the same result


def squared(p, b):
    return (b["x"].astype(p["w"].dtype) @ p["w"] - b["y"]) ** 2


def masked_mean(p, b):
    return (squared(p, b) * b["mask"]).sum() / jnp.maximum(b["mask"].sum(), 1)


def contrastive(p, b):
    return -jnp.diagonal(jax.nn.log_softmax((b["x"] * p["w"]) @ b["x"].T))


def dropped(p, b):
    keep = jax.random.bernoulli(jax.random.key(0), 0.5, b["x"].shape)
    return squared(p, {**b, "x": b["x"] * keep})


@jax.custom_vjp
def centred_backward(h):
    return h


centred_backward.defvjp(lambda h: (h, None), lambda _, grad: (grad - grad.mean(),))

WRONG = {
    "masked mean": (masked_mean, "a mean over a mask"),
    "sum": (lambda p, b: squared(p, b).sum(), "a sum or a count"),
    "divided by the size": (lambda p, b: squared(p, b) / len(b["x"]), "uses the batch size"),
    "contrastive": (contrastive, "depends on the rest of its batch"),
    "dropout": (dropped, "own random key"),
    "mean of dropout": (lambda p, b: dropped(p, b).mean(), "own random key"),
    "root of a mean": (lambda p, b: squared(p, b).mean() ** 0.5, "rest of its batch"),
    "custom derivative": (lambda p, b: centred_backward(b["x"] @ p["w"]) ** 2, "gradient of w"),
}


def first_step(loss_fn, name, devices, params=PARAMS, batch=BATCH, **options):
    strategy = ddpkit.parallelize(loss_fn, SGD, name, devices, **options)
    state, metrics = strategy.step(strategy.place(params), strategy.place_batch(batch))
    return strategy.gather(state), metrics


def one_device(loss_fn, params, batches):
    gradient = jax.jit(jax.grad(lambda p, b: loss_fn(p, b).mean()))
    for batch in batches:
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(params, batch))
    return params


def assert_exact(loss_fn, name, devices, params=PARAMS, batch=BATCH, **options):
    got, _ = first_step(loss_fn, name, devices, params, batch, **options)
    for x, want in zip(
        *map(jax.tree.leaves, (got, one_device(loss_fn, params, [batch]))), strict=True
    ):
        np.testing.assert_allclose(x, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", WRONG)
def test_ddp_and_zero_are_exact_for_each_kind_on_a_batch_that_does_not_divide(kind, devices):
    name = ["ddp", "zero1", "zero2", "zero3"][list(WRONG).index(kind) % 4]
    loss_fn, batch = WRONG[kind][0], jax.tree.map(lambda x: x[:10], BATCH)
    strategy = ddpkit.parallelize(loss_fn, SGD, name, devices[:3])
    state, placed = strategy.place(PARAMS), strategy.place_batch(batch)
    np.testing.assert_allclose(
        strategy.evaluate(state, placed), loss_fn(PARAMS, batch).mean(), 1e-5
    )
    got = strategy.gather(strategy.step(state, placed)[0])
    np.testing.assert_allclose(got["w"], one_device(loss_fn, PARAMS, [batch])["w"], atol=1e-5)
    assert "the compiler partitions it" in strategy.notes[-1]


@pytest.mark.parametrize("kind", WRONG)
def test_elsewhere_each_kind_is_refused_whatever_the_values_and_the_state_is_kept(kind, devices):
    name, n, options = [
        ("single", 1, {"accumulate": 4}),
        ("pmap", 4, {"precision": "bfloat16"}),
        ("ddp", 2, {"all_reduce": "ring"}),
    ][list(WRONG).index(kind) % 3]
    loss_fn, cause = WRONG[kind]
    strategy = ddpkit.parallelize(loss_fn, SGD, name, devices[:n], donate=True, **options)
    state = strategy.place({"w": np.zeros(3)})
    with pytest.raises(UsageError, match=f'{REFUSED}{cause}.*"auto".*probe=False'):
        strategy.step(state, strategy.place_batch(BLANK))
    assert strategy.gather_state(state).step == 0


def test_probe_false_gives_the_unchecked_step(devices):
    for name in "ddp", "pmap":
        _, metrics = first_step(masked_mean, name, devices[:2], probe=False)
        np.testing.assert_allclose(metrics["loss"], masked_mean(PARAMS, BATCH) / 2, rtol=1e-5)


def test_a_step_under_the_users_own_jit_is_exact_or_refused_too(devices):
    def jitted_step(name):
        strategy = ddpkit.parallelize(masked_mean, SGD, "ddp", devices[:2], all_reduce=name)
        step = jax.jit(lambda *args: strategy.step(*args)[1]["loss"])
        return step(strategy.place(PARAMS), strategy.place_batch(BATCH))

    np.testing.assert_allclose(jitted_step("psum"), masked_mean(PARAMS, BATCH), rtol=1e-5)
    with pytest.raises(UsageError, match=REFUSED):
        jitted_step("ring")


@pytest.mark.parametrize("ignored", [0, -100, 50256, np.nan])
def test_a_label_that_is_ignored_need_not_be_in_the_first_batch(ignored, devices):
    def loss_fn(p, b):
        keep = ~jnp.isnan(b["y"]) if np.isnan(ignored) else b["y"] != ignored
        return squared(p, {**b, "y": jnp.where(keep, b["y"], 0)}) @ keep / keep.sum()

    batch = {"x": BATCH["x"], "y": np.ones(16, type(ignored))}
    with pytest.raises(UsageError, match="a mean over a mask"):
        first_step(loss_fn, "single", devices, batch=batch, accumulate=2)


@pytest.mark.parametrize(
    "scaled",
    [lambda x: 1e-3 * x, lambda x: x * -1e-9, jax.jit(lambda x: np.float32(1e-20) * x)],
    ids=["small", "tiny and negative", "under jit"],
)
def test_the_size_of_a_coefficient_does_not_change_the_verdict(scaled, devices):
    def with_term(term):
        return lambda p, b: squared(p, b) + scaled(term(p, b))

    with pytest.raises(UsageError, match="rest of its batch"):
        first_step(with_term(contrastive), "single", devices, accumulate=2)
    assert_exact(with_term(INNOCENT["indexing"]), "single", devices, accumulate=2)


def test_a_mean_over_many_examples_is_not_taken_for_a_small_coefficient(devices):
    batch = {"x": draw(400, 3), "y": draw(400)}
    assert_exact(
        lambda p, b: squared(p, b).sum() * (1 / len(b["x"])), "pmap", devices[:2], batch=batch
    )


INDEPENDENT = {
    "a scalar mean": lambda p, b: squared(p, b).mean(),
    "a penalty": lambda p, b: 2 * squared(p, b).mean() + (p["w"] ** 2).sum(),
    "labels": lambda p, b: optax.softmax_cross_entropy_with_integer_labels(
        jax.nn.relu(b["x"] * p["w"]), jnp.int32(b["mask"])
    ),
    "top_k and cumsum": lambda p, b: lax.top_k(jnp.cumsum(b["x"] * p["w"], 1), 2)[0],
    "a scan": lambda p, b: lax.scan(lambda h, w: (jnp.tanh(h * w), None), b["y"], p["w"])[0],
    "flattened": lambda p, b: jnp.sin((b["x"] * p["w"]).reshape(-1)).reshape(-1, 3).at[:, 0].set(1),
    "a convolution": lambda p, b: jax.vmap(jnp.convolve, (0, None))(b["x"], p["w"]),
}
INNOCENT = {
    "indexing": lambda p, b: (b["x"] * p["w"])[jnp.arange(len(b["x"])), jnp.int32(b["y"] > 0)],
    "a mean that cancels": lambda p, b: (b["x"] @ p["w"] * 0 + b["y"]).sum() * (1 / len(b["x"])),
    "pairs of rows": lambda p, b: jnp.repeat(squared(p, b).reshape(-1, 2).prod(1), 2),
    "a coefficient of zero": lambda p, b: squared(p, b) + 0 * contrastive(p, b),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_an_ordinary_loss_is_proved_independent_and_keeps_its_own_step(kind, devices):
    strategy = ddpkit.parallelize(INDEPENDENT[kind], SGD, "ddp", devices[:4])
    program = strategy.step.lower(strategy.place(PARAMS), strategy.place_batch(BATCH))
    assert not strategy.notes and "all_reduce" in program.as_text()


@pytest.mark.parametrize("kind", [GPTConfig, LlamaConfig])
def test_our_models_are_proved_independent(kind, devices):
    more = {"kv_heads": 1, "mlp_width": 8, "head_width": 4} if kind is LlamaConfig else {}
    config = kind(11, 2, 2, 8, 5, dropout=0.1, lora=2, **more)
    strategy = ddpkit.parallelize(config.loss(), SGD, "ddp", devices[:4])
    batch = dict.fromkeys(["inputs", "targets"], np.zeros((4, 5), np.int32))
    batch["key"] = np.zeros((4, 2), np.uint32)
    strategy.step.lower(strategy.place(config.init()), strategy.place_batch(batch))
    assert not strategy.notes


MOVES = {
    "roll": lambda x: jnp.roll(x, 1, 0),
    "reverse": lambda x: x[::-1],
    "sort": lambda x: jnp.sort(x, 0),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "scrambling reshape": lambda x: x.reshape(3, -1).T,
    "first row": lambda x: x.at[0].set(0),
    "update": lambda x: lax.dynamic_update_slice(x, jnp.ones((1, 3)), (0, 0)),
    "shift": lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "convolution": lambda x: jnp.convolve(x[:, 0], jnp.ones(2), "same")[:, None],
    "fft": lambda x: jnp.fft.fft(x.T).real.T,
    "lookup": lambda x: x[jnp.int32(x[:, 0] > 0)],
    "position": lambda x: x * jnp.arange(len(x))[:, None],
    "table": lambda x: jax.jit(lambda x: x * np.arange(len(x))[:, None])(x),
    "scan": lambda x: lax.scan(lambda h, row: (h + row, h), jnp.zeros(3), x)[1],
    "branch on the size": lambda x: x if len(x) > 4 else -x,
    "device": lambda x: x * lax.axis_index("data"),
    "device count": lambda x: x * lax.psum(1, "data"),
    "under checkpoint": jax.checkpoint(lambda x: x - x.max()),
    "in a branch": lambda x: lax.cond(True, lambda: x, lambda: x / x.sum()),
}


@pytest.mark.parametrize("kind", MOVES)
def test_no_way_of_mixing_examples_is_taken_for_independent(kind, devices):
    strategy = ddpkit.parallelize(
        lambda p, b: MOVES[kind](b["x"]) * p["w"], SGD, "ddp", devices[:4]
    )
    jax.eval_shape(strategy.step, strategy.place(PARAMS), strategy.place_batch(BATCH))
    assert "the compiler partitions it" in strategy.notes[0]


@pytest.mark.parametrize("kind", INNOCENT)
def test_what_only_looks_coupled_keeps_working(kind, devices):
    def with_accuracy(p, b):
        return INNOCENT[kind](p, b), {"accuracy": ((b["x"] @ p["w"] > 0) == (b["y"] > 0)).mean()}

    assert_exact(INNOCENT[kind], "ddp", devices[:2], all_reduce="ring")
    _, metrics = first_step(with_accuracy, "pmap", devices[:4], has_aux=True, precision="bfloat16")
    assert metrics["accuracy"] == ((BATCH["x"] @ PARAMS["w"] > 0) == (BATCH["y"] > 0)).mean()


@pytest.mark.parametrize("name", ["ddp", "pmap"])
def test_a_loss_that_names_the_size_of_a_shard_is_compared_with_a_shuffled_batch(name, devices):
    _, metrics = first_step(lambda p, b: squared(p, b).reshape(4), name, devices[:4])
    np.testing.assert_allclose(metrics["loss"], squared(PARAMS, BATCH).mean(), rtol=1e-5)
    with pytest.raises(UsageError, match=REFUSED):
        first_step(lambda p, b: contrastive(p, b).reshape(4), name, devices[:4])


@pytest.mark.parametrize("name", ["auto", "ddp"])
def test_any_metric_is_reported_as_it_is(name, devices):
    def loss_fn(p, b):
        signs = jax.nn.one_hot(jnp.int32(b["y"] > 0), 2).sum(0)
        return squared(p, b), {"signs": signs, "most": b["y"].max()}

    batch = {"x": BATCH["x"][:10], "y": BATCH["y"][:10]}
    _, metrics = first_step(loss_fn, name, devices, batch=batch, has_aux=True)
    assert metrics["most"] == batch["y"].max()
    assert metrics["signs"].tolist() == [(batch["y"] <= 0).sum(), (batch["y"] > 0).sum()]


def test_a_metric_that_is_no_mean_is_refused_in_eval_fn_too(devices):
    def loss_fn(p, b, reduce=jnp.mean):
        return squared(p, b), {"size": reduce(abs(b["y"]))}

    options = {"has_aux": True, "eval_fn": lambda p, b: loss_fn(p, b, jnp.max)}
    strategy = ddpkit.parallelize(loss_fn, SGD, "pmap", devices[:4], **options)
    state, batch = strategy.place(PARAMS), strategy.place_batch(BATCH)
    strategy.step(state, batch)
    with pytest.raises(UsageError, match=r"metric size.*a maximum"):
        strategy.evaluate(state, batch)


def test_a_weight_that_is_a_feature_is_refused_at_any_step_and_a_mask_is_not(devices):
    strategy = ddpkit.parallelize(lambda p, b: squared(p, b) * b["weight"], SGD, "ddp", devices)
    state = strategy.place(PARAMS)
    strategy.step(state, strategy.place_batch({**BATCH, "weight": BATCH["mask"]}))
    weighted = {**BATCH, "weight": np.arange(16)}
    with pytest.raises(UsageError, match=r'reads batch\["weight"\]'):
        strategy.step(state, strategy.place_batch(weighted))
    first_step(lambda p, b: squared(p, b) * (b["weight"] > 0), "ddp", devices, batch=weighted)


def gathered_contrastive(p, b):
    everyone = lax.all_gather(b["x"], ddpkit.DATA_AXIS, tiled=True)
    return jax.nn.logsumexp((b["x"] * p["w"]) @ everyone.T, axis=1)


def test_a_loss_that_gathers_the_batch_is_right_until_a_later_batch_is_padded(devices):
    strategy = ddpkit.parallelize(gathered_contrastive, SGD, "pmap", devices[:4])
    state, _ = strategy.step(strategy.place(PARAMS), strategy.place_batch(BATCH))
    with pytest.raises(UsageError, match="also sees the padding"):
        strategy.step(state, strategy.place_batch(jax.tree.map(lambda x: x[:7], BATCH)))


def test_dropout_beside_a_collective_is_not_blamed_on_the_batch_size(devices):
    with pytest.raises(UsageError, match="own random key"):
        first_step(lambda p, b: gathered_contrastive(p, b) * dropped(p, b), "pmap", devices[:4])


def test_a_state_that_counts_examples_is_right_or_refused(devices):
    def counted(name):
        def loss_fn(p, seen, b):
            return squared(p, b), seen + lax.psum(jnp.ones(len(b["x"])).sum(), ddpkit.DATA_AXIS)

        strategy = ddpkit.parallelize(loss_fn, SGD, name, devices[:4], has_state=True)
        batch = strategy.place_batch(jax.tree.map(lambda x: x[:5], BATCH))
        return strategy.step(strategy.place(PARAMS, np.float32(0)), batch)[0].model_state

    assert counted("ddp") == 5
    with pytest.raises(UsageError, match="model state counts or sums examples"):
        counted("pmap")


@pytest.mark.parametrize(
    "all_reduce",
    [
        lambda grads, axis: grads,
        lax.pmean,
        lambda grads, axis: {"w": lax.psum(grads["w"], axis) * (lax.axis_index(axis) == 0)},
    ],
    ids=["missing", "a mean", "only to rank 0"],
)
def test_a_wrong_all_reduce_is_refused(all_reduce, devices):
    with pytest.raises(UsageError, match="all-reduce is missing, incomplete or scaled"):
        first_step(squared, "ddp", devices[:4], all_reduce=all_reduce)


def test_compression_that_was_asked_for_is_no_fault(devices):
    halved = compressed(lax.psum, "bfloat16")
    for options in {"compress": "bfloat16"}, {"all_reduce": halved}:
        got, _ = first_step(INNOCENT["indexing"], "ddp", devices[:4], **options)
        want = one_device(INNOCENT["indexing"], PARAMS, [BATCH])
        np.testing.assert_allclose(got["w"], want["w"], atol=1e-2)


def mlp(split_axes, enter=True, leave=True, head=lambda ends, h, b, _: h.var(1)):
    def block(w, h, batch, layer, split):
        partial = jnp.tanh((split.enter(h) if enter else h) @ w["up"]) @ w["down"]
        return h + (split.leave(partial) if leave else partial)

    return LayeredModel(lambda ends, b, _: b["x"] * ends["w"], block, head, split_axes)


STACK = {**PARAMS, "blocks": {"up": draw(4, 3, 4), "down": np.zeros((4, 4, 3), np.float32)}}
CUTS = {"blocks/up": 2, "blocks/down": 1}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large step is compared as a smaller copy, whose reference the compiler partitions."""
    if request.param == "large":
        monkeypatch.setattr(diagnosis, "_LARGE", 0)


def test_a_missing_enter_or_leave_is_refused_though_zero_weights_hide_it(any_size, devices):
    with pytest.raises(UsageError, match=r"gradient of .* split\.enter is missing"):
        first_step(mlp(CUTS, enter=False), "tensor", devices[:2], STACK)
    with pytest.raises(UsageError, match=r"split\.leave after each partial sum"):
        first_step(mlp(CUTS, leave=False), "tensor", devices[:2], STACK)


def test_a_pipeline_names_the_true_cause_and_passes_what_is_right(any_size, devices):
    def centred(ends, h, b, _):
        return (h - 1e-9 * h.mean(0)).var(1)

    def indexed(ends, h, b, _):
        return 0.01 * h[jnp.arange(len(h)), jnp.int32(b["mask"] > 0)] ** 2

    options = {"mesh": {"data": 2, "stage": 2, "tensor": 2}, "zero": 3, "params": STACK}
    assert_exact(mlp(CUTS, head=indexed), "hybrid", devices, **options)
    with pytest.raises(UsageError, match="batch statistics"):
        first_step(mlp(CUTS, head=centred), "hybrid", devices, **options)
    with pytest.raises(UsageError, match=r"split\.enter is missing"):
        first_step(mlp(CUTS, enter=False, head=indexed), "hybrid", devices, **options)


def test_tensor_parallelism_alone_takes_a_loss_that_needs_several_examples(devices):
    def standardized(ends, h, b, _):
        return (h / h.std(0) - b["x"]) ** 2

    assert_exact(mlp(CUTS, head=standardized), "tensor", devices[:2], STACK)
    with pytest.raises(UsageError, match=r"split\.enter is missing"):
        first_step(mlp(CUTS, enter=False, head=standardized), "tensor", devices[:2], STACK)


def test_a_weighted_loss_that_names_the_global_batch_size_is_exact(devices):
    def loss_fn(p, b):
        return contrastive(p, b).reshape(16)

    _, metrics = first_step(loss_fn, "ddp", devices, batch={**BATCH, "weight": np.arange(16)})
    want = np.average(contrastive(PARAMS, BATCH), weights=np.arange(16))
    np.testing.assert_allclose(metrics["loss"], want, rtol=1e-5)


def test_zero1_with_uneven_shards_is_probed_on_unpadded_parameters(any_size, devices):
    assert_exact(INNOCENT["indexing"], "zero1", devices[:2], accumulate=2)
    mesh = {"data": 2, "tensor": 2}
    assert_exact(mlp(CUTS), "tensor", devices[:4], STACK, mesh=mesh, zero=2)


def test_a_term_that_is_nan_on_an_empty_shard_is_refused_even_times_zero(devices):
    with pytest.raises(UsageError, match="a mean over a mask"):
        first_step(lambda p, b: squared(p, b) + 0 / b["mask"].sum(), "pmap", devices[:2])


def test_a_complex_constant_does_not_stop_the_probe(devices):
    assert_exact(lambda p, b: abs(INNOCENT["indexing"](p, b) + 2j), "pmap", devices[:2])


def test_a_misspelled_name_in_split_axes_is_named_and_its_wrong_step_refused(devices):
    strategy = ddpkit.parallelize(mlp({"block/up": 2}), SGD, "tensor", devices[:2])
    with pytest.warns(
        MismatchWarning, match=r"'block/up', which is no parameter \(is it 'blocks/up'"
    ):
        state = strategy.place(STACK)
    with pytest.raises(UsageError, match="each sharded matrix in split_axes"):
        strategy.step(state, strategy.place_batch(BATCH))


def test_no_option_of_hybrid_is_silently_ignored(devices):
    def make(**options):
        return ddpkit.parallelize(
            mlp(CUTS), SGD, "hybrid", devices[:2], mesh={"tensor": 2}, **options
        )

    strategy = make(all_reduce="ring")
    program = strategy.step.lower(strategy.place(STACK), strategy.place_batch(BATCH)).as_text()
    assert "collective_permute" in program
    for option in ({"compress": "float16"}, {"zero": 1}):
        with pytest.warns(UserWarning, match="does nothing"):
            make(**option)
    with warnings.catch_warnings(action="error"):
        make()


def test_trainable_takes_only_booleans(devices):
    with pytest.raises(UsageError, match="no True or False for 'w'"):
        first_step(squared, "ddp", devices, trainable=lambda name: "freeze")


def shared_noise(h, b):
    return h * jax.random.normal(jax.random.key(1), h.shape)


def own_noise(h, b):
    return h * jax.vmap(lambda key: jax.random.normal(key, h.shape[1:]))(b["key"])


def balance(h, b):
    gates = jax.nn.softmax(h)
    return h * 0 + (jax.nn.one_hot(gates.argmax(-1), 3).mean(0) * gates.mean(0)).sum()


def gradient_only(h, b):
    return (h - lax.stop_gradient(h)) * lax.stop_gradient(h.max(0))


# Each maps the activations and the batch to a term of the loss.
SEPARATE = {
    "square": lambda h, b: h**2,
    "mask": lambda h, b: h * b["mask"][:, None],
    "layer norm": lambda h, b: jax.nn.standardize(h) * b["x"],
    "own keys": own_noise,
    "stop_gradient": lambda h, b: h * lax.stop_gradient(h),
    "indexing": lambda h, b: h * h[jnp.arange(len(h)), jnp.int32(b["mask"] > 0)][:, None],
}
COUPLED = {
    "masked mean": lambda h, b: h * b["mask"][:, None] / b["mask"].mean(),
    "batch norm": lambda h, b: (h - h.mean(0)) ** 2,
    "shared key": shared_noise,
    "balance": balance,
    "gradient only": gradient_only,
    "batch size": lambda h, b: h / len(h),
}
COEFFICIENTS = {
    "one": lambda p, b: 1.0,
    "small": lambda p, b: 1e-2,
    "tiny": lambda p, b: 1e-7,
    "zero": lambda p, b: 0.0,
    "a weight that starts at zero": lambda p, b: p["gate"],
    "a schedule that starts at zero": lambda p, b: b["step"][:, None] / 2,
}
WAYS = [
    *((name, {}) for name in ("ddp", "zero1", "zero2", "zero3", "pmap")),
    ("ddp", {"all_reduce": "ring"}),
    ("zero3", {"accumulate": 2}),
    ("auto", {"accumulate": 2}),
]


def exact_or_refused(devices, terms, way, n, size):
    """Each term has weights of its own, so a small coefficient cannot hide behind another term."""

    def loss_fn(p, b):
        total = (b["x"] @ p["w"] - b["y"])[:, None] ** 2
        for weights, (term, coefficient) in zip(p["terms"], terms, strict=True):
            h = jnp.tanh(b["x"] @ (weights + draw(3, 3)))
            total += COEFFICIENTS[coefficient](p, b) * (SEPARATE | COUPLED)[term](h, b)
        return total.mean(1)

    def batch(step):  # the first has no padding
        return {
            "x": draw(size, 3, seed=step),
            "y": draw(size, seed=step),
            "mask": np.float32(np.arange(size) < size - 2 * step),
            "key": jax.random.split(jax.random.key(step), size),
            "step": np.full(size, step),
        }

    params = {**PARAMS, "gate": np.float32(0), "terms": [np.zeros((3, 3), np.float32)] * len(terms)}
    strategy = ddpkit.parallelize(loss_fn, SGD, way[0], devices[:n], **way[1])
    state = strategy.place(params)
    try:
        state, _ = strategy.step(state, strategy.place_batch(batch(0)))
    except UsageError as error:
        assert "would not compute what one device does" in str(error)
        assert way[1] or way[0] == "pmap"
        # On an empty shard a masked mean is NaN, and so is its product with zero.
        assert any(t in COUPLED and (c != "zero" or t == "masked mean") for t, c in terms)
        return
    for step in 1, 2:
        state, _ = strategy.step(state, strategy.place_batch(batch(step)))
    want = one_device(loss_fn, params, map(batch, range(3)))
    for got, x, start in zip(
        *map(jax.tree.leaves, (strategy.gather(state), want, params)), strict=True
    ):
        assert np.abs(got - x).max() <= 1e-3 * np.abs(x - start).max()


any_loss = given(
    terms=st.lists(
        st.tuples(st.sampled_from([*COUPLED, *SEPARATE]), st.sampled_from([*COEFFICIENTS])),
        min_size=1,
        max_size=3,
    ),
    way=st.sampled_from(WAYS),
    n=st.integers(2, 4),
    size=st.sampled_from([8, 11, 24]),
)


@pytest.mark.system
@settings(max_examples=15)
@any_loss
def test_any_loss_equals_one_device_or_is_refused(devices, **case):
    exact_or_refused(devices, **case)


@pytest.mark.long
@settings(max_examples=300)
@any_loss
def test_many_losses_equal_one_device_or_are_refused(devices, **case):
    exact_or_refused(devices, **case)
