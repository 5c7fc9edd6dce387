import pytest

from guardrail.enforcement.intent import Intent

BAD, SYNONYM = 1, 99


@pytest.fixture
def intent():
    intent = Intent(5, [BAD, 2, 3, 4, 5, 6, 7, 8, 9])
    intent.avoid([BAD])
    return intent


def test_the_model_is_drawn_gently_back_and_then_firmly_along(intent):
    back, along = intent.pulls([SYNONYM]), intent.pulls([SYNONYM, 2, 3])
    assert list(back) == [2, 3, 4, 5, 6]
    assert intent.pulls([]) == {}
    assert list(along) == [4]
    assert along[4] > back[2] > 0


def test_words_may_be_skipped_and_nothing_pulls_past_the_end(intent):
    assert list(intent.pulls([4, 5])) == [6]
    assert intent.pulls([4, 9]) == {}


def test_an_earlier_word_that_is_taken_back_joins_the_intent(intent):
    intent.reach_back([20, 21])
    assert (intent.start, list(intent.pulls([20]))) == (3, [21])
    assert BAD not in intent.pulls([20, 21])
