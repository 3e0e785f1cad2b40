"""A diagram with a lane for each device and a row for each operation, read downwards."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ddpkit.plots.marks import WIDTH, arrow, box, label, sheet
from ddpkit.plots.style import GREY, Picture, device_colour, series_colour

_DEFAULT_LANES = 4
_MARGIN = 1.9  # The rows' notes take this many inches on the left.
_PITCH, _HEIGHT = 0.62, 0.38  # the distance between rows, and the height of a box
# These offsets are from the middle of a lane, as fractions of its width.
_PARAMS_X, _BATCH_X = -0.2, 0.33


class Row(NamedTuple):
    """One operation, with a note in the margin.

    An "across" row is one box that spans all the lanes. In the other kinds each lane has a
    replicated value ("copy"), a value of its own ("own"), or the parameters and a shard of the
    batch ("inputs").
    """

    note: str
    kind: Literal["across", "copy", "own", "inputs"]
    text: str | Sequence[str] = ""  # a text for each lane, or a template with {i} for the lane


def lane_diagram(
    title: str, rows: list[Row], lane: str = "device", count: int = _DEFAULT_LANES
) -> Picture:
    """Draw `rows` over `count` lanes. `lane` says what a lane stands for, such as a device."""
    figure, axes = sheet(_PITCH * len(rows) + 0.15, title)
    span = WIDTH - _MARGIN - 0.1
    width = span / count - 0.12
    for i in range(count):
        label(axes, (_MARGIN + span * (i + 0.5) / count, 0.12), f"{lane} {i}")
    for row_index, row in enumerate(rows):
        y = 0.45 + _PITCH * row_index
        label(axes, (_MARGIN - 0.05, y), row.note, ha="right")
        if row.kind == "across":
            box(axes, (_MARGIN + span / 2, y), (span - 0.12, _HEIGHT), str(row.text))
        for i in range(count):
            x = _MARGIN + span * (i + 0.5) / count
            text = row.text.format(i=i) if isinstance(row.text, str) else row.text[i]
            colour = device_colour(i) if lane == "device" else series_colour(1)
            if row_index:
                two_inputs = "inputs" in (row.kind, rows[row_index - 1].kind)
                for source in (x + width * _PARAMS_X, x + width * _BATCH_X) if two_inputs else (x,):
                    arrow(axes, (source, y - _PITCH + _HEIGHT / 2), (source, y - _HEIGHT / 2))
            if row.kind == "inputs":
                _draw_inputs(axes, x, y, width, (i, count), colour)
            elif row.kind != "across":
                box(axes, (x, y), (width, _HEIGHT), text, GREY if row.kind == "copy" else colour)
    steps = "; ".join(row.note.replace("\n", " ") for row in rows)
    return Picture(figure, f"{title}. A column for each {lane}, read downwards: {steps}.")


def _draw_inputs(
    axes: Any, x: float, y: float, width: float, shard: tuple[int, int], colour: str
) -> None:
    """Draw the replicated parameters, and this lane's shard within the outline of the batch."""
    index, count = shard
    box(axes, (x + width * _PARAMS_X, y), (width * 0.6, _HEIGHT), "params", GREY)
    box(axes, (x + width * _BATCH_X, y), (width * 0.34, _HEIGHT))
    middle = y + _HEIGHT * ((index + 0.5) / count - 0.5)
    box(axes, (x + width * _BATCH_X, middle), (width * 0.34, _HEIGHT / count), colour=colour)
