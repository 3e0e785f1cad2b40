import numpy as np

from ddpkit import plots
from ddpkit.plots.style import device_colour

LABELS = {"title": "T", "xlabel": "x", "ylabel": "y"}
X = np.array([2.0, 0.0, 3.0, 1.0])


def lines(picture):
    return {line.get_label(): line for line in picture.figure.axes[0].lines}


def test_matrices_write_out_each_entry_on_one_scale():
    picture = plots.matrices({"a": [[1, -0.0]], "b": [-4]}, title="T", rows="r", columns="c")
    panels = picture.figure.axes
    assert [[text.get_text() for text in panel.texts] for panel in panels] == [["1", "0"], ["-4"]]
    assert {panel.images[0].get_clim() for panel in panels} == {(-4, 4)}


def test_arrows_end_at_the_gradients_and_in_view():
    (axes,) = plots.arrows([[5, 1], [-3, 3]], [1, 2], per_device=True, **LABELS).figure.axes
    assert [tuple(arrow.xy) for arrow in axes.texts] == [(5, 1), (-3, 3), (1, 2)]
    assert axes.get_xlim()[0] < -3 and axes.get_xlim()[1] > 5


def test_a_fit_spans_the_points_in_its_devices_colour():
    shards = X.reshape(2, 2, 1)
    line = lines(plots.fit(shards, shards, {"device 1": 2 * X + 1}, **LABELS))["device 1"]
    assert line.get_xydata().tolist() == [[0, 1], [3, 7]]
    assert line.get_color() == device_colour(1)


def test_descent_marks_the_best_fit():
    drawn = lines(plots.descent(X, 2 * X + 1, {"run": [(0, 0), (1, 3)]}, title="T"))
    np.testing.assert_allclose(drawn["best fit"].get_xydata(), [[2, 1]])
    assert drawn["run"].get_xydata().tolist() == [[0, 0], [1, 3]]
