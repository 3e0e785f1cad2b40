import pytest

from ddpkit import UsageError, plots
from ddpkit.strategies.schedules import BACKWARD, IDLE, timetable


def test_each_pass_is_drawn_where_the_table_has_it():
    table = timetable("1f1b", 3, 4)
    picture = plots.timetables({"1F1B": table})
    (axes,) = picture.figure.axes

    numbers = {text.get_position(): int(text.get_text()) for text in axes.texts}
    busy = zip(*(table.action != IDLE).nonzero(), strict=True)
    assert numbers == {at: table.microbatch[at] for at in busy}
    open_boxes = [box.get_facecolor() == (1, 1, 1, 1) for box in axes.patches]
    assert open_boxes == (table.action == BACKWARD).ravel().tolist()
    assert "1F1B: idle 33%" in picture.alt


def test_no_table_is_an_error():
    with pytest.raises(UsageError, match="no timetable"):
        plots.timetables({})
