import jax
from jax import lax


def all_at_once(loss_fn, stack, batch, count):
    weight = batch["weight"]
    return jax.grad(lambda stack: (loss_fn(stack, batch) * weight).sum() / weight.sum())(stack)


def mean_of_means(loss_fn, stack, batch, count):
    pieces = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
    return lax.map(lambda piece: all_at_once(loss_fn, stack, piece, 1), pieces).mean(0)


WRONG = {
    "10.1": [
        (lambda count, moments, mixed: count * (4 + 4 * moments), "Gradients take room"),
        (lambda count, moments, mixed: count * (8 - 4 * mixed + 4 * moments), "master weights"),
    ],
    "10.2": [(mean_of_means, "mean of the pieces' means"), (all_at_once, "whole batch's memory")],
    "10.3": [
        (lambda layer, h, stack: lax.scan(jax.checkpoint(layer), h, stack)[0], "whole groups")
    ],
}
