from dataclasses import replace

import jax
import numpy as np
import pytest

import ddpkit
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params
from ddpkit.training.optimizers import make_optimizer, make_schedule

GPT = GPTConfig(vocab_size=11, layers=3, heads=2, width=8, context=6)
MUON = make_optimizer("muon", make_schedule(0.012, warmup=50, steps=1000))


def test_muon_treats_each_layers_matrix_on_its_own():
    params = init_params(GPT)
    update = jax.jit(lambda grads: MUON.update(grads, MUON.init(params), params)[0])
    grads, other = init_params(GPT, 1), init_params(GPT, 1)
    other["blocks"]["up"]["kernel"][0, 0, 0] *= -1  # the same norm, so the same clipping
    changed = update(grads)["blocks"]["up"]["kernel"] != update(other)["blocks"]["up"]["kernel"]
    assert changed[0, 1:].any() and not changed[1:].any()


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "n", "options"),
    [
        ("zero3", 3, {}),
        pytest.param("hybrid", 4, {"mesh": {"stage": 2, "tensor": 2}}, marks=pytest.mark.long),
    ],
)
def test_muon_on_split_and_padded_matrices_gives_the_one_device_step(name, n, options, devices):
    tokens = np.random.default_rng(0).integers(11, size=(6, 7))
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    strategy = ddpkit.parallelize(gpt_loss(GPT, unroll=True), MUON, name, devices[:n], **options)
    report = ddpkit.check(strategy, init_params(GPT), batch)
    assert report, report


def test_under_muon_adam_trains_the_adapters(devices):
    config, tokens = replace(GPT, lora=2), np.random.default_rng(0).integers(11, size=(6, 7))
    strategy = ddpkit.parallelize(config.loss(), MUON, "single", trainable=config.trainable)
    batch = strategy.place_batch({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]})
    after = strategy.gather(strategy.step(strategy.place(config.init()), batch)[0])["blocks"]["up"]
    assert after["lora_b"].all()
    np.testing.assert_array_equal(after["kernel"], init_params(GPT)["blocks"]["up"]["kernel"])
