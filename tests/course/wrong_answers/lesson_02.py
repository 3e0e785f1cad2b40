import jax
import jax.numpy as jnp
import numpy as np

from ddpkit.models.linear import loss, predict

POINTS, MODELS = (None, 0, 0), (0, None, None)


def norms_from(combine):
    return jax.jit(jax.vmap(lambda *args: combine(**jax.grad(loss)(*args)), POINTS))


WRONG = {
    "2.1": [
        (jax.vmap(predict, (0, None), out_axes=1), "should come first"),
        (jax.vmap(predict), "inconsistent sizes"),
    ],
    "2.2": [
        (norms_from(lambda w, b: jnp.linalg.norm(w)), "bias"),
        (norms_from(lambda w, b: jnp.linalg.norm(w) + jnp.linalg.norm(b)), "do not add"),
    ],
    "2.3": [(jax.jit(jax.vmap(jax.vmap(loss, MODELS), POINTS)), "transposed")],
    "2.4": [
        (lambda grads, sizes: jax.tree.map(lambda g: g.mean(axis=0), grads), "plain mean"),
        (
            lambda grads, sizes: jax.tree.map(lambda g: np.tensordot(sizes, g, 1), grads),
            "20 times too large",
        ),
    ],
}
