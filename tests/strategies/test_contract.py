"""Every strategy, and every combination of axes, gives the one-device result."""

import functools
import math
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import ddpkit
from ddpkit.costs.footprint import model_memory
from ddpkit.costs.memory import compiled_memory, held_bytes, parallel_config, total_bytes
from ddpkit.costs.step import bytes_sent
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params, is_matrix
from ddpkit.models.llama import LlamaConfig
from ddpkit.sharding import leaf_name

# Nothing divides evenly: 3 layers, 11 tokens, and batches of 7.
CONFIG = GPTConfig(vocab_size=11, layers=3, heads=2, width=8, context=5, dropout=0.2, bias=True)
LLAMA = LlamaConfig(11, 3, 4, 8, 5, kv_heads=2, mlp_width=10, head_width=4, dropout=0.2)
MODELS = {
    "llama": LLAMA,
    "tied llama with lora": replace(LLAMA, tied=True, lora=2),
    "gpt with lora": replace(CONFIG, lora=2),
}
OPTIMIZERS = {
    "sgd": optax.sgd(0.5),
    # A large eps, or Adam would blow up the rounding in gradients that are zero in theory.
    "adamw": optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.adamw(0.01, eps=1e-4, weight_decay=0.5, mask=is_matrix),
    ),
}
# Devices and options for each optimizer. A strategy without an entry gets 2 devices, then 3.
SETUPS = {
    "pmap": ((5, {}), (2, {})),
    "ddp": ((6, {}), (3, {})),
    "auto": ((3, {}), (8, {})),
    "zero1": ((8, {}), (3, {})),
    "zero2": ((5, {}), (4, {})),
    "zero3": ((6, {}), (8, {})),
    "tensor": ((2, {}), (4, {"mesh": {"data": 2, "tensor": 2}})),
    "gpipe": ((3, {}), (2, {"microbatches": 3})),
    "1f1b": ((2, {"microbatches": 5}), (3, {})),
    "hybrid": (
        (8, {"mesh": {"data": 2, "tensor": 2, "stage": 2}}),
        (8, {"mesh": {"data": 2, "tensor": 2, "stage": 2}, "schedule": "gpipe"}),
    ),
}
LONG = pytest.mark.long
EXTRAS = {"accumulate": 2, "remat": True, "all_reduce": "ring", "bucket_bytes": 2**20}


def make_batch(step):
    rng = np.random.default_rng(step)
    tokens = rng.integers(CONFIG.vocab_size, size=(7, CONFIG.context + 1))
    lengths = np.array([5, 2, 1, 0, 0, 4, 3])
    return {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "weight": (np.arange(CONFIG.context) < lengths[:, None]) * rng.uniform(1, 2, (7, 1)),
        "key": rng.integers(2**32, size=(7, 2), dtype=np.uint32),
    }


@functools.cache
def one_device(optimizer_name, config=CONFIG):
    optimizer = OPTIMIZERS[optimizer_name]

    def mean_loss(params, batch):
        return (config.loss()(params, batch) * batch["weight"]).sum() / batch["weight"].sum()

    @jax.jit
    def step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(mean_loss)(params, batch)
        if config.lora:
            grads = jax.tree.map_with_path(lambda at, g: g * ("lora" in leaf_name(at)), grads)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        norm = sum((g**2).sum() for g in jax.tree.leaves(grads)) ** 0.5
        return optax.apply_updates(params, updates), opt_state, (loss, norm)

    params = config.init(0)
    opt_state, log = jax.jit(optimizer.init)(params), []
    for i in range(3):
        params, opt_state, metrics = step(params, opt_state, make_batch(i))
        log.append(metrics)
    return params, opt_state, np.array(log)


def contract_cases():
    """Among the quick tests: the simplest strategy, and two that hold most of the others' code."""
    for name in (name for name, kind in ddpkit.STRATEGIES.items() if kind.name == name):
        slow = [pytest.mark.system, pytest.mark.every_version]
        yield pytest.param(name, "sgd", marks=[] if name in ("ddp", "zero3", "hybrid") else slow)
        long = [LONG] * (name not in ("zero1", "tensor", "1f1b"))
        yield pytest.param(name, "adamw", marks=[pytest.mark.system, *long])


@pytest.mark.parametrize(("name", "optimizer"), list(contract_cases()))
def test_gives_the_one_device_result(name, optimizer, devices):
    plain = optimizer == "sgd"
    n, options = SETUPS.get(name, ((2, {}), (3, {})))[not plain]
    if not plain:
        supports = ddpkit.STRATEGIES[name].supports
        options = options | {option: EXTRAS[option] for option in EXTRAS.keys() & supports}
    strategy = ddpkit.parallelize(
        gpt_loss(CONFIG), OPTIMIZERS[optimizer], name, devices[:n], **options
    )
    if plain:
        state = strategy.place(init_params(CONFIG, 0))
        first = strategy.evaluate(state, strategy.place_batch(make_batch(0)))
        np.testing.assert_allclose(first, one_device(optimizer)[2][0, 0], rtol=1e-5)
    assert_as_one_device(strategy, optimizer)


