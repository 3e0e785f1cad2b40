"""Every registered strategy gives the one-device losses, gradient norms and parameters."""

import functools

import jax
import numpy as np
import optax
import pytest

import ddpkit
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params, is_matrix

# Nothing divides evenly: 3 layers, 11 tokens, and batches of 7.
CONFIG = GPTConfig(vocab_size=11, layers=3, heads=2, width=8, context=5, dropout=0.2, bias=True)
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
def one_device(optimizer_name):
    optimizer = OPTIMIZERS[optimizer_name]

    def mean_loss(params, batch):
        return (gpt_loss(CONFIG)(params, batch) * batch["weight"]).sum() / batch["weight"].sum()

    @jax.jit
    def step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(mean_loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        norm = sum((g**2).sum() for g in jax.tree.leaves(grads)) ** 0.5
        return optax.apply_updates(params, updates), opt_state, (loss, norm)

    params = init_params(CONFIG, 0)
    opt_state, log = jax.jit(optimizer.init)(params), []
    for i in range(3):
        params, opt_state, metrics = step(params, opt_state, make_batch(i))
        log.append(metrics)
    return params, opt_state, np.array(log)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "name", [name for name, kind in ddpkit.STRATEGIES.items() if kind.name == name]
)
def test_gives_the_one_device_result(name, optimizer, devices):
    plain = optimizer == "sgd"
    n, options = SETUPS.get(name, ((2, {}), (3, {})))[not plain]
    if not plain:
        supports = ddpkit.STRATEGIES[name].supports
        options = options | {option: EXTRAS[option] for option in EXTRAS.keys() & supports}
    strategy = ddpkit.parallelize(
        gpt_loss(CONFIG), OPTIMIZERS[optimizer], name, devices[:n], **options
    )
    params, opt_state, log = one_device(optimizer)

    state = strategy.place(init_params(CONFIG, 0))
    if plain:
        first = strategy.evaluate(state, strategy.place_batch(make_batch(0)))
        np.testing.assert_allclose(first, log[0, 0], rtol=1e-5)
    for i in range(3):
        state, metrics = strategy.step(state, strategy.place_batch(make_batch(i)))
        np.testing.assert_allclose([metrics["loss"], metrics["grad_norm"]], log[i], rtol=2e-5)
        if i == 1 and not plain:  # as a checkpoint would
            state = strategy.place_state(strategy.gather_state(state))

    whole = strategy.gather_state(state)
    assert whole.step == 3
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True),
        (strategy.gather(state), whole.opt_state),
        jax.device_get((params, opt_state)),
    )
