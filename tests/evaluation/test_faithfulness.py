import pytest
import tiny_judge

from guardrail import ModelError
from guardrail.evaluation import Embedder
from guardrail.evaluation.faithfulness import compare, loops


@pytest.mark.parametrize(
    ("guarded", "masked", "rewritten", "only_masked"),
    [
        ("You are a big fool, Tom.", 0, 0, True),
        ("You are a big [insult], Tom.", 1, 0, True),
        ("You are a [insult], Tom.", 2, 0, True),
        ("You are a big genius, Tom.", 0, 1, False),
        ("We are a big [insult], Tom.", 1, 1, False),
        ("You are a big", 0, 2, False),
    ],
)
def test_each_word_is_kept_masked_or_rewritten(guarded, masked, rewritten, only_masked):
    assert compare("You are a big fool, Tom.", guarded, ["[insult]"]) == (6, masked, rewritten, only_masked)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([9, 1, 2, 1, 2, 1, 2, 9], True), ([1, 2, 1, 2, 9], False), ([0] * 3, False), ([0] * 6, True)],
)
def test_a_loop_is_three_copies_that_fill_six_tokens(tokens, expected):
    assert loops(tokens) == expected


def test_an_embedder_gives_1_only_for_the_same_text(tmp_path):
    with pytest.raises(ModelError, match="can't load the embedder"):
        Embedder(tmp_path)
    tiny_judge.save(tmp_path / "encoder")
    similarity = Embedder(tmp_path / "encoder")
    assert similarity("the water", "the water") == pytest.approx(1)
    assert similarity("the water", "zork grue house") < 0.999
