"""Checkers for lesson 7: a GPT."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ddpkit.costs.traffic import traffic
from ddpkit.course.exercises import reference_gpt
from ddpkit.course.exercises.common import require_tuple, scaled
from ddpkit.course.exercises.jaxprs import all_equations
from ddpkit.course.exercises.linear_problems import normal
from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.models.gpt import GPTConfig, param_shapes
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, make_mesh, named_leaves


def exercise_1(answer: Answer) -> None:
    for vocab, layers, width, context in [(11, 3, 8, 5), (65, 4, 128, 64)]:
        shapes = param_shapes(GPTConfig(vocab, layers, 1, width, context))
        right = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        mistakes = {
            "The table of tokens is counted twice: both ends share it.": right + vocab * width,
            "The table of positions is missing.": right - context * width,
            "The scale of the final normalisation is missing.": right - width,
            "The normalisations' scales are missing.": right - (2 * layers + 1) * width,
            "`qkv` is three times as wide as `project`.": right - 2 * layers * width**2,
        }
        got = answer(vocab, layers, width, context)
        expect(got, right, "The count", mistakes=mistakes, tolerance=0)


def exercise_2(answer: Answer) -> None:
    logits = np.array([0.5, 2.0, -1.0, 1.5, -0.5, 1.0], np.float32)
    for temperature, k in [(0.5, 3), (2.0, 5), (1.0, 1)]:
        kept, tempered = logits >= np.sort(logits)[-k], logits / temperature
        mistakes = {
            "The probabilities do not add up to 1: cut before the softmax, not after.": (
                kept * _softmax(tempered)
            ),
            "A logit of 0 still has a probability: use minus infinity.": _softmax(kept * tempered),
            "Divide the logits by the temperature.": _softmax(logits * temperature, kept),
            "The temperature has no effect.": _softmax(logits, kept),
            "One token too few is kept.": _softmax(tempered, logits >= np.sort(logits)[1 - k]),
        }
        got = answer(logits.copy(), temperature, k)
        expect(got, _softmax(tempered, kept), "The probability", mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    devices = find_devices()
    n, shard_length, features = len(devices), 3, 4
    q, k, v = (normal(seed, n * shard_length, features) for seed in range(3))
    rows, columns = np.ogrid[: n * shard_length, : n * shard_length]

    def attended(visible: np.ndarray, divisor: float = features**0.5) -> np.ndarray:
        return (_softmax(q @ k.T / divisor, visible) @ v).reshape(n, shard_length, features)

    past = columns <= rows
    mistakes = {
        "Each device looks only at its own tokens: gather the keys and values.": attended(
            past & (rows // shard_length == columns // shard_length)
        ),
        "Every device masks as if it held the first tokens: add its offset.": attended(
            columns <= rows % shard_length
        ),
        "Tokens can see the future: mask the later positions.": attended(past | ~past),
        "The scores are not divided by the square root of the features.": attended(past, 1),
    }
    run = jax.pmap(answer, DATA_AXIS, devices=devices)
    shards = [x.reshape(n, shard_length, features) for x in (q, k, v)]
    expect(run(*shards), attended(past), mistakes=mistakes)

    # The softmax takes one exponential for each score.
    traced = all_equations(jax.make_jaxpr(run)(*shards))
    scores = [op.outvars[0].aval.size for op in traced if op.primitive.name == "exp"]
    if n > 1 and max(scores, default=0) >= past.size:
        raise Wrong(
            "The results are right, but every device computes the scores of the whole window, so "
            "nothing is saved: leave the queries where they are."
        )


def exercise_4(answer: Answer) -> None:
    devices = find_devices()[:3]
    n = len(devices)
    params, batch, losses, local_grads = _reference_by_shard(n)
    mean_grads = jax.tree.map(lambda leaf: leaf.mean(axis=0), local_grads)
    state = {"steps": np.int32(6), "gradient": jax.tree.map(np.zeros_like, params)}
    sizes_seen = set()

    def loss_fn(params: PyTree, batch: Batch) -> jax.Array:
        sizes_seen.add(len(batch["inputs"]))
        return reference_gpt.batch_loss(params, batch)

    step = answer(loss_fn, _update, make_mesh(devices))
    if not callable(step):
        raise Wrong("Return the function `step` itself, without calling it.")
    step = jax.jit(step)
    got = step(params, state, batch)
    require_tuple(got, 3, "The step should return three things: (params, state, loss).")
    new_params, new_state, loss = jax.device_get(got)
    if named_leaves((new_params, new_state)).keys() != named_leaves((params, state)).keys():
        raise Wrong("Return (params, state, loss) in that order, each laid out as it came.")
    if not np.array_equal(new_state["steps"], 7):
        raise Wrong("Call `update` once, and return the new state that it gives, with no new axis.")

    first = jax.tree.map(lambda leaf: leaf[0], local_grads)
    mistakes = {
        "`update` got the device's own gradient, so the replicas drift apart. With check_vma=False "
        "nothing is averaged for you, not even by a pmean inside the loss: pmean the gradient, "
        "before the update.": first,
        f"The gradient is {n} times too large. Either it is a psum where a pmean is needed, or "
        "check_vma is on and jax.grad has already summed it.": scaled(mean_grads, n),
        f"`update` got {n} times the device's own gradient. With check_vma=False a psum inside the "
        "loss does that: differentiate the shard's own loss, and pmean the gradient.": scaled(
            first, n
        ),
        f"The gradient is {n} times too small: pmean has already divided it.": scaled(
            mean_grads, 1 / n
        ),
    }
    expect(new_state["gradient"], mean_grads, "The gradient that `update` got", mistakes=mistakes)

    local_updates = [_delta(jax.tree.map(lambda leaf, i=i: leaf[i], local_grads)) for i in range(n)]
    mistakes = {
        "Each device updated first, and the results were averaged. That is right only for plain "
        "gradient descent: average the gradient, then update.": jax.tree.map(
            lambda *leaves: np.mean(leaves, axis=0), *local_updates
        ),
        "The old parameters came back: return those that `update` gives.": scaled(mean_grads, 0),
    }
    moved = jax.tree.map(np.subtract, new_params, params)
    expect(
        moved, _delta(mean_grads), "The change in the parameters", mistakes=mistakes, tolerance=1e-3
    )
    mistakes = {
        "That is the loss of device 0's shard: pmean the loss too.": losses[0],
        "That is the sum of the shards' losses: use pmean.": losses.sum(),
        "That is a loss for each device: pmean it, and give it the spec P().": losses,
    }
    expect(loss, losses.mean(), "The loss", mistakes=mistakes)
    if n == 1:
        return

    report = traffic(step, params, state, batch)
    auto_sharded = any(op.inserted for op in report.ops)
    if not report.bytes_sent or (len(batch["inputs"]) in sizes_seen and not auto_sharded):
        raise Wrong(
            "The values are right, but the work is not divided: a device computes the whole "
            'batch. Split the batch over the mesh, with P("data").'
        )
    needed = 2 * (n - 1) / n * sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    if report.bytes_sent > 1.4 * needed:
        raise Wrong(
            f"The values are right, but a device sends {report.bytes_sent / needed:.1f} times what "
            "one all-reduce of the gradient does. Reduce it once, with pmean. The parameters and "
            "the state then stay equal without being sent."
        )


@functools.cache
def _reference_by_shard(n: int) -> tuple[PyTree, Batch, np.ndarray, PyTree]:
    """Parameters, a batch, and each of its `n` shards' loss and gradient, found on one device."""
    params, batch = reference_gpt.problem(layers=1, examples=5 * n)
    shards = jax.tree.map(lambda x: x.reshape(n, 5, -1), batch)
    of_each = jax.vmap(jax.value_and_grad(reference_gpt.batch_loss), (None, 0))
    losses, grads = jax.device_get(jax.jit(of_each)(params, shards))
    return params, batch, losses, grads


def _update(params: PyTree, state: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
    """An optimizer that records, in its state, the gradient that it was given."""
    params = jax.tree.map(jnp.add, params, _delta(grads))
    return params, {"steps": state["steps"] + 1, "gradient": grads}


def _delta(grads: PyTree) -> PyTree:
    """The update. Like clipping and Adam it is not linear, so the mean must be taken before it."""
    return jax.tree.map(lambda g: -g / (g**2).sum() ** 0.5, grads)


def _softmax(scores: np.ndarray, kept: np.ndarray | bool = True) -> np.ndarray:
    powers = kept * np.exp(scores)
    return powers / powers.sum(axis=-1, keepdims=True)
