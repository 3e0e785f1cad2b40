"""What the core must carry without a change: new axes, and activations that are a pytree."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ddpkit
from ddpkit.costs.memory import held_bytes
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params
from ddpkit.models.layered import LayeredModel, positions
from ddpkit.strategies import Technique
from ddpkit.strategies.ddp import data_parallel
from ddpkit.strategies.zero import zero3

SGD = optax.sgd(0.1)


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def assert_one_step_is_one_devices(strategy, params, batch, mean_loss):
    state, metrics = strategy.step(strategy.place(params), strategy.place_batch(batch))
    loss, grads = jax.jit(jax.value_and_grad(mean_loss))(params)
    np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-5)
    for got, old, grad in zip(
        *map(jax.tree.leaves, (strategy.gather(state), params, grads)), strict=True
    ):
        np.testing.assert_allclose(got, old - 0.1 * np.asarray(grad), atol=1e-6)
    return state


@pytest.mark.parametrize("along_data", [data_parallel, zero3])
def test_an_axis_that_cuts_sequences(along_data, devices):
    def loss_fn(params, batch):
        h = params["tokens"][batch["inputs"]] + params["places"][positions(batch)]
        return (h**2).sum(-1)

    sequences = Technique(
        "context",
        batch_axis=1,
        reduce=lambda grads, _: lax.psum(grads, "context"),
    )
    params = {"tokens": draw(5, 4), "places": draw(8, 4)}
    inputs = np.random.default_rng(0).integers(5, size=(3, 8))
    weight = np.float32(np.arange(8) < np.array([[8], [1], [5]]))
    batch = {"inputs": inputs, "weight": weight, "positions": np.tile(np.arange(8), (3, 1))}
    strategy = ddpkit.parallelize(
        loss_fn, SGD, [along_data(), sequences], devices, mesh={"data": 2, "context": 4}
    )
    assert strategy.place_batch(batch)["inputs"].addressable_shards[0].data.shape == (2, 2)
    assert_one_step_is_one_devices(
        strategy, params, batch, lambda p: (loss_fn(p, batch) * weight).sum() / weight.sum()
    )


def test_an_axis_that_cuts_both_examples_and_experts(devices):
    def loss_fn(params, batch, axis=None):
        x = lax.all_gather(batch["x"], axis, tiled=True) if axis else batch["x"]
        y = jnp.tanh(jnp.einsum("bi,eio->ebo", x, params["experts"])).sum(0)
        y = lax.psum_scatter(y, axis, tiled=True) if axis else y
        return (y @ params["out"]) ** 2

    experts = Technique(
        "expert",
        batch_axis=0,
        cut=lambda leaf: leaf.cut_evenly(0) if leaf.name == "experts" else None,
        run=lambda passes, work: passes(
            replace(work, loss_fn=lambda *args: work.loss_fn(*args, axis="expert"))
        ),
        reduce=lambda grads, _: {**grads, "out": lax.psum(grads["out"], "expert")},
    )
    params, batch = {"experts": draw(4, 3, 5), "out": draw(5)}, {"x": draw(11, 3)}
    strategy = ddpkit.parallelize(
        loss_fn, SGD, [data_parallel(), experts], devices, mesh={"data": 2, "expert": 4}
    )
    state = assert_one_step_is_one_devices(
        strategy, params, batch, lambda p: loss_fn(p, batch).mean()
    )
    assert held_bytes(state.params["experts"]) == params["experts"].nbytes / 4


def test_two_techniques_may_not_cut_one_axis(devices):
    both = [Technique(axis, cut=lambda leaf: leaf.cut_evenly(0)) for axis in "ab"]
    strategy = ddpkit.parallelize(lambda p, b: 0, SGD, both, devices[:4], mesh={"a": 2, "b": 2})
    with pytest.raises(ddpkit.UsageError, match="two techniques shard axis 0 of w"):
        strategy.place({"w": draw(4)})


@pytest.mark.parametrize(
    ("name", "options"),
    [("1f1b", {"mesh": {"data": 2, "stage": 2}, "zero": 3}), ("gpipe", {}), ("zero2", {})],
)
def test_activations_may_be_a_pytree_with_integers(name, options, devices):
    def embed(ends, batch, split):
        x = batch["x"] @ ends["first"]
        return {"x": x, "penalty": jnp.zeros(len(x)), "turn": batch["turn"]}

    def block(weights, h, batch, layer, split):
        x = jnp.tanh(h["x"] @ weights["w"]) * jnp.cos(h["turn"][:, None])
        return {"x": x, "penalty": h["penalty"] + x.var(1), "turn": h["turn"] + layer}

    model = LayeredModel(embed, block, lambda ends, h, batch, split: h["x"].sum(1) + h["penalty"])
    params = {"first": draw(3, 4), "blocks": {"w": draw(5, 4, 4)}}
    batch = {"x": draw(7, 3), "turn": np.arange(7)}

    def mean_loss(params):
        h = embed(params, batch, None)
        for layer, w in enumerate(params["blocks"]["w"]):
            h = block({"w": w}, h, batch, layer, None)
        return (h["x"].sum(1) + h["penalty"]).mean()

    strategy = ddpkit.parallelize(model, SGD, name, devices[:4], **options)
    assert_one_step_is_one_devices(strategy, params, batch, mean_loss)


def test_the_gpt_takes_its_positions_from_the_batch():
    config = GPTConfig(vocab_size=5, layers=1, heads=1, width=4, context=6)
    params, tokens = init_params(config), np.array([[1, 4, 2]])
    loss, batch = jax.jit(gpt_loss(config)), {"inputs": tokens, "targets": tokens}
    shifted = {**params, "positions": np.roll(params["positions"], -3, 0)}
    got = loss(params, {**batch, "positions": np.array([[3, 4, 5]])})
    np.testing.assert_allclose(got, loss(shifted, batch), rtol=1e-6)


def first_step(techniques, devices, **options):
    params, batch = {"a": draw(4), "b": draw(2, 2)}, {"x": draw(8, 4)}

    def loss_fn(p, b):
        return (b["x"] @ (p["a"] * p["b"].ravel())) ** 2

    strategy = ddpkit.parallelize(loss_fn, SGD, techniques, devices, **options)
    assert_one_step_is_one_devices(strategy, params, batch, lambda p: loss_fn(p, batch).mean())


@pytest.mark.parametrize("axis", ["data", "stage"])
def test_a_local_mean_that_is_never_reduced_is_refused_on_any_axis(axis, devices):
    local_mean = Technique(axis, 0, reduce=lambda g, _: jax.tree.map(lambda x: 4 * x, g))
    with pytest.raises(ddpkit.UsageError, match="all-reduce is missing"):
        first_step([local_mean], devices[:4])


def sharding_the_update_of(name, axis, factor=1):
    def reduce(grads, _):
        return {**lax.psum(grads, axis), name: lax.psum_scatter(grads[name], axis, tiled=True)}

    def share(params, _):
        return {**params, name: factor * lax.all_gather(params[name], axis, tiled=True)}

    def cut(parameter):
        return parameter.cut_evenly(0) if parameter.name == name else None

    return Technique(axis, batch_axis=0, cut=cut, reduce=reduce, share=share)


def test_two_techniques_may_each_gather_their_parameters(devices):
    both = [sharding_the_update_of("a", "data"), sharding_the_update_of("b", "other")]
    first_step(both, devices[:4], mesh={"data": 2, "other": 2})


def test_a_wrong_gather_of_the_parameters_is_refused(devices):
    with pytest.raises(ddpkit.UsageError, match=r"parameter a differs.*`share`"):
        first_step([sharding_the_update_of("a", "data", factor=2)], devices[:2])


def test_only_one_technique_may_replace_the_passes(devices):
    both = [Technique(axis, passes=lambda work: None) for axis in "ab"]
    with pytest.raises(ddpkit.UsageError, match="two techniques replace `passes`"):
        first_step(both, devices[:4], mesh={"a": 2, "b": 2})
