"""Checkers for lesson 2: vmap."""

import jax
import numpy as np

from ddpkit.course.exercises.jaxprs import all_equations
from ddpkit.course.exercises.linear_problems import gradients, losses, parameters, points
from ddpkit.course.grading import Answer, Wrong, expect


def exercise_1(answer: Answer) -> None:
    models, (x, _) = parameters(5), points()
    want = x @ models["w"] + models["b"]
    mistakes = {"The models' axis should come first.": want.T}
    expect(answer(models, x), want, "The predictions", mistakes=mistakes)


def exercise_2(answer: Answer) -> None:
    params, (xs, ys) = parameters(), points(6)
    grads = gradients(params, xs, ys)
    of_w, of_b = (grads["w"] ** 2).sum(axis=(1, 2)), (grads["b"] ** 2).sum(axis=1)
    mistakes = {
        "The square root is missing.": of_w + of_b,
        "The bias has a gradient too.": np.sqrt(of_w),
        "Norms do not add: add the leaves' squares, then take one root.": of_w**0.5 + of_b**0.5,
        "That is one norm for all the points: take it inside the vmap.": (of_w + of_b).sum() ** 0.5,
    }
    expect(answer(params, xs, ys), np.sqrt(of_w + of_b), "The norms", mistakes=mistakes)


def exercise_3(answer: Answer) -> None:
    models, (xs, ys) = parameters(5), points(6)
    want = np.stack([losses({k: v[m] for k, v in models.items()}, xs, ys) for m in range(5)])
    mistakes = {
        "The table is transposed: the outer vmap makes the first axis.": want.T,
        "Each model's losses were summed: map over the points too.": want.sum(axis=1),
    }
    expect(answer(models, xs, ys), want, "The table", mistakes=mistakes)

    def program(models: int, batch: int) -> list[str]:
        traced = jax.make_jaxpr(answer)(parameters(models), *points(batch))
        return [operation.primitive.name for operation in all_equations(traced)]

    try:
        small, more_models, more_points = program(5, 6), program(7, 6), program(5, 8)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise Wrong(
            "The table is right, but its numbers pass through NumPy or Python, so JAX cannot "
            "compile it: let jax.vmap make the table."
        ) from error
    for axis, larger in {"models": more_models, "points": more_points}.items():
        if len(larger) > len(small):
            raise Wrong(f"The table is right, but it loops over the {axis}: use jax.vmap for them.")
    if {"scan", "while"} & set(small):
        raise Wrong("The table is right, but lax.map and its kin are loops too: use jax.vmap.")


def exercise_4(answer: Answer) -> None:
    sizes = np.array([1, 7, 2, 4, 6])
    per_example = gradients(parameters(), *points(sizes.sum()))
    groups = {
        name: np.stack([group.mean(axis=0) for group in np.split(leaf, sizes.cumsum()[:-1])])
        for name, leaf in per_example.items()
    }
    global_mean = jax.tree.map(lambda leaf: leaf.mean(axis=0), per_example)
    mistakes = {
        "That is the plain mean of the groups, in which a small group counts too much.": (
            jax.tree.map(lambda leaf: leaf.mean(axis=0), groups)
        ),
        "It is divided by the number of groups: divide by the number of points.": (
            jax.tree.map(lambda leaf: leaf.sum(axis=0) / len(sizes), per_example)
        ),
    }
    expect(answer(groups, sizes), global_mean, "The gradient", mistakes=mistakes)
