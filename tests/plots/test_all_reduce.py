import numpy as np

from ddpkit import plots

# A ring of two, worked by hand: the start, one step that adds, and one that copies.
VALUES = [[[3, 1], [5, 9]], [[8, 1], [5, 10]], [[8, 10], [8, 10]]]
A, B, BOTH = [1, 0], [0, 1], [1, 1]
SOURCES = [[[A, A], [B, B]], [[BOTH, A], [B, BOTH]], np.ones((2, 2, 2))]


def texts(axes):
    return [text.get_text() for text in axes.texts if text.get_text()]


def test_the_halves_show_the_sums_scattered_and_then_everywhere():
    shown = [texts(axes) for axes in plots.ring_halves(VALUES[0]).figure.axes]
    assert shown == [["3", "1", "5", "9"], ["8", "10"], ["8", "10", "8", "10"]]


def test_a_step_shows_the_additions_that_happened():
    ring, grid = plots.ring_step(VALUES, SOURCES, 1).figure.axes
    assert texts(grid) == ["3 + 5 = 8", "1", "5", "9 + 1 = 10"]
    assert texts(ring) == ["0", "1", "chunk 0", "chunk 1"]


def test_following_one_chunk_names_its_message():
    captions = [plots.ring_step(VALUES, SOURCES, step, chunk=0).alt for step in range(3)]
    assert captions[0].startswith("Nothing has been sent")
    assert captions[1].startswith("Device 1 sends chunk 0 to device 0, which adds")
    assert captions[2].startswith("Device 0 sends chunk 0 to device 1, which keeps")
