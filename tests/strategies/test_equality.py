"""`check` must pass what is right, fail what is wrong, and name the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ddpkit
from ddpkit.strategies.ddp import DDP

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
    assert "all-reduce missing" in check(devices, all_reduce=lambda grads, _: grads).cause


def test_statistics_taken_on_each_device(devices):
    assert "rest of its batch" in check(devices, centred(jnp.mean)).cause


def test_one_random_key_on_every_device(devices):
    def noisy(params, batch):
        return loss_fn(params, batch) * jax.random.uniform(jax.random.key(0), batch["y"].shape)

    assert "own random key" in check(devices, noisy).cause


def test_an_update_that_goes_wrong_after_a_right_gradient(devices):
    class Shrinking(DDP):
        def for_optimizer(self, state):
            return jax.tree.map(lambda x: (x * 0.99).astype(x.dtype), state)

    report = ddpkit.check(Shrinking(loss_fn, optax.sgd(0.1), devices[:4]), PARAMS, BATCH)
    assert not report and "the gradients agree" in report.cause


def test_compression_is_held_to_a_wider_tolerance(devices):
    report = check(devices, compress="float16")
    assert report and max(leaf.error for leaf in report.leaves) > 1e-5


def test_compare_names_nan_and_a_device_axis():
    assert "NaN" in ddpkit.compare(np.array([np.nan, 1]), np.ones(2)).cause
    with pytest.raises(ddpkit.UsageError, match="device axis"):
        ddpkit.compare(np.ones((8, 2)), np.ones(2))
