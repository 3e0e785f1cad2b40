"""`check` must pass what is right, fail what is wrong, and name the cause."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ddpkit
from ddpkit.models.layered import LayeredModel
from ddpkit.strategies.zero import zero1

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=3).astype(np.float32), "b": np.float32(0.3)}
BATCH = {"x": RNG.normal(size=(12, 3)), "y": RNG.normal(size=12)}


def loss_fn(params, batch):
    return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2


def centred(mean):
    def loss(params, batch):
        h = batch["x"] @ params["w"] + params["b"]
        return (h - mean(h) - batch["y"]) ** 2

    return loss


def check(devices, loss=loss_fn, batch=BATCH, optimizer=None, **options):
    strategy = ddpkit.parallelize(loss, optimizer or optax.adam(0.1), "ddp", devices[:4], **options)
    return ddpkit.check(strategy, PARAMS, batch)


def test_a_right_step_agrees_leaf_by_leaf(devices):
    report = check(devices, batch={**BATCH, "weight": np.arange(12.0)})
    assert report and not report.cause
    names = {(leaf.kind, leaf.name) for leaf in report.leaves}
    assert names >= {(kind, name) for kind in ("gradient", "new parameter") for name in "wb"}


def test_adam_on_a_gradient_that_is_only_rounding_raises_no_alarm(devices):
    assert check(devices, centred(lambda h: lax.pmean(h.mean(), ddpkit.DATA_AXIS)))


@pytest.mark.parametrize(
    ("factor", "cause"), [(4, "4 times too large: summed"), (0.25, "4 times too small: averaged")]
)
def test_a_scaled_gradient_is_found_even_under_adam(factor, cause, devices):
    def scaled(grads, axis):
        return jax.tree.map(lambda g: factor * lax.psum(g, axis), grads)

    report = check(devices, all_reduce=scaled)
    assert not report and cause in report.cause and "DIFFERS" in repr(report)


def test_a_missing_all_reduce(devices):
    assert "all-reduce is missing" in check(devices, all_reduce=lambda grads, _: grads).cause


def test_statistics_taken_on_each_device(devices):
    assert "rest of its batch" in check(devices, centred(jnp.mean), probe=False).cause


def test_one_random_key_on_every_device(devices):
    def noisy(params, batch):
        return loss_fn(params, batch) * jax.random.uniform(jax.random.key(0), batch["y"].shape)

    assert "own random key" in check(devices, noisy, probe=False).cause


def test_an_update_that_goes_wrong_after_a_right_gradient(devices):
    def shrinking(params, layouts):
        return jax.tree.map(lambda x: 0.99 * x, zero1().share(params, layouts))

    techniques = [replace(zero1(), share=shrinking)]
    strategy = ddpkit.parallelize(loss_fn, optax.sgd(0.1), techniques, devices[:3])
    report = ddpkit.check(strategy, PARAMS, BATCH)
    assert {leaf.kind for leaf in report.leaves if not leaf.agrees} == {"new parameter"}
    assert "`share` must all-gather" in report.cause


def test_compression_is_held_to_a_wider_tolerance(devices):
    report = check(devices, compress="float16")
    assert report and max(leaf.error for leaf in report.leaves) > 1e-5


def test_compare_names_nan_and_a_device_axis():
    assert "NaN" in ddpkit.compare(np.array([np.nan, 1]), np.ones(2)).cause
    with pytest.raises(ddpkit.UsageError, match="device axis"):
        ddpkit.compare(np.ones((8, 2)), np.ones(2))


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([5, 5], [1, np.inf]),
        ([np.inf], [np.inf]),
        ({"big": [1e6, 2e6], "small": [2e-3, -4e-3]}, {"big": [1e6, 2e6], "small": [1e-3, -2e-3]}),
        ({"big": [1e6, 2e6], "small": [0, 0]}, {"big": [1e6, 2e6], "small": [1e-3, -2e-3]}),
        ({"big": [1e3], "small": [0.0101, 0.0093]}, {"big": [1e3], "small": [0.0092, 0.01]}),
        ([1 + 2j], [1 - 2j]),
    ],
)
def test_compare_is_not_passed_by_infinity_a_small_leaf_or_a_real_part(got, want):
    arrays = jax.tree.map(np.array, (got, want), is_leaf=lambda x: isinstance(x, list))
    assert not ddpkit.compare(*arrays)


def test_compare_allows_a_leaf_that_is_only_rounding():
    got, want = ({"w": np.ones(3), "b": RNG.normal(0, 1e-8, 5)} for _ in range(2))
    assert ddpkit.compare(got, want)


def test_a_small_leaf_cannot_hide_a_wrong_gradient(devices):
    def faint(params, batch):
        return loss_fn({"w": params["w"], "b": 1e-8 * params["b"]}, batch)

    def forgets_b(grads, axis):
        return {**grads, "w": lax.psum(grads["w"], axis)}

    assert check(devices, faint)
    report = check(devices, faint, all_reduce=forgets_b)
    assert ("gradient", "b") in [leaf[:2] for leaf in report.leaves if not leaf.agrees]


@pytest.mark.parametrize("enters", [True, False])
def test_weights_of_zero_cannot_hide_a_missing_enter(enters, devices):
    def block(w, h, batch, layer, split):
        return h + split.leave(jnp.tanh((split.enter(h) if enters else h) @ w["up"]) @ w["down"])

    model = LayeredModel(
        lambda ends, batch, _: batch["x"] * ends["w"],
        block,
        lambda ends, h, batch, _: (h.sum(1) - batch["y"]) ** 2,
        {"blocks/up": 2, "blocks/down": 1},
    )
    blocks = {"up": np.float32(RNG.normal(size=(2, 3, 4))), "down": np.zeros((2, 4, 3), np.float32)}
    strategy = ddpkit.parallelize(model, optax.sgd(0.1), "tensor", devices[:2])
    report = ddpkit.check(strategy, {"w": PARAMS["w"], "blocks": blocks}, BATCH)
    assert report.ok == enters
    assert enters or "split.enter is missing" in report.cause


def test_a_gradient_of_zero_proves_nothing(devices):
    assert "proves nothing" in check(devices, batch={**BATCH, "weight": np.zeros(12)}).cause


def test_a_summed_loss_is_named(devices):
    report = check(devices, lambda params, batch: loss_fn(params, batch).sum(), probe=False)
    assert "loss differs, because it is a sum or a count" in report.cause


def test_metrics_and_eval_fn_are_covered(devices):
    def with_metric(reduce):
        return lambda params, batch: (loss_fn(params, batch), {"worst": reduce(batch["y"])})

    right = check(devices, with_metric(abs), has_aux=True, eval_fn=with_metric(jnp.mean))
    assert right and {"metric", "evaluation metric"} <= {leaf.kind for leaf in right.leaves}
    assert "metric worst" in check(devices, with_metric(jnp.max), has_aux=True, probe=False).cause
    report = check(
        devices, with_metric(abs), has_aux=True, eval_fn=with_metric(jnp.max), probe=False
    )
    assert report.cause.startswith("in eval_fn, the metric worst")


@pytest.mark.parametrize("name", ["single", "ddp"])
def test_precision_is_named_when_it_is_the_cause(name, devices):
    def delicate(params, batch):
        return (params["w"].astype(jnp.float32).sum() - 1000 + 0 * batch["y"]) ** 2

    strategy = ddpkit.parallelize(delicate, optax.sgd(0.1), name, devices[:2], precision="bfloat16")
    report = ddpkit.check(strategy, {"w": np.float32([1001.3])}, BATCH)
    assert not report and "rounding to 16 bits" in report.cause
