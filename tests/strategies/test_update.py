import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ddpkit
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params
from ddpkit.strategies.engine import precision


def linear_loss(params, batch):
    return (batch["x"].astype(params.dtype) * params).astype(jnp.float32) * batch["gain"]


def step(strategy, state, gain):
    batch = {"x": np.ones(4), "gain": np.full(4, gain)}
    return strategy.step(state, strategy.place_batch(batch))


@pytest.mark.parametrize("name", ["pmap", "ddp", "zero1", "zero3"])
def test_updates_too_small_for_16_bits_add_up_in_the_master_weights(name, devices):
    strategy = ddpkit.parallelize(
        linear_loss, optax.sgd(1e-4), name, devices[:2], precision="bfloat16"
    )
    state = strategy.place(np.float32(1))
    for _ in range(10):
        state, _ = step(strategy, state, 1.0)
    assert state.params.dtype == jnp.bfloat16
    np.testing.assert_allclose(strategy.gather(state), np.float32(0.999), rtol=1e-6, strict=True)


def test_loss_scaling_keeps_a_gradient_that_float16_would_lose(devices):
    assert np.float16(1e-8) == 0
    strategy = ddpkit.parallelize(
        linear_loss, optax.sgd(1), "ddp", devices[:2], precision="float16"
    )
    _, metrics = step(strategy, strategy.place(np.float32(1)), 1e-8)
    np.testing.assert_allclose(metrics["grad_norm"], 1e-8, rtol=1e-3)


def test_an_overflow_skips_the_step_and_halves_the_scale_which_later_grows(devices, monkeypatch):
    monkeypatch.setattr(precision, "STEPS_BEFORE_DOUBLING", 2)
    strategy = ddpkit.parallelize(
        linear_loss, optax.adam(0.1), "ddp", devices[:2], precision="float16"
    )
    state, metrics = step(strategy, strategy.place(np.float32(1)), 100.0)
    whole = strategy.gather_state(state)
    assert metrics["skipped"] and whole.params == 1 and whole.opt_state[0].count == 0
    state, scales = strategy.place_state(whole), []
    for _ in range(3):
        state, metrics = step(strategy, state, 0.1)
        scales.append(float(metrics["loss_scale"]))
    assert scales == [2**14, 2**14, 2**15] and not metrics["skipped"]


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float16"), ("8.0", "bfloat16")])
def test_mixed_chooses_by_device(capability, dtype):
    gpu = type("Gpu", (), {"compute_capability": capability})
    assert precision.half_dtype("mixed", gpu) == jnp.dtype(dtype)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "n", "options"),
    [
        ("zero2", 3, {"precision": "bfloat16", "accumulate": 2}),
        ("hybrid", 4, {"precision": "float16", "mesh": {"stage": 2, "tensor": 2}}),
    ],
)
def test_the_gpt_in_16_bits_has_the_float32_gradient(name, n, options, devices):
    config = GPTConfig(vocab_size=11, layers=2, heads=2, width=16, context=8)
    tokens = np.random.default_rng(0).integers(11, size=(16, 9))
    params, batch = init_params(config), {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    strategy = ddpkit.parallelize(gpt_loss(config), optax.sgd(0.1), name, devices[:n], **options)
    got = strategy.gradients(strategy.place(params), strategy.place_batch(batch))
    want = jax.jit(jax.grad(lambda params: gpt_loss(config)(params, batch).mean()))(params)
    assert ddpkit.compare(got, want, tolerance=0.05)
    assert not ddpkit.compare(got, want, tolerance=1e-5)
