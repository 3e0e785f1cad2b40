import functools
import math

import jax
import numpy as np
import pytest

from ddpkit.errors import UsageError
from ddpkit.models.gpt import (
    Dropout,
    GPTConfig,
    gpt_logits,
    gpt_loss,
    init_params,
    is_matrix,
    param_shapes,
    preset,
)
from ddpkit.models.sampling import generate
from ddpkit.sharding import named_leaves

CONFIG = GPTConfig(vocab_size=11, layers=2, heads=2, width=8, context=6, bias=True)
RNG = np.random.default_rng(0)
# Far from the initial values, so that every bias, scale and non-linearity matters.
PARAMS = jax.tree.map(
    lambda x: (x + RNG.normal(0, 0.4, x.shape)).astype(np.float32), init_params(CONFIG)
)
TOKENS = RNG.integers(11, size=(3, 7))
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:]}


def numpy_logits(params, ids):
    """GPT-2 on one sequence, in float64."""
    p = {name: np.float64(x) for name, x in named_leaves(params).items()}

    def norm(x, scale, bias):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * scale + bias

    h = p["tokens"][ids] + p["positions"][: len(ids)]
    for layer in range(CONFIG.layers):
        w = {name[7:]: x[layer] for name, x in p.items() if name.startswith("blocks/")}
        x = norm(h, w["attention_norm/scale"], w["attention_norm/bias"])
        heads = []
        for columns in np.split(x @ w["qkv/kernel"] + w["qkv/bias"], CONFIG.heads, 1):
            q, k, v = np.split(columns, 3, 1)
            weights = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
            heads.append(weights / weights.sum(1)[:, None] @ v)
        h = h + np.hstack(heads) @ w["project/kernel"] + w["project/bias"]
        x = norm(h, w["mlp_norm/scale"], w["mlp_norm/bias"]) @ w["up/kernel"] + w["up/bias"]
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        h = h + x @ w["down/kernel"] + w["down/bias"]
    return norm(h, p["final_norm/scale"], p["final_norm/bias"]) @ p["tokens"].T


def numpy_losses(params):
    logits = np.stack([numpy_logits(params, ids) for ids in BATCH["inputs"]])
    right = np.take_along_axis(logits, BATCH["targets"][..., None], -1)[..., 0]
    return np.log(np.exp(logits).sum(-1)) - right


@pytest.mark.parametrize(
    ("name", "vocab_size", "count"),
    [
        ("tiny", 65, 804_096),
        ("small", 65, 10_745_088),
        ("gpt2", 50257, 124_439_808),
        ("gpt2-medium", 50257, 354_823_168),
    ],
)
def test_published_parameter_counts(name, vocab_size, count):
    shapes = jax.tree.leaves(param_shapes(preset(name, vocab_size)))
    assert sum(math.prod(x.shape) for x in shapes) == count


def test_losses_match_numpy():
    losses = jax.jit(gpt_loss(CONFIG))(PARAMS, BATCH)
    np.testing.assert_allclose(losses, numpy_losses(PARAMS), rtol=1e-5, atol=1e-5)


def test_every_gradient_matches_finite_differences_of_numpy():
    grads = jax.jit(jax.grad(lambda params: gpt_loss(CONFIG)(params, BATCH).mean()))(PARAMS)
    flat, rng = named_leaves(PARAMS), np.random.default_rng(1)
    for name, grad in named_leaves(grads).items():
        step = 1e-6 * rng.normal(size=grad.shape)
        up, down = (numpy_losses({**flat, name: flat[name] + s}).mean() for s in (step, -step))
        np.testing.assert_allclose((np.asarray(grad) * step).sum(), (up - down) / 2, 1e-3, 1e-12)


def test_no_position_sees_a_later_one():
    logits = jax.jit(functools.partial(gpt_logits, CONFIG, PARAMS))
    changed = BATCH["inputs"].copy()
    changed[:, 4] = (changed[:, 4] + 1) % 11
    same = np.asarray(logits(changed) == logits(BATCH["inputs"])).all((0, 2))
    assert same.tolist() == [True] * 4 + [False] * 2


def test_dropout_masks_differ_by_example_layer_site_and_head_and_by_nothing_else():
    keys = np.arange(8, dtype=np.uint32).reshape(4, 2)

    @jax.jit
    def masks(keys, layer):
        dropout = Dropout(0.25, {"inputs": np.zeros((len(keys), 32)), "key": keys}, layer)
        sites = [dropout(np.ones((len(keys) * 32, 32), np.float32), site) for site in (1, 2)]
        return [site.reshape(-1, 32, 32) for site in sites], dropout.for_heads(np.arange(2))

    every = [x.reshape(-1, 1024) for layer in (0, 1) for x in jax.tree.leaves(masks(keys, layer))]
    every = np.concatenate(every)
    np.testing.assert_allclose([every.mean(), (every == 0).mean()], [1, 0.25], atol=0.02)
    assert np.abs(np.corrcoef(every) - np.eye(len(every))).max() < 0.15
    for alone, together in zip(
        *map(jax.tree.leaves, (masks(keys[2:], 0), masks(keys, 0))), strict=True
    ):
        np.testing.assert_array_equal(alone, together[2:])


def test_only_matrices_and_tables_decay():
    decayed = {name for name, yes in named_leaves(is_matrix(PARAMS)).items() if yes}
    kernels = {f"blocks/{name}/kernel" for name in ("qkv", "project", "up", "down")}
    assert decayed == {"tokens", "positions", *kernels}


def test_greedy_text_follows_numpy_past_the_end_of_the_context():
    ids = [1, 2]
    for _ in range(8):
        ids.append(int(numpy_logits(PARAMS, ids[-CONFIG.context :])[-1].argmax()))
    assert generate(CONFIG, PARAMS, [1, 2], 8, temperature=0) == ids[2:]


def test_samples_depend_on_the_seed_alone():
    first, again, other = (generate(CONFIG, PARAMS, [1], 20, 2.0, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_mistakes():
    with pytest.raises(UsageError, match="use 1, 2, 4 or 8 heads"):
        GPTConfig(11, 1, 3, 8, 4)
    with pytest.raises(UsageError, match="use tiny, small"):
        preset("huge", 11)
    with pytest.raises(UsageError, match="7 tokens do not fit a context of 6"):
        gpt_logits(CONFIG, PARAMS, TOKENS)
    with pytest.raises(UsageError, match="prompt is empty"):
        generate(CONFIG, PARAMS, [], 1)