# Three devices along data divide no axis of any array.
MESHES = {
    "data": ("ddp", {}),
    "annotated": ("auto", {}),
    "data+tensor": ("tensor", {"mesh": {"data": 3, "tensor": 2}}),
    "data+gpipe": ("gpipe", {"mesh": {"data": 2, "stage": 3}}),
    "data+1f1b": ("1f1b", {"mesh": {"data": 3, "stage": 2}, "microbatches": 3}),
    "data+tensor+context": ("hybrid", {"mesh": {"data": 2, "tensor": 2, "context": 2}}),
    "data+tensor+stage": ("hybrid", {"mesh": {"data": 2, "tensor": 2, "stage": 2}}),
}


# CI takes one mesh at each stage. The rest is for `make test-long`.
STAGE_IN_CI = {"annotated": 3, "data+1f1b": 2, "data+tensor+context": 1}


@pytest.mark.system
@pytest.mark.parametrize(
    ("axes", "zero"),
    [
        pytest.param(axes, zero, marks=[LONG] * (zero != STAGE_IN_CI.get(axes)))
        for axes in MESHES
        for zero in range(4)
    ],
)
def test_every_zero_stage_on_every_mesh(axes, zero, devices):
    assert_as_one_device(combined(axes, zero, "sgd", devices, accumulate=2), "sgd")


@pytest.mark.system
@pytest.mark.parametrize(
    ("axes", "zero"),
    [
        pytest.param("data+tensor", 1, marks=LONG),
        pytest.param("data+1f1b", 2, marks=LONG),
        ("data+tensor+stage", 3),
    ],
)
def test_zero_beside_other_axes_keeps_the_optimizers_state(axes, zero, devices):
    assert_as_one_device(combined(axes, zero, "adamw", devices, remat=True), "adamw")


def other_cases():
    for name in (name for name, kind in ddpkit.STRATEGIES.items() if kind.name == name):
        n, options = SETUPS.get(name, [(2, {})])[0]
        yield pytest.param("llama", name, n, options, id=f"llama-{name}", marks=LONG)
    everything = {"mesh": {"data": 2, "tensor": 2, "stage": 2}, "zero": 3, "accumulate": 2}
    for model in MODELS:
        yield pytest.param(
            model, "hybrid", 8, everything, id=model, marks=[LONG] * ("tied" not in model)
        )
    yield pytest.param(
        "llama", "hybrid", 3, {"mesh": {"context": 3}}, id="llama-context", marks=LONG
    )
    ring = {"mesh": {"data": 2, "tensor": 2, "context": 2}, "zero": 3, "remat": True}
    for model in ("llama", "gpt with lora"):
        yield pytest.param(
            model, "hybrid", 8, ring, id=f"{model}-ring", marks=[LONG] * (model != "llama")
        )
    yield pytest.param("gpt with lora", "tensor", 2, {}, id="lora-tensor", marks=LONG)
    yield pytest.param("tied llama with lora", "zero2", 3, {}, id="lora-zero2", marks=LONG)


@pytest.mark.system
@pytest.mark.parametrize(("model", "name", "n", "options"), list(other_cases()))
def test_the_llama_and_adapters_give_the_one_device_result(model, name, n, options, devices):
    config = MODELS[model]
    strategy = ddpkit.parallelize(
        config.loss(), OPTIMIZERS["sgd"], name, devices[:n], trainable=config.trainable, **options
    )
    assert_as_one_device(strategy, "sgd", config)


def test_ddp_with_zero_is_that_stage(devices):
    assert combined("data", 2, "sgd", devices).name == "zero2"


def combined(axes, zero, optimizer, devices, **more):
    name, options = MESHES[axes]
    n = math.prod(options["mesh"].values()) if options else 3
    return ddpkit.parallelize(
        gpt_loss(CONFIG), OPTIMIZERS[optimizer], name, devices[:n], zero=zero, **options, **more
    )


def assert_as_one_device(strategy, optimizer, config=CONFIG):
    params, opt_state, log = one_device(optimizer, config)
    state = strategy.place(config.streamed(0))
    for i in range(3):
        state, metrics = strategy.step(state, strategy.place_batch(make_batch(i)))
        np.testing.assert_allclose([metrics["loss"], metrics["grad_norm"]], log[i], rtol=2e-5)
        if i == 1 and optimizer != "sgd":  # as a checkpoint would
            state = strategy.place_state(strategy.gather_state(state))

    whole = strategy.gather_state(state)
    assert whole.step == 3
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True),
        (strategy.gather(state), whole.opt_state),
        jax.device_get((params, opt_state)),
    )


