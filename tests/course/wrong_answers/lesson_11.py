import jax.numpy as jnp
from jax import lax


def clipped_by(norm):
    return lambda shard, limit: shard * jnp.minimum(1, limit / norm(shard))


def through(all_reduce):
    def step(w, gradient, mine):
        flat = jnp.pad(all_reduce(gradient, "data").ravel(), (0, -w.size % lax.axis_size("data")))
        mine = 0.9 * mine + flat.reshape(-1, len(mine))[lax.axis_index("data")]
        return w - 0.1 * lax.all_gather(mine, "data").ravel()[: w.size].reshape(w.shape), mine

    return step


WRONG = {
    "11.1": [
        (lambda count, n, stage: count * (16 - sum([8, 4, 4][:stage]) * (1 - 1 / n)), "float32")
    ],
    "11.2": [
        (clipped_by(jnp.linalg.norm), "its own shard's norm"),
        (clipped_by(lambda x: lax.psum(jnp.linalg.norm(x), "data")), "add their squares"),
        (clipped_by(lambda x: jnp.linalg.norm(lax.all_gather(x, "data"))), "send one number"),
        (lambda x, limit: x * limit / lax.psum((x**2).sum(), "data") ** 0.5, "scaled up"),
    ],
    "11.3": [(through(lax.psum), "were summed"), (through(lax.pmean), "3 laps")],
}
