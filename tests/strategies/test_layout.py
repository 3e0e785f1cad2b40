import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddpkit.strategies.engine.layout import Cut, Layout


@given(st.lists(st.integers(0, 4), min_size=1, max_size=8).filter(any), st.integers(0, 1))
def test_each_device_gets_its_piece_and_padding_comes_off_again(sizes, axis):
    x = np.arange(1, 3 * sum(sizes) + 1).reshape(-1, 3).swapaxes(0, axis)
    layout = Layout(x.shape, (Cut(axis, "data", tuple(sizes)),))
    padded = layout.pad(x)
    assert padded.shape == layout.padded_shape
    pieces = np.split(x, np.cumsum(sizes)[:-1], axis)
    for block, piece in zip(np.split(padded, len(sizes), axis), pieces, strict=True):
        np.testing.assert_array_equal(block[block > 0], piece.ravel())
    np.testing.assert_array_equal(layout.unpad(padded), x)


@given(st.integers(1, 100), st.integers(1, 8))
def test_an_even_cut_covers_the_axis_with_the_least_padding(length, count):
    sizes = Cut.evenly(0, "data", length, count).sizes
    assert sum(sizes) == length and len(sizes) == count and max(sizes) * count < length + count
