import jax
import numpy as np
import pytest

from ddpkit import UsageError
from ddpkit.models import linear

PARAMS = {"w": np.array([[1.0, 0.0], [2.0, -1.0]]), "b": np.array([0.5, 1.0])}


def test_one_loss_for_each_point():
    xs, ys = np.array([[1.0, 2.0], [0.0, 0.0]]), np.array([[4.5, 1.0], [0.5, 4.0]])
    assert linear.loss(PARAMS, xs[0], ys[0]) == 5
    assert linear.loss(PARAMS, xs, ys).tolist() == [5, 9]


def test_targets_that_would_broadcast_are_refused():
    with pytest.raises(UsageError, match=r"shape \(4,\): reshape it to \(4, 1\)"):
        linear.loss({"w": np.ones((2, 1)), "b": np.ones(1)}, np.ones((4, 2)), np.ones(4))


def test_weights_shrink_with_the_number_of_inputs():
    params = linear.init(jax.random.key(0), 400, 10)
    assert jax.tree.map(np.shape, params) == {"w": (400, 10), "b": (10,)}
    assert np.std(np.asarray(params["w"])) == pytest.approx(1 / 20, rel=0.05)
