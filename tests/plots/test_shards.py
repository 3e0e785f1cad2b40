import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.colors import to_hex

import ddpkit
from ddpkit import plots
from ddpkit.plots.style import device_colour
from ddpkit.sharding import make_mesh


def coloured(picture):
    """(first row, first column, rows, columns) of the coloured part of each panel, or None."""
    return [
        next(((p.get_y(), p.get_x(), p.get_height(), p.get_width()) for p in panel.patches), None)
        for panel in picture.figure.axes
    ]


def captions(picture):
    return [panel.get_xlabel() for panel in picture.figure.axes]


def placed(shape, spec, devices, **sizes):
    sharding = NamedSharding(make_mesh(devices, **sizes), spec)
    return jax.device_put(np.zeros(shape, np.float32), sharding)


def test_a_pmap_result_has_a_row_on_each_device(devices):
    picture = plots.placement(jax.pmap(lambda x: x + 1, devices=devices[:3])(np.zeros((3, 5))))
    assert coloured(picture) == [(0, 0, 1, 5), (1, 0, 1, 5), (2, 0, 1, 5)]
    assert captions(picture) == ["[0:1]", "[1:2]", "[2:3]"]
    assert "array (3, 5) is split over 3 devices" in picture.alt
    assert picture.png().startswith(b"\x89PNG")


def test_a_replicated_array_is_whole_everywhere(devices):
    picture = plots.placement({"w": placed((4, 6), P(), devices[:2])})
    assert coloured(picture) == [(0, 0, 4, 6)] * 2
    assert captions(picture) == ["all", "all"]
    assert "copied whole to 2 devices" in picture.alt
    assert "96 B a device" in picture.figure.axes[0].get_ylabel()


@pytest.mark.parametrize(
    ("spec", "corners", "summary"),
    [
        (P("data", "tensor"), [(0, 0), (0, 3), (2, 0), (2, 3)], "split over 4 devices"),
        (P("tensor", "data"), [(0, 0), (2, 0), (0, 3), (2, 3)], "split over 4 devices"),
        (P(None, "tensor"), [(0, 0), (0, 3), (0, 0), (0, 3)], "2 parts, each on 2 devices"),
    ],
)
def test_a_two_dimensional_mesh(devices, spec, corners, summary):
    picture = plots.placement(placed((4, 6), spec, devices[:4], data=2, tensor=2))
    assert [part[:2] for part in coloured(picture)] == corners
    assert summary in picture.alt


def test_a_split_axis_is_drawn_even_when_it_comes_last(devices):
    picture = plots.placement(placed((3, 5, 8), P(None, None, "data"), devices[:2]))
    assert coloured(picture) == [(0, 0, 3, 4), (0, 4, 3, 4)]
    assert captions(picture) == ["[:, :, 0:4]", "[:, :, 4:8]"]


def test_a_device_keeps_its_number_and_colour_whatever_the_mesh(devices):
    picture = plots.placement(placed((2,), P("data"), [devices[5], devices[2]]))
    panels = picture.figure.axes
    assert [panel.get_title() for panel in panels] == ["device 2", "device 5"]
    assert captions(picture) == ["[1:2]", "[0:1]"]
    colours = [to_hex(panel.patches[0].get_facecolor()).upper() for panel in panels]
    assert colours == [device_colour(2), device_colour(5)]


def test_rows_keep_their_order_and_take_scalars_keys_and_any_name(devices):
    keys = ddpkit.shard(jax.random.split(jax.random.key(0), 2), devices[:2])
    picture = plots.placement({"z $^$": jax.device_put(1.0, devices[1]), "a": {"keys": keys}})
    assert "z $^$ () is on one device; a/keys (2, 1) is split" in picture.alt
    assert captions(picture) == ["nothing", "all", "[0:1]", "[1:2]"]
    assert picture.png().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arrays", "message"), [({"x": np.zeros(3)}, "x is of type ndarray"), ({}, "no array")]
)
def test_what_is_on_no_device_is_refused(arrays, message):
    with pytest.raises(ddpkit.UsageError, match=message):
        plots.placement(arrays)
