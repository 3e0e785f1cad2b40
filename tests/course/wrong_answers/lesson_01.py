import jax
import jax.numpy as jnp

from ddpkit.models.linear import loss, predict


def stale_velocity(params, velocity, grads, rate):
    moved = jax.tree.map(lambda p, v: p - rate * v, params, velocity)
    return moved, jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)


def only_w_and_b(params, velocity, grads, rate):
    velocity = {name: 0.9 * velocity[name] + grads[name] for name in "wb"}
    return {name: params[name] - rate * velocity[name] for name in "wb"}, velocity


def clip_by(factor):
    def clip(grads, limit):
        norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(grads)))
        return jax.tree.map(lambda leaf: leaf * factor(leaf, norm, limit), grads)

    return clip


WRONG = {
    "1.1": [
        (loss, "squared error"),
        (lambda p, x, y: jnp.sum(predict(p, x) - y), "cancel"),
        (lambda p, x, y: jnp.abs(predict(p, x) - y).mean(), "mean over the outputs"),
    ],
    "1.2": [(jax.grad(loss), "for the parameters"), (jax.grad(loss, 2), "gradient for y")],
    "1.3": [(stale_velocity, "old velocity"), (only_w_and_b, "has no 'w'")],
    "1.4": [
        (clip_by(lambda g, norm, limit: limit / norm if norm > limit else 1), "jnp.where"),
        (clip_by(lambda g, norm, limit: limit / norm), "stretched"),
        (clip_by(lambda g, norm, limit: jnp.minimum(1, limit / jnp.linalg.norm(g))), "own norm"),
        (clip_by(lambda g, norm, limit: jnp.minimum(norm, limit) / norm), "NaN"),
    ],
}
