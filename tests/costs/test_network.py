import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkit.costs.network import Cluster, Link, all_reduce_time, crossover
from ddpkit.costs.timeline import step_timeline
from ddpkit.errors import UsageError

ALPHA, BETA = 2e-5, 1e-9
LINK = Link(ALPHA, 1 / BETA)


@given(st.integers(0, 10), st.floats(0, 1e10))
def test_published_formulas(lg, n):
    p = 2**lg
    formulas = {
        "ring": 2 * (p - 1) * ALPHA + 2 * (p - 1) / p * n * BETA,
        "tree": 2 * lg * (ALPHA + n * BETA),
        "doubling": lg * (ALPHA + n * BETA),
        "halving": 2 * lg * ALPHA + 2 * (p - 1) / p * n * BETA,
        "server": 2 * (p - 1) * (ALPHA + n * BETA),
    }
    assert {name: all_reduce_time(name, p, n, LINK) for name in formulas} == pytest.approx(formulas)


def test_byteps_runs_from_the_rings_time_to_one_arrays():
    times = [all_reduce_time("byteps", 8, 1e9, Link(0, 1e9), k) for k in (0, 4, 8, 100)]
    assert times == pytest.approx([14 / 8, 112 / 88, 1, 1])


@pytest.mark.parametrize("p", [8, 100, 4096])
def test_where_the_tree_stops_beating_the_ring(p):
    lg = math.ceil(math.log2(p))
    assert crossover(p, LINK) == pytest.approx(
        ALPHA / BETA * (p - 1 - lg) / (lg - (p - 1) / p), rel=1e-5
    )


def test_no_crossover():
    assert crossover(2, LINK) == 0
    assert crossover(8, LINK, "doubling", "tree") == math.inf


def test_two_kinds_of_link():
    fast = Link(1e-6, 1e11)
    cluster, n = Cluster(fast, LINK, 8), 1e8

    def time(name, devices):
        return all_reduce_time(name, devices, n, cluster)

    assert time("ring", 8) == all_reduce_time("ring", 8, n, fast)
    assert time("ring", 32) == all_reduce_time("ring", 32, n, LINK)  # its slowest link's pace
    # Eight devices share their machine's link in the last round of doubling.
    assert time("doubling", 16) == pytest.approx(3 * fast.time(n) + LINK.time(8 * n))
    two_levels = time("ring", 8) + all_reduce_time("ring", 4, n, LINK)
    assert time("hierarchical", 32) == pytest.approx(two_levels)
    assert time("byteps", 32) == pytest.approx(two_levels - 4 * ALPHA)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Link(1e-6, 0), "bandwidth above 0"),
        (lambda: Cluster(LINK, LINK, 0), "1 or more devices"),
        (lambda: all_reduce_time("star", 8, 1, LINK), "use ring, tree"),
        (lambda: all_reduce_time("ring", 0, 1, LINK), "1 or more"),
        (lambda: all_reduce_time("ring", 8, 1, LINK, 2), 'with "byteps"'),
        (lambda: all_reduce_time("hierarchical", 12, 1, Cluster(LINK, LINK, 8)), "a multiple"),
        (lambda: step_timeline(1, 2, [], LINK.time), "at least one size"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_overlap_hides_all_but_the_last_bucket():
    def step(**options):
        return step_timeline(1, 4, [10, 10, 20], lambda size: 0.5 + size / 40, **options)

    assert step(overlap=False).seconds == 5 + 1 + 0.75 + 0.75
    assert [span[1:3] for span in step().spans[2:]] == [(3, 4), (4, 4.75), (5, 5.75)]
    assert step().waiting == 0.75
    assert step(bucket_bytes=40).waiting == 1.5  # one bucket, which is full only at the end
    assert [span.measured for span in step(measured=True).spans] == [True] * 2 + [False] * 3
