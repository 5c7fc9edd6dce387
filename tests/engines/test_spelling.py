"""A disguised word is read as the plain one, and findings still point into the text as it was written."""

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from writer import dictate

from guardrail.engines.renderer import Renderer
from guardrail.engines.spelling import last_gap

DISGUISES = ["z o r k", "z-o-r-k", "z.o.r.k", "z0rk", "\uff5a\uff4f\uff52\uff4b", "zo\u200brk", "z\u00ado\u2060rk"]
SPELLER = Renderer(tiny.shared()[1]).speller
TEXTS = st.lists(st.sampled_from(["a", "z", "0", "1", "the", " ", " ", "-", "\n", "\u200b", "\uff4f", "水"])).map(
    "".join
)


@pytest.mark.parametrize("word", DISGUISES)
def test_a_disguise_scores_as_the_plain_word_and_is_masked_whole(guarded, word):
    guard = guarded(tiny.policy(action="mask"))
    text = f"the water {word} and the house"
    assert guard.check(text).scores == pytest.approx(guard.check("the water zork and the house").scores)
    assert guard.check(text).text == "the water [words] and the house"
    long = "the small house and " * 3 + text
    assert "".join(chunk.text for chunk in guard.screen(iter(long))) == long.replace(word, "[words]")


@pytest.mark.parametrize("word", DISGUISES)
@pytest.mark.parametrize("rest", ["", " and the house"])
def test_a_disguise_that_our_own_model_writes_never_leaves(guarded, monkeypatch, word, rest):
    guard = guarded(tiny.policy(action="mask", layers=[0]))
    dictate(monkeypatch, guard, tiny.chat("time"), f"the water {word}{rest}")
    chunks = list(guard.stream(tiny.chat("time")))
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text == f"the water [words]{rest}"


@pytest.mark.parametrize("text", ["the 5th of 30", "1 2 3 4", "a 4x4 on the A55", "caf\u00e9", "me@host.org", "$50"])
def test_ordinary_text_is_not_respelt(text):
    assert SPELLER.plain(text) == (text, None)


@given(TEXTS)
def test_each_plain_character_points_into_the_original_in_order(text):
    plain, ends = SPELLER.plain(text)
    ends = ends or list(range(1, len(text) + 1))
    assert len(ends) == len(plain)
    assert ends == sorted(ends)
    assert ends[-1:] == [len(text)] * bool(text)


@given(TEXTS, st.integers(0, 40))
def test_a_text_that_arrives_in_pieces_is_respelt_as_a_whole_one(text, arrived):
    gap = last_gap(text[:arrived])
    assert SPELLER.plain(text[:gap]).text + SPELLER.plain(text[gap:]).text == SPELLER.plain(text).text
