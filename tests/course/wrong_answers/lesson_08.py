import math

import jax.numpy as jnp
from jax import lax


def for_the_tree(p, latency, bandwidth):
    return latency * bandwidth * (p - 1 - math.log2(p)) / (math.log2(p) - (p - 1) / p)


def scaled_by(find_scale):
    def mean(x):
        scale = find_scale(jnp.abs(x).max())
        return lax.pmean((x / scale).astype(jnp.float16), "data").astype(jnp.float32) * scale

    return mean


WRONG = {
    "8.1": [(for_the_tree, "the tree's")],
    "8.2": [
        (lambda x: lax.pmean(x, "data"), "travels as float32"),
        (scaled_by(lambda _: 1), "overflow"),
        (scaled_by(lambda largest: largest), "its own scale"),
        (scaled_by(lambda largest: lax.pmax(largest, "data")), "zeros becomes NaN"),
    ],
    "8.3": [
        (lambda x: lax.psum(x, "inside"), "only its own sum"),
        (lambda x: lax.psum(lax.psum(x, "inside"), "between"), "4 times the array"),
    ],
}