WIDE = GPTConfig(vocab_size=16, layers=4, heads=2, width=64, context=4)


@pytest.mark.parametrize(
    ("zero", "mesh"),
    [
        (3, {"data": 4, "tensor": 2}),
        pytest.param(3, {"data": 4, "stage": 2}, marks=LONG),
        pytest.param(2, {"data": 4, "stage": 2}, marks=pytest.mark.system),
        pytest.param(1, {"data": 4, "tensor": 2}, marks=LONG),
    ],
    ids=str,
)
def test_zero_on_a_mesh_holds_and_sends_what_the_formulas_say(zero, mesh, devices):
    params, tokens = init_params(WIDE), np.zeros((16, 4), np.int32)
    batch = {"inputs": tokens, "targets": tokens}
    strategy = ddpkit.parallelize(
        gpt_loss(WIDE), optax.adam(0.1), "hybrid", devices, mesh=mesh, zero=zero, donate=True
    )
    state, how = strategy.place(params), parallel_config(strategy, params, batch)
    weights = total_bytes(params)
    assert held_bytes(state.opt_state) == pytest.approx(2 * weights / 8, rel=0.02)
    copies = 1 if zero == 3 else mesh["data"]
    assert held_bytes(state.params) == pytest.approx(copies * weights / 8, rel=0.02)
    assert held_bytes(state.params) == model_memory(WIDE, how).parameters

    sent = ddpkit.traffic(strategy.step, state, strategy.place_batch(batch))
    planned, along_data = bytes_sent(WIDE, how), [o for o in sent.ops if len(o.groups[0]) == 4]
    if "tensor" in mesh:
        assert sent.bytes_sent == pytest.approx(sum(planned.values()), rel=0.01)
        by_hand = (3 if zero == 3 else 2) * (3 / 4) * weights / 2  # the paper's, for half the model
        assert sum(op.bytes_sent for op in along_data) == pytest.approx(by_hand, rel=0.02)
    else:
        # `traffic` counts a backward pass at each of the 6 ticks, where a stage runs 2. Under
        # stage 3, each forward pass adds one collective to the backward pass's three.
        share_of_ticks = (2 / 6) * (4 / 3 if zero == 3 else 1)
        ran = sum(op.bytes_sent * (share_of_ticks if op.count > 1 else 1) for op in along_data)
        assert ran == pytest.approx(planned["data"], rel=0.01)


@pytest.mark.parametrize("name", ["ddp", "zero1", "zero3"])
def test_frozen_weights_have_no_gradient_to_send_and_no_optimizer_state(name, devices):
    config, tokens = replace(WIDE, lora=4), np.zeros((8, 4), np.int32)
    params, batch = config.shapes(), {"inputs": tokens, "targets": tokens}
    strategy = ddpkit.parallelize(
        config.loss(), optax.adam(0.1), name, devices[:4], trainable=config.trainable
    )
    state, how = strategy.place(config.streamed(0)), parallel_config(strategy, params, batch)
    adapters = total_bytes(params) - total_bytes(WIDE.shapes())
    assert held_bytes(state.opt_state) == 4 + 2 * adapters / (1 if name == "ddp" else 4)
    assert held_bytes(state.params) == total_bytes(params) / (4 if name == "zero3" else 1)
    assert held_bytes(state.params) == model_memory(config, how).parameters
    sent = ddpkit.traffic(strategy.step, state, strategy.place_batch(batch))
    summed = sum(op.bytes * op.count for op in sent.ops if op.kind != "all-gather")
    assert summed == pytest.approx(adapters, rel=0.01)
    assert sent.bytes_sent == pytest.approx(bytes_sent(config, how)["data"], rel=0.02)


@pytest.mark.system
@pytest.mark.parametrize("zero", [pytest.param(1, marks=LONG), 3])
def test_zero_by_annotation_saves_memory(zero, devices):
    deep = GPTConfig(vocab_size=16, layers=12, heads=2, width=64, context=4)
    params, tokens = init_params(deep), np.zeros((8, 4), np.int32)
    strategy = ddpkit.parallelize(
        gpt_loss(deep), optax.adam(0.1), "auto", devices, zero=zero, donate=True
    )
    state = strategy.place(params)
    weights, batch = total_bytes(params), {"inputs": tokens, "targets": tokens}
    assert held_bytes(state) == pytest.approx((2 / 8 + (1 if zero == 1 else 1 / 8)) * weights, 0.01)
    scratch = compiled_memory(strategy.step, state, strategy.place_batch(batch)).temporaries
    assert scratch < (0.6 if zero == 3 else 1.6) * weights
