import numpy as np
import pytest

from ddpkit import UsageError, plots

WEIGHTS = np.tri(3) / [[1], [2], [3]]


def test_the_columns_go_head_by_head():
    texts = plots.head_columns(3).figure.axes[0].texts
    strips = sorted((t.get_position()[0], t.get_text()) for t in texts if t.get_text() in {*"qkv"})
    assert "".join(name for _, name in strips) == "qkvqkvqkv"


def test_the_model_names_its_last_block():
    picture = plots.gpt_structure(layers=6)
    assert "block 5" in [text.get_text() for text in picture.figure.axes[0].texts]
    assert "6 blocks" in picture.alt


def test_rows_are_queries_and_any_token_is_shown_as_text():
    picture = plots.attention(dict.fromkeys("abc", WEIGHTS), [" ", "\n", r"$\x$"], title="T")
    panels = [panel for panel in picture.figure.axes[:4] if panel.get_visible()]
    assert [panel.get_title() for panel in panels] == ["a", "b", "c"]
    shown = panels[0].images[0].get_array()
    np.testing.assert_array_equal(shown.filled(-1), np.where(np.tri(3), WEIGHTS, -1))
    assert [label.get_text() for label in panels[0].get_yticklabels()] == ["␣", "↵", r"$\x$"]
    assert picture.png()  # drawing fails if a token is taken for a formula


@pytest.mark.parametrize("named", [{}, {"a": WEIGHTS[:2]}])
def test_weights_that_do_not_match_the_tokens_are_refused(named):
    with pytest.raises(UsageError, match=r"shape \(3, 3\)"):
        plots.attention(named, "abc", title="T")
