import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpkit import UsageError
from ddpkit.strategies.partition import partition


def loads(costs, cuts):
    """The stages' costs, heaviest first."""
    edges = itertools.pairwise([0, *cuts, len(costs)])
    return sorted((math.fsum(costs[start:end]) for start, end in edges), reverse=True)


@settings(max_examples=200)
@given(st.lists(st.integers(0, 9) | st.floats(0, 1e6), min_size=1, max_size=9), st.data())
def test_no_other_split_has_a_lighter_heaviest_stage_or_is_more_even(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    sizes = partition(costs, stages)

    assert len(sizes) == stages and sum(sizes) == len(costs) and min(sizes) >= 1
    every_split = itertools.combinations(range(1, len(costs)), stages - 1)
    assert loads(costs, np.cumsum(sizes)[:-1]) == min(loads(costs, cuts) for cuts in every_split)


@pytest.mark.parametrize("cost", [1, 0.1, 1 / 3])
def test_equal_layers_are_dealt_evenly_with_the_longer_stages_first(cost):
    for layers in range(1, 14):
        for stages in range(1, layers + 1):
            even = tuple(map(len, np.array_split(range(layers), stages)))
            assert partition([cost] * layers, stages) == even


def test_a_deep_model_needs_no_search_through_every_split():
    assert partition(np.ones(96), 16) == (6,) * 16


@pytest.mark.parametrize("stages", [0, 4])
def test_every_stage_needs_a_layer(stages):
    with pytest.raises(UsageError, match=f"3 layers cannot fill {stages} stages.*1 and 3"):
        partition([1, 1, 1], stages)


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf])
def test_a_cost_that_is_no_cost_is_refused(cost):
    with pytest.raises(UsageError, match=f"layer 1 costs {cost}"):
        partition([1, cost, 1], 2)
