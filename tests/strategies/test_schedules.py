import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpkit import UsageError
from ddpkit.strategies.schedules import BACKWARD, FORWARD, SCHEDULES, timetable

schedules = st.sampled_from(list(SCHEDULES))
stage_counts, microbatch_counts = st.integers(1, 8), st.integers(1, 20)
many = settings(max_examples=80)


def ticks_of(table, action, microbatches):
    """When each `(stage, microbatch)` takes `action`. Each must do so once, and in order."""
    rows = []
    for actions, numbers in zip(table.action.T, table.microbatch.T, strict=True):
        assert numbers[actions == action].tolist() == list(range(microbatches))
        rows.append(np.flatnonzero(actions == action))
    return np.array(rows)


def fewest_slots(arrives, used):
    """By trial: the smallest inbox in which `m % slots` overwrites nothing that is still needed."""
    slots = 1
    while (
        arrives[:, slots:] < used[:, :-slots]
    ).any():  # an arrival is filed after the tick's work
        slots += 1
    return slots


@many
@given(schedules, stage_counts, microbatch_counts)
def test_every_pass_runs_once_and_after_its_input(schedule, stages, microbatches):
    table = timetable(schedule, stages, microbatches)
    forward, backward = (ticks_of(table, action, microbatches) for action in (FORWARD, BACKWARD))
    there_and_back = np.concatenate([forward, backward[::-1]])
    assert (np.diff(there_and_back, axis=0) > 0).all()


@many
@given(schedules, stage_counts, microbatch_counts, st.booleans())
def test_the_bubble_is_the_published_one(schedule, stages, microbatches, backward):
    table = timetable(schedule, stages, microbatches, backward)
    assert len(table.action) == (1 + backward) * (microbatches + stages - 1)
    assert table.bubble == pytest.approx((stages - 1) / (microbatches + stages - 1))


@many
@given(stage_counts, microbatch_counts)
def test_gpipe_holds_every_microbatch_and_1f1b_at_most_one_a_stage(stages, microbatches):
    gpipe, alternating = (timetable(name, stages, microbatches) for name in ("gpipe", "1f1b"))
    assert (gpipe.held().max(0) == microbatches).all()
    assert (alternating.held().max(0) == np.minimum(stages - np.arange(stages), microbatches)).all()
    assert alternating.activation_slots() <= stages


@many
@given(schedules, stage_counts, microbatch_counts)
def test_the_inboxes_are_just_large_enough(schedule, stages, microbatches):
    table = timetable(schedule, stages, microbatches)
    forward, backward = (ticks_of(table, action, microbatches) for action in (FORWARD, BACKWARD))
    assert table.activation_slots() == fewest_slots(forward[:-1], backward[1:])
    assert table.gradient_slots() == fewest_slots(backward[1:], backward[:-1])


@given(schedules, stage_counts, microbatch_counts)
def test_evaluation_has_no_backward_pass_and_stores_one_input(schedule, stages, microbatches):
    table = timetable(schedule, stages, microbatches, backward=False)
    assert (table.action != BACKWARD).all()
    assert (np.diff(ticks_of(table, FORWARD, microbatches), axis=0) == 1).all()
    assert table.activation_slots() == 1


def test_bad_arguments_are_named():
    with pytest.raises(UsageError, match=r"'zigzag'.*gpipe.*1f1b"):
        timetable("zigzag", 2, 2)
    with pytest.raises(UsageError, match="2 stages and 0 microbatches"):
        timetable("gpipe", 2, 0)
