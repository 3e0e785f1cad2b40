"""What tensor parallelism holds and sends. `test_contract.py` holds its GPT against one device."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import ddpkit
from ddpkit.models import ops
from ddpkit.models.gpt import GPTConfig, gpt_loss, init_params
from ddpkit.sharding import make_mesh, named_leaves
from ddpkit.strategies.tensor import DeviceSplit

N = 4
CONFIG = GPTConfig(vocab_size=13, layers=3, heads=N, width=16, context=5, bias=True)
BATCH = {"inputs": np.zeros((2, 5), np.int32), "targets": np.ones((2, 5), np.int32)}
TOKENS = BATCH["inputs"].size
ACTIVATION_BYTES = 4 * TOKENS * CONFIG.width
SPLIT = DeviceSplit("tensor", lax.psum)


@pytest.fixture(scope="module")
def placed(devices):
    strategy = ddpkit.parallelize(gpt_loss(CONFIG), optax.sgd(0.1, 0.9), "tensor", devices[:N])
    return strategy, strategy.place(init_params(CONFIG)), strategy.place_batch(BATCH)


@pytest.fixture(scope="module")
def step_traffic(placed):
    strategy, state, batch = placed
    return ddpkit.traffic(strategy.step, state, batch)


def in_each_block(report):
    return [(op.kind, op.bytes) for op in report.ops if op.count == CONFIG.layers]


def test_a_block_has_two_all_reduces_forward_and_two_backward(placed, step_traffic):
    strategy, state, batch = placed
    forward = ddpkit.traffic(strategy.evaluate, state, batch)
    assert in_each_block(forward) == [("all-reduce", ACTIVATION_BYTES)] * 2
    assert in_each_block(step_traffic) == [("all-reduce", ACTIVATION_BYTES)] * 4


def test_neither_logits_nor_weights_are_sent(step_traffic):
    # Besides the blocks': the embedding, the head's gradient, and three numbers a token.
    asked = [op for op in step_traffic.ops if not op.inserted]
    activations = (4 * CONFIG.layers + 2) * ACTIVATION_BYTES
    needed = activations + 3 * 4 * TOKENS
    norms = 4 * len(jax.tree.leaves(init_params(CONFIG)))  # a number for each leaf, at most
    assert {op.kind for op in asked} == {"all-reduce"}
    assert needed <= sum(op.bytes * op.count for op in step_traffic.ops) <= needed + norms


def test_each_device_holds_a_slice_of_every_matrix_and_of_its_momentum(placed):
    _, state, _ = placed
    whole = named_leaves(init_params(CONFIG))
    slices = {
        "tokens": (4, 16),  # 13 rows, padded to 16
        "blocks/qkv/kernel": (3, 16, 12),
        "blocks/qkv/bias": (3, 12),
        "blocks/project/kernel": (3, 4, 16),
        "blocks/up/kernel": (3, 16, 16),
        "blocks/up/bias": (3, 16),
        "blocks/down/kernel": (3, 16, 16),
    }
    for tree in (state.params, state.opt_state[0].trace):
        for name, x in named_leaves(tree).items():
            held = [shard.data.shape for shard in x.addressable_shards]
            assert held == [slices.get(name, whole[name].shape)] * N, name


@pytest.mark.parametrize("vocab", [5, 13])  # with 5, the last device holds only padding
def test_a_split_vocabulary_gives_the_whole_loss_and_gradient(vocab, devices):
    rng = np.random.default_rng(0)
    table = 4 * rng.standard_normal((vocab, 6), np.float32)  # exp would overflow unshifted
    ids, targets = np.arange(vocab), rng.permutation(vocab)

    def whole(table):
        return optax.softmax_cross_entropy_with_integer_labels(table[ids] @ table.T, targets).sum()

    def share(table):
        logits = SPLIT.enter(ops.look_up(table, ids, SPLIT)) @ table.T
        return ops.cross_entropy(logits, targets, vocab, SPLIT).sum()

    split = jax.shard_map(
        jax.value_and_grad(share),
        mesh=make_mesh(devices[:N], tensor=N),
        in_specs=P("tensor"),
        out_specs=(P(), P("tensor")),
        check_vma=False,
    )
    loss, grad = jax.device_get(jax.jit(split)(np.pad(table, [(0, -vocab % N), (0, 0)])))
    want_loss, want_grad = jax.jit(jax.value_and_grad(whole))(table)
    np.testing.assert_allclose(loss, want_loss, rtol=1e-5)
    np.testing.assert_allclose(grad[:vocab], want_grad, atol=1e-4)
    assert not grad[vocab:].any()


@pytest.mark.parametrize(
    ("model", "count", "message"),
    [
        (gpt_loss(CONFIG), 3, r"4 heads do not split over 3 .*use 1, 2 or 4"),
        (replace(gpt_loss(CONFIG), paddable=frozenset()), 2, r"tokens \(13, 16\).*use 1 or 13"),
        (replace(gpt_loss(CONFIG), split_axes={}), 2, "no split_axes"),
        (replace(gpt_loss(CONFIG), split_axes={"tokens": 2}), 2, r"axis 2 of tokens \(13, 16\)"),
        (lambda params, batch: 0, 2, "must see the model's layers.*zero3"),
    ],
)
def test_what_cannot_be_split_is_refused(model, count, message, devices):
    with pytest.raises(ddpkit.UsageError, match=message):
        strategy = ddpkit.parallelize(model, optax.sgd(0.1), "tensor", devices[:count])
        strategy.place(init_params(CONFIG))
