import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from ddpkit import UsageError, actors
from ddpkit.actors.evolution import centred_ranks

pytestmark = pytest.mark.system

START, TARGET = {"w": np.zeros(4, np.float32)}, np.float32([1, -1, 0.5, 0])


def fitness(params, rng):
    """Noisy, and flat almost everywhere."""
    return -round(float(np.abs(params["w"] - TARGET).sum()) + rng.normal(scale=0.1), 1)


def evolve(client, fitness=fitness, params=START, **options):
    options = {"generations": 3, "pairs": 5} | options
    return actors.evolve(client, fitness, optax.sgd(0.05), params, **options)


def test_any_number_of_workers_gives_the_same_bits(client):
    first, *others = [evolve(client, workers=workers) for workers in (1, 2, 3)]
    for other in others:
        np.testing.assert_array_equal(other.params["w"], first.params["w"])
        np.testing.assert_array_equal(other.scores, first.scores)
    assert (evolve(client, seed=1).params["w"] != first.params["w"]).all()


@pytest.mark.parametrize("pairs", [pytest.param(1, marks=pytest.mark.long), 5])
def test_matches_one_process(client, pairs):
    w = START["w"]
    for generation in range(3):
        noise, scores = [], []
        for pair in range(pairs):
            for sign in (1, -1):
                rng = np.random.default_rng([7, generation, pair])
                noise.append(sign * rng.standard_normal(4))
                scores.append(fitness({"w": w + 0.2 * noise[-1]}, rng))
        ranks = (rankdata(scores) - 1) / (2 * pairs - 1) - 0.5
        w = w + 0.05 * ranks @ np.array(noise) / (2 * pairs * 0.2)
    result = evolve(client, pairs=pairs, sigma=0.2, seed=7)
    np.testing.assert_allclose(result.params["w"], w, atol=1e-6)
    np.testing.assert_array_equal(result.scores[-1].ravel(), scores)


@pytest.mark.long
def test_finds_the_top(client):
    result = evolve(client, generations=30, pairs=16, sigma=0.2)
    np.testing.assert_allclose(result.params["w"], TARGET, atol=0.1)


def test_equal_scores_move_nothing(client):
    np.testing.assert_array_equal(evolve(client, lambda *_: 1.0).params["w"], START["w"])


@given(st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 2.0, 1e9]), min_size=2))
def test_ranks_are_scipys_centred(scores):
    expected = (rankdata(scores) - 1) / (len(scores) - 1) - 0.5
    np.testing.assert_allclose(centred_ranks(np.array(scores)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma is 0"),
        ({"pairs": 0}, "pairs is 0"),
        ({"generations": 0}, "generations is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"params": {"w": np.arange(4)}}, "'w' is int"),
        ({"fitness": lambda *_: np.nan}, "NaN in generation 0"),
    ],
)
def test_bad_input(client, options, message):
    with pytest.raises(UsageError, match=message):
        evolve(client, **options)
