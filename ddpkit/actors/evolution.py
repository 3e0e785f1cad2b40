"""Evolution strategies: maximise a score that has no gradient, by perturbing the weights.

The method is that of Salimans et al. (2017), "Evolution Strategies as a Scalable Alternative to
Reinforcement Learning": mirrored sampling, fitness shaping by rank, and shared random seeds, so
that no noise vector is sent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import optax

from ddpkit.actors.common import Client, choose_workers, require_count
from ddpkit.errors import UsageError
from ddpkit.sharding import PyTree, named_leaves

Fitness = Callable[[PyTree, np.random.Generator], float]


@dataclass(frozen=True)
class Evolution:
    """The final weights, and the score of every perturbation."""

    params: PyTree
    scores: np.ndarray  # (generations, pairs, 2): with the noise added, and subtracted


def evolve(
    client: Client,
    fitness: Fitness,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    *,
    generations: int,
    pairs: int = 32,
    sigma: float = 0.1,
    seed: int = 0,
    workers: int | None = None,
) -> Evolution:
    """Maximise `fitness(params, rng)`, scoring `pairs` mirrored perturbations a generation.

    `sigma` is the standard deviation of the noise. A `fitness` that draws its randomness from
    `rng` gives the same result, bit for bit, for any number of identical workers. In each
    generation a worker receives the weights once, and returns two scores for each of its pairs.
    """
    require_count("generations", generations)
    require_count("pairs", pairs)
    require_count("seed", seed, minimum=0)
    if not 0 < sigma < np.inf:
        raise UsageError(f"sigma is {sigma!r}: use a number above 0, such as 0.1")
    params = jax.tree.map(np.asarray, params)
    for name, leaf in named_leaves(params).items():
        if leaf.dtype.kind in "biu":
            raise UsageError(
                f"parameter {name!r} is {leaf.dtype}, which cannot be perturbed: use floats"
            )

    shards = np.array_split(np.arange(pairs), min(pairs, len(choose_workers(client, workers))))
    # As a future, `fitness` and any data that it closes over are sent only once.
    remote_fitness = client.submit(lambda: fitness, pure=False)
    opt_state, history = optimizer.init(params), []
    for generation in range(generations):
        score = partial(_score_pairs, params, sigma, (seed, generation))
        tasks = [client.submit(score, remote_fitness, shard, pure=False) for shard in shards]
        scores = np.concatenate(client.gather(tasks))
        if np.isnan(scores).any():
            raise UsageError(
                f"fitness returned NaN in generation {generation}: return a number, or -inf for "
                "a failed evaluation"
            )
        ascent = _estimate_gradient(params, sigma, (seed, generation), scores)
        updates, opt_state = optimizer.update(jax.tree.map(np.negative, ascent), opt_state, params)
        params = jax.device_get(optax.apply_updates(params, updates))
        history.append(scores)
    return Evolution(params, np.stack(history))


def centred_ranks(scores: np.ndarray) -> np.ndarray:
    """Each score's rank, from -0.5 for the worst to 0.5 for the best. Equal scores share a rank."""
    ordered = np.sort(scores, axis=None)
    first, last = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right") - 1
    return (first + last) / 2 / (scores.size - 1) - 0.5


def _noise(params: PyTree, rng: np.random.Generator) -> PyTree:
    return jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), params)


def _add_scaled(tree: PyTree, scale: float, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a + float(scale) * b, tree, other)


def _score_pairs(
    params: PyTree, sigma: float, key: tuple[int, int], fitness: Fitness, pairs: Sequence[int]
) -> np.ndarray:
    """A worker's task: the scores of each pair, with the noise added and subtracted."""

    def score(pair: int, sign: int) -> float:
        # Both halves of a pair get the same seed, so their scores differ only by the noise's sign.
        rng = np.random.default_rng([*key, pair])
        return float(fitness(_add_scaled(params, sign * sigma, _noise(params, rng)), rng))

    return np.array([[score(pair, +1), score(pair, -1)] for pair in pairs])


def _estimate_gradient(
    params: PyTree, sigma: float, key: tuple[int, int], scores: np.ndarray
) -> PyTree:
    """The mean of the noise, regenerated from its seeds and weighted by the centred ranks."""
    total = jax.tree.map(np.zeros_like, params)
    for pair, (plus, minus) in enumerate(centred_ranks(scores)):
        noise = _noise(params, np.random.default_rng([*key, pair]))
        total = _add_scaled(total, (plus - minus) / (scores.size * sigma), noise)
    return total
