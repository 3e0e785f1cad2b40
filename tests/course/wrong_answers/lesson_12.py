import jax
import jax.numpy as jnp
from jax import lax

from ddpkit.strategies.tensor import DeviceSplit

split = DeviceSplit("tensor", lax.psum)


def block(finish):
    def run(x, up, up_bias, down, down_bias):
        entered = split.enter(x)
        return finish(x, entered, jax.nn.gelu(entered @ up + up_bias) @ down, down_bias)

    return run


def winner(mask, pick):
    def run(logits, vocab):
        columns = lax.axis_index("tensor") * logits.shape[1] + jnp.arange(logits.shape[1])
        logits = jnp.where(columns < vocab, logits, -jnp.inf) if mask else logits
        best = logits.max(axis=1) == lax.pmax(logits.max(axis=1), "tensor")
        return pick(jnp.where(best, columns[logits.argmax(axis=1)], 0), "tensor")

    return run


def gathered(logits, vocab):
    return lax.all_gather(logits, "tensor", axis=1, tiled=True)[:, :vocab].argmax(axis=1)


WRONG = {
    "12.1": [
        (lambda layers, tokens, width, n: 16 * layers * tokens * width * (n - 1) / n, "half"),
        (lambda layers, tokens, width, n: 16 * layers * tokens * width, "a ring sends"),
    ],
    "12.2": [
        (block(lambda x, entered, y, bias: x + split.leave(y + bias)), "down_bias is added"),
        (block(lambda x, entered, y, bias: x + lax.psum(y, "tensor") + bias), "not psum"),
        (block(lambda x, entered, y, bias: entered + split.leave(y) + bias), "bypass enter"),
    ],
    "12.3": [
        (winner(False, lax.pmax), "padding must never win"),
        (winner(True, lax.psum), "lowest token wins"),
        (gathered, "all the logits were sent"),
    ],
}
