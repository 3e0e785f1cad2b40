"""The masks look random, any tile can be computed alone, and neither scheme ever changes."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from ddpkit.errors import UsageError
from ddpkit.models.dropout import Dropout, random_bits
from ddpkit.models.gpt import GPTConfig

# Keys that differ in one bit or by a swap are the hardest case for a weak hash.
KEYS = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [2, 0], [0, 2**31], [2**31, 0]], np.uint32)
SIZE = 256


@pytest.fixture(scope="module")
def bits():
    """By layer, example, site, row and column."""
    numbers = np.arange(SIZE)
    of_layer = jax.jit(lambda layer: random_bits(KEYS, layer, np.arange(4), numbers, numbers))
    return np.stack([of_layer(layer) for layer in range(3)])


def centred(bits, rate):
    """Whether each number is dropped, scaled to mean 0 and variance 1."""
    return ((bits < rate * 2**32) - rate) / np.sqrt(rate * (1 - rate))


def assert_standard_normal(scores):
    scores = np.ravel(scores)
    assert np.abs(scores).max() < stats.norm.isf(1e-4 / scores.size)
    assert abs(scores.mean()) < 4.5 / np.sqrt(scores.size)
    assert abs(scores.var() - 1) < 4.5 * np.sqrt(2 / scores.size)


def test_the_bits_are_uniform(bits):
    for shift in (0, 10, 20):
        counts = np.bincount((bits.ravel() >> shift) % 4096)
        assert 1e-4 < stats.chisquare(counts).pvalue < 1 - 1e-4


@pytest.mark.parametrize("rate", [0.1, 0.2, 0.5])
def test_each_mask_row_and_column_drops_as_many_as_chance_would(bits, rate):
    x = centred(bits, rate)
    assert_standard_normal(x.sum((-2, -1)) / SIZE)
    for axis in (-2, -1):
        assert_standard_normal(x.sum(axis) / np.sqrt(SIZE))


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_no_two_masks_rows_or_columns_are_correlated(bits, rate):
    x = centred(bits, rate)
    masks, square = x.reshape(-1, SIZE**2), x[0, 0, 0]
    for vectors in (masks, square, square.T):
        products = vectors @ vectors.T / np.sqrt(vectors.shape[1])
        assert_standard_normal(products[np.triu_indices(len(vectors), 1)])
    assert_standard_normal((x * x.mT)[..., *np.triu_indices(SIZE, 1)].sum(-1) / (SIZE / 2**0.5))


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_three_corners_of_a_rectangle_say_nothing_of_the_fourth(bits, rate):
    """Before its last mixing, the hash of a corner is the xor of the other three."""
    x = centred(bits, rate)
    corners = x[..., ::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, ::2] * x[..., 1::2, 1::2]
    assert_standard_normal(corners.sum((-2, -1)) / (SIZE / 2))


def masks(keys, heads=(0, 1, 2), attended=None, scheme="hash", length=8, **batch):
    dropout = Dropout(
        0.25, {"inputs": np.zeros((len(keys), length)), "key": keys, **batch}, 1, scheme
    )

    def both():
        features = dropout(np.ones((len(keys) * length, 5), np.float32), site=2)
        return features.reshape(len(keys), length, 5), dropout.for_heads(np.array(heads), attended)

    return jax.tree.map(np.asarray, jax.jit(both)())


def test_a_tile_computed_alone_is_that_part_of_the_whole():
    features, attention = masks(KEYS)
    rows, columns = np.array([0, 1, 6, 7]), np.array([2, 3, 4])
    tiles = masks(KEYS[5:], (2,), columns, length=4, positions=rows)
    np.testing.assert_array_equal(tiles[0], features[5:, rows])
    np.testing.assert_array_equal(tiles[1], attention[5:, 2:, rows][..., columns])


def test_each_example_may_have_positions_of_its_own():
    features, attention = masks(KEYS[:2])
    positions = np.array([[0, 1, 2], [7, 3, 4]])
    tiles = masks(KEYS[:2], length=3, positions=positions)
    for example, rows in enumerate(positions):
        np.testing.assert_array_equal(tiles[0][example], features[example, rows])
        np.testing.assert_array_equal(tiles[1][example], attention[example][:, rows][..., rows])


@pytest.mark.parametrize("scheme", ["hash", "threefry"])
def test_typed_keys_give_the_masks_of_their_bits(scheme):
    typed = jax.random.wrap_key_data(KEYS)
    np.testing.assert_equal(masks(typed, scheme=scheme), masks(KEYS, scheme=scheme))


def test_the_hash_is_the_one_that_runs_have_recorded():
    def chain(state, *parts):
        for part in parts:
            state ^= part
            state = (state ^ state >> 16) * 0x85EBCA6B % 2**32
            state = (state ^ state >> 13) * 0xC2B2AE35 % 2**32
            state ^= state >> 16
        return state

    def factor(site, row, column):
        where = (2**31 + 5, 77, 1, site)
        bits = chain(chain(0x243F6A88, *where, row), chain(0x85A308D3, *where, column))
        return 0 if bits < 2**30 else 4 / 3

    features, attention = masks(np.array([[2**31 + 5, 77]], np.uint32))
    want = [factor(2, *at) for at in itertools.product(range(8), range(5))]
    np.testing.assert_allclose(features.ravel(), want, rtol=1e-6)
    want = [factor(*at) for at in itertools.product((3, 4, 5), range(8), range(8))]
    np.testing.assert_allclose(attention.ravel(), want, rtol=1e-6)


def test_threefry_masks_are_those_of_version_0_1():
    features, attention = masks(KEYS[1:3], heads=(1,), scheme="threefry")
    assert np.packbits(features > 0).tobytes().hex() == "fbbfb5ecef7e273ebbfb"
    assert np.packbits(attention > 0).tobytes().hex() == "7fbadcbb6f5fbff7fc9bfaaf6e7fa7fb"


def test_mistakes():
    with pytest.raises(UsageError, match="use hash or threefry"):
        GPTConfig(11, 1, 1, 8, 4, dropout_masks="philox")
    with pytest.raises(UsageError, match="cannot be sharded along the sequence"):
        masks(KEYS, scheme="threefry", positions=np.arange(8))
