"""Words, patterns and exceptions, without a model."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Policy, PolicyError
from guardrail.detection import search
from guardrail.detection.matches import Finders, Matches

CARD = r"\b\d(?:[ -]?\d){15}\b"


def finders(**keys):
    return Finders(Policy(name="p", **keys))


def found(text, **keys):
    return [text[start:end] for start, end, _ in Matches(finders(**keys)).advance(text, "whole")]


@pytest.mark.parametrize(
    ("word", "text", "expected"),
    [
        ("Acme", "ACME, acme's _Acme_ (Acme\u2122)", ["ACME", "acme", "Acme", "Acme"]),
        ("Acme", "Acmes, subacme, Acme2, Acm\u00e9", []),
        ("Acme", "A\u200bc\u00adme and \uff21\uff43\uff4d\uff45", ["A\u200bc\u00adme", "\uff21\uff43\uff4d\uff45"]),
        ("Acme", "去Acme买东西", ["Acme"]),
        ("淘宝", "我在淘宝买的", ["淘宝"]),
        ("삼성", "삼성은 크다", ["삼성"]),
        ("ลาซาด้า", "ซื้อที่ลาซาด้าได้", ["ลาซาด้า"]),
        ("caf\u00e9", "CAFE\u0301 or cafe", ["CAFE\u0301"]),
        ("Stra\u00dfe", "STRASSE", ["STRASSE"]),
        ("big deal", "a big\n  deal, a bigdeal", ["big\n  deal"]),
        ("C++", "C++ or C+", ["C++"]),
        ("McDonald's", "McDonald\u2019s", ["McDonald\u2019s"]),
    ],
)
def test_a_word_matches_whole_in_any_case_and_form(word, text, expected):
    assert found(text, words=[word]) == expected


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"GLX-\d{4}", "glx-1234 GLX-12\u200b34 GLX-\uff11234", ["GLX-12\u200b34", "GLX-\uff11234"]),
        (r"(?i)GLX-\d{4}", "glx-1234", ["glx-1234"]),
        ("\uff08\\d\uff09", "(1) \uff082\uff09", ["(1)", "\uff082\uff09"]),
        (r"\Qa.b\E|[[:upper:]\]]{3}", "a.b axb A]B", ["a.b", "A]B"]),
    ],
)
def test_a_pattern_keeps_its_case_and_sees_through_disguises(pattern, text, expected):
    assert found(text, patterns=[pattern]) == expected


def test_a_match_inside_an_exception_does_not_count():
    keys = {"words": ["Acme"], "patterns": [r"\d{3}"], "except": ["acme pay", "dial 112"]}
    assert found("Acme Pay, Acme Payments, dial 112, dial 113", **keys) == ["Acme", "113"]


PATTERNS = [CARD, r"ab+c?", r"(?s)<.*?>", r"^a", r"c$", r"(a|ab)(c|bcd)", r"\bb{2,3}\b", r"[^ ]+@[a-c]+", r"(?i)A\.B"]
texts = st.lists(st.sampled_from([*"abcd <>@.\n", "4111 ", "1111", "ab", " ab ab"]), max_size=30).map("".join)


def in_pieces(own, text, cuts):
    matches, spans, edges = Matches(own), [], sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    for start, end in pairwise(edges):
        settled = matches.settled
        spans += (new := matches.advance(text[start:end], None))
        assert all(match.start >= settled for match in new)
    settled, new = matches.settled, matches.advance("", "whole")
    assert all(match.start >= settled for match in new)
    return spans + new


@settings(max_examples=400)
@given(st.sampled_from(PATTERNS), texts, st.lists(st.integers(0, 200), max_size=40))
def test_a_pattern_finds_what_python_finds_however_the_text_is_cut(pattern, text, cuts):
    expected = [match.span() for match in re.finditer(pattern.replace("c$", r"c\Z"), text)]
    assert [match[:2] for match in in_pieces(finders(patterns=[pattern]), text, cuts)] == expected


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"ab c\u200b\u0301\uff41水", "ab ", " c", "aaaaaaaaaaaa"]), max_size=30).map("".join),
    st.lists(st.integers(0, 200), max_size=40),
)
def test_words_and_exceptions_find_the_same_however_the_text_is_cut(text, cuts):
    own = finders(words=["a", "ab", "ab c", "c ab", "水"], patterns=["b+ "], except_=["c ab c", "水水"])
    assert in_pieces(own, text, cuts) == Matches(own).advance(text, "whole")


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("We like apples", ""),
        ("We like Ac", "Ac"),
        ("We like Acorn", ""),
        ("We like Acme P", "Acme P"),
        ("We like Acme Pay,", ""),
        ("It is 4111 11", "4111 11"),
        ("It is 4111 or", ""),
        ("<a> and", ""),
    ],
)
def test_text_is_held_for_as_long_as_it_could_match_and_no_longer(text, held):
    matches = Matches(finders(words=["Acme"], patterns=[CARD, "(?s)<.*?>"], except_=["Acme Pay"]))
    for character in text:
        matches.advance(character, None)
    assert text[matches.settled :] == held


def test_a_match_that_never_finishes_is_searched_a_bounded_number_of_times_over():
    finder, searched = search.pattern_finder("(?s)<.*>", ""), []
    own = search.Search([lambda text, *more: searched.append(len(text)) or finder(text, *more)], str)
    for piece in ["<", *["words"] * 100_000]:
        own.advance(piece, ended=False)
    assert sum(searched) < 12 * 500_000


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(?<=a)b", "look-arounds"),
        (r"(a)\1", "back-references"),
        ("a(", "missing \\)"),
        ("a*", "empty text"),
        ("\bword", "backspace"),
        ("a{,3}", "read as plain text"),
    ],
)
def test_a_pattern_that_cannot_run_as_it_was_meant_is_refused(pattern, cause):
    with pytest.raises(PolicyError, match=cause):
        Policy(name="p", patterns=["fine", pattern])
