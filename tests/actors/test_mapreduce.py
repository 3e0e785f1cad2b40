import operator
import os

import pytest

from ddpkit import UsageError, actors

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    "count", [1, 7, *(pytest.param(n, marks=pytest.mark.long) for n in (2, 3, 6, 13))]
)
def test_each_item_counts_once_and_in_order(client, count):
    joined = actors.map_reduce(client, lambda i: [i], operator.add, iter(range(count)))
    assert joined == list(range(count))


def test_results_are_paired_by_place(client):
    tree = actors.map_reduce(client, str.upper, lambda a, b: f"({a}{b})", "abcde")
    assert tree == "(((AB)(CD))E)"


def test_equal_items_survive_a_reducer_that_works_in_place(client):
    assert actors.map_reduce(client, list, operator.iadd, ["a"] * 8) == ["a"] * 8


def test_items_reach_the_function_as_they_are(client):
    items = [(abs, -1), {"x": [1, (2,)]}, None]  # Dask's own graphs write a call as (abs, -1)
    assert actors.map_reduce(client, lambda item: [item], operator.add, items) == items


def test_the_work_is_done_by_the_workers(client):
    pids = actors.map_reduce(client, lambda _: {os.getpid()}, operator.or_, range(12))
    assert pids <= set(client.run(os.getpid).values())


def test_an_error_reaches_the_caller(client):
    with pytest.raises(ZeroDivisionError):
        actors.map_reduce(client, lambda i: 1 / i, operator.add, [2, 1, 0])


def test_no_items(client):
    with pytest.raises(UsageError, match="no items"):
        actors.map_reduce(client, abs, operator.add, [])
