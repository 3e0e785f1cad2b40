import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def count(tables=1, positions=1, final=1, norms=2, matrices=12):
    return lambda vocab, layers, width, context: (
        width * (tables * vocab + positions * context + final + layers * (norms + matrices * width))
    )


def top(logits, k):
    return logits >= np.sort(logits)[-k]


def sampler(scale, kept=top, fill=-np.inf):
    return lambda x, t, k: jax.nn.softmax(np.where(kept(x, k), scale(x, t), fill))


def attention(gather, offset, scaled=True):
    def attend(q, k, v):
        if gather:
            k, v = lax.all_gather((k, v), "data", tiled=True)
        visible = jnp.arange(len(k)) <= offset(len(q)) + jnp.arange(len(q))[:, None]
        scores = q @ k.T / (q.shape[1] ** 0.5 if scaled else 1)
        return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v

    return attend


WRONG = {
    "7.1": [
        (count(tables=2), "counted twice"),
        (count(positions=0), "positions is missing"),
        (count(final=0), "final normalisation"),
        (count(final=0, norms=0), "scales are missing"),
        (count(matrices=10), "three times as wide"),
    ],
    "7.2": [
        (lambda x, t, k: top(x, k) * jax.nn.softmax(x / t), "add up to 1"),
        (sampler(np.divide, fill=0), "minus infinity"),
        (sampler(np.multiply), "Divide"),
        (sampler(lambda x, t: x), "no effect"),
        (sampler(np.divide, kept=lambda x, k: x > np.sort(x)[-k]), "too few"),
    ],
    "7.3": [
        (attention(False, lambda size: 0), "only at its own tokens"),
        (attention(True, lambda size: 0), "offset"),
        (attention(True, lambda size: 1000), "the future"),
        (attention(True, lambda size: size * lax.axis_index("data"), False), "square root"),
    ],
}
