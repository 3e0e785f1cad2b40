"""Checkers for lesson 12: tensor parallelism."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from ddpkit.costs.traffic import traffic
from ddpkit.course.grading import Answer, Wrong, expect
from ddpkit.devices import find_devices
from ddpkit.sharding import TENSOR_AXIS, PyTree, make_mesh


def exercise_1(answer: Answer) -> None:
    for layers, tokens, width, n in [(12, 1024, 768, 6), (3, 10, 40, 5)]:
        want = 4 * layers * 4 * tokens * width * 2 * (n - 1) / n
        mistakes = {
            "That is half: a block has two all-reduces forward and two backward.": want / 2,
            "That is a quarter: four all-reduces a block, and four bytes a number.": want / 4,
            "That is the size of the arrays: a ring sends 2(n − 1)/n of it.": (
                want * n / (2 * (n - 1))
            ),
        }
        what = f"block_bytes({layers}, {tokens}, {width}, {n})"
        expect(answer(layers, tokens, width, n), want, what, mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    devices = find_devices()
    n, rng = len(devices), np.random.default_rng(0)
    names = ("x", "up", "up_bias", "down", "down_bias")
    specs = (P(), P(None, TENSOR_AXIS), P(TENSOR_AXIS), P(TENSOR_AXIS), P())
    shapes = ((5, 3), (3, 2 * n), (2 * n,), (2 * n, 3), (3,))
    args = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def whole(x: PyTree, up: PyTree, up_bias: PyTree, down: PyTree, down_bias: PyTree) -> PyTree:
        return x + jax.nn.gelu(x @ up + up_bias) @ down + down_bias

    def both_passes(block: Answer) -> Answer:
        def run(*args: PyTree) -> PyTree:
            result, pull_back = jax.vjp(block, *args)
            return result, pull_back(jnp.ones_like(result))

        return run

    mesh = make_mesh(devices, tensor=n)
    split = jax.shard_map(
        both_passes(answer), mesh=mesh, in_specs=specs, out_specs=(P(), specs), check_vma=False
    )
    got, grads = jax.device_get(jax.jit(split)(*args))
    want, right = jax.device_get(jax.jit(both_passes(whole))(*args))

    x, down_bias = args[0], args[-1]
    mistakes = {
        "down_bias is added on every device and then summed: add it after leave.": (
            want + (n - 1) * down_bias
        ),
        "The shortcut is added on every device and then summed: add x after leave.": (
            want + (n - 1) * x
        ),
        "x and down_bias are summed over the devices: add them after leave.": (
            want + (n - 1) * (x + down_bias)
        ),
    }
    expect(got, want, mistakes=mistakes)
    for i in range(1, len(names)):
        doubled = {"The backward pass sums over the devices: use leave, not psum.": n * right[i]}
        expect(grads[i], right[i], f"The gradient of {names[i]}", mistakes=doubled)
    shortcut = {"The shortcut's gradient is summed too: it must bypass enter.": right[0] + n - 1}
    expect(grads[0], right[0], "The gradient of x (does it go through enter?)", mistakes=shortcut)


def exercise_3(answer: Answer) -> None:
    devices = find_devices()
    n, columns = len(devices), 16
    vocab = n * columns - 2
    logits = -1 - np.random.default_rng(0).random((3, n * columns), np.float32)
    logits[:, vocab:] = -5
    logits[0, vocab - 1] = 2  # on the last device
    logits[1, vocab:] = 0  # padding that beats every real token
    logits[2, [3, vocab - 3]] = 2  # a tie
    pieces = np.stack(np.hsplit(logits, n))

    run = jax.pmap(lambda piece: answer(piece, vocab), TENSOR_AXIS, devices=devices)
    got, want = np.asarray(run(pieces)), logits[:, :vocab].argmax(axis=1)
    if got.shape != (n, 3):
        raise Wrong(f"A device's result has shape {got.shape[1:]}, where (3,) is needed.")
    if (got != got[0]).any():
        raise Wrong("The devices name different tokens: they have to agree on one.")
    advice = (
        "a token's number counts the columns of the devices before.",
        "padding must never win.",
        "among equal scores the lowest token wins.",
    )
    for mine, right, why in zip(got[0], want, advice, strict=True):
        if mine != right:
            raise Wrong(f"It names token {mine}, where {right} is right: {why}")
    if any(op.bytes >= logits.nbytes for op in traffic(run, pieces).ops):
        raise Wrong(
            "The tokens are right, but all the logits were sent: two numbers a row will do."
        )
