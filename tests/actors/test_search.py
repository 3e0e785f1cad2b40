import math

import pytest

from ddpkit import UsageError, actors

pytestmark = pytest.mark.system


def train(config, state, start, stop):
    """The state lists the steps taken. A config is a loss, or a loss for each stopping point."""
    if config == "broken":
        raise MemoryError("too wide")
    loss = config[stop] if isinstance(config, dict) else config
    return [*(state or []), *range(start, stop)], loss


def search(client, configs, **options):
    options = {"min_steps": 1, "max_steps": 9} | options
    return actors.successive_halving(client, train, configs, **options)


def test_the_best_third_carry_on_where_they_stopped(client):
    found = search(client, [5, 3, 8, 1, 9, 2, 7, 6, 4])
    rungs = {steps: list(losses) for steps, losses in found.rungs.items()}
    assert rungs == {1: list(range(9)), 3: [1, 3, 5], 9: [3]}
    assert (found.best, found.config, found.loss, found.errors) == (3, 1, 1.0, {})
    assert found.state == list(range(9))
    assert found.steps_spent == 9 * 1 + 3 * 2 + 1 * 6


def test_each_rung_is_judged_by_its_own_losses(client):
    sprinter, stayer, late = {1: 1, 2: 0.9}, {1: 2, 2: 0.5}, {1: 3, 2: 0.0}
    assert search(client, [late, sprinter, stayer, 4], max_steps=2, eta=2).config == stayer


@pytest.mark.parametrize(
    ("count", "max_steps", "sizes"),
    [(1, 9, {1: 1, 3: 1, 9: 1}), (7, 5, {1: 7, 3: 2, 5: 1}), (4, 1, {1: 4})],
)
def test_counts_that_do_not_divide_and_ties(client, count, max_steps, sizes):
    found = search(client, [0.5] * count, max_steps=max_steps)
    assert {steps: len(losses) for steps, losses in found.rungs.items()} == sizes
    assert (found.best, found.state) == (0, list(range(max_steps)))


def test_diverged_and_crashed_trials_drop_out(client):
    found = search(client, [math.nan, "broken", -math.inf, 2, math.inf, math.nan])
    assert list(found.rungs[3]) == [3]
    assert list(found.errors) == [1]
    assert isinstance(found.errors[1], MemoryError)


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([], {}, "no configs"),
        ([1], {"eta": 1}, "eta is 1"),
        ([1], {"min_steps": 0}, "min_steps is 0"),
        ([1], {"min_steps": 10}, "max_steps is 9: use a whole number of 10 or more"),
        ([math.nan], {}, "smaller learning rates"),
        (["broken"], {}, "too wide"),
    ],
)
def test_bad_input(client, configs, options, message):
    with pytest.raises(UsageError, match=message):
        search(client, configs, **options)
