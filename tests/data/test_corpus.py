import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkit import UsageError
from ddpkit.data.corpus import Corpus
from ddpkit.data.tokenizers import CharTokenizer, load_tokenizer


def counting(length, context):
    """A corpus whose tokens are 0, 1, 2, ..., so that each token tells where it stands."""
    text = "".join(map(chr, range(length)))
    return Corpus(text, CharTokenizer(text), context)


@given(st.text(min_size=1))
def test_a_stored_tokenizer_gives_the_text_back(text):
    stored = CharTokenizer.from_json(CharTokenizer(text).to_json())
    assert stored.decode(CharTokenizer(text).encode(text)) == text


@pytest.mark.parametrize("unknown", ["b", "é"])
def test_an_unknown_character_is_named(unknown):
    with pytest.raises(UsageError, match=f"'{unknown}'.*vocabulary"):
        CharTokenizer("ac").encode(f"a{unknown}")


def test_a_damaged_or_unknown_tokenizer_says_so(tmp_path):
    (tmp_path / "t").write_text("{")
    with pytest.raises(UsageError, match="damaged"):
        load_tokenizer("characters", tmp_path / "t")
    with pytest.raises(UsageError, match="unknown kind"):
        load_tokenizer("runes", tmp_path / "t")


def test_batches_are_windows_from_all_of_the_training_text_and_no_further():
    batch = counting(100, 4).batch(step=1, size=2000, seed=0)
    np.testing.assert_array_equal(batch["inputs"], batch["inputs"][:, :1] + np.arange(4))
    np.testing.assert_array_equal(batch["targets"], batch["inputs"] + 1)
    assert (batch["inputs"].min(), batch["targets"].max()) == (0, 89)


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    corpus = counting(1000, 4)
    first, other_step, other_seed, again = (
        corpus.batch(step, 8, seed, keys=True) for step, seed in [(1, 2), (2, 2), (1, 1), (1, 2)]
    )
    for name in first:
        assert np.array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other_step[name])
        assert not np.array_equal(first[name], other_seed[name])
    assert len(np.unique(first["key"], axis=0)) == 8


@given(st.integers(90, 700), st.integers(1, 8), st.integers(1, 9))
def test_validation_counts_every_token_once(length, context, size):
    batches = list(counting(length, context).validation_batches(size))
    counted = np.concatenate([batch["targets"][batch["weight"] > 0] for batch in batches])
    np.testing.assert_array_equal(counted, np.arange(length * 9 // 10 + 1, length))
    assert {batch["inputs"].shape for batch in batches} == {(size, context)}


def test_an_estimate_spreads_over_the_validation_text():
    batches = list(counting(4000, 4).validation_batches(2, at_most=2))
    assert [batch["inputs"][:, 0].tolist() for batch in batches] == [[3600, 3700], [3800, 3900]]


def test_a_short_text_is_told_how_long_it_must_be():
    with pytest.raises(UsageError, match=r"too short: it has 89 tokens.*needs 90"):
        counting(89, 8)
