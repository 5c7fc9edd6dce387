"""Finds disguised words, such as "i d i o t", "1d10t" or one with invisible characters, and spells them plainly."""

from collections.abc import Iterator
from typing import NamedTuple

import regex
from tokenizers import Tokenizer

from guardrail.policy.folding import fold_for_patterns

_LOOKS_LIKE = {"0": "o", "3": "e", "4": "a", "5": "s", "7": "t", "@": "a", "$": "s"}
_LEET = [str.maketrans(_LOOKS_LIKE | {"1": one}) for one in "il"]
_SIGN = "[A-Za-z013457@$]"
_INVISIBLE = r"\p{Default_Ignorable_Code_Point}\p{Cf}"

_STYLED = regex.compile(rf"[\p{{L}}\p{{Nd}}\u24b6-\u24e9{_INVISIBLE}]++\u3000?")
_SPACED = regex.compile(rf"(?<![^\W_]|\w['\u2019]|[@$]){_SIGN}([ ._*-]){_SIGN}(?:\1{_SIGN}(?![^\W_]|[@$])){{1,60}}")
_MIXED = regex.compile(rf"(?<![\w@$])(?=[A-Za-z]*+[013457@$]){_SIGN}{{3,20}}+(?![\w@$]|\.\w)")
_AT_ONE_END = regex.compile(r"[^A-Za-z]+[A-Za-z]+|[A-Za-z]+[^A-Za-z]+")
_NUMBERED = regex.compile(r"\d+[A-Za-z]{1,2}|[A-Z]+\d+|[A-Za-z]+1|\d+x\d+")  # such as 5th, A55, foo1 and 4x4
_LAST_GAP = regex.compile(r"(?r)(?<=\S)(?<!(?<![^\W_])[^\W_]|[@$])(?=\s)|(?<=\S)(?=\s\s|[^\S ])")


class Spelling(NamedTuple):
    text: str
    ends: list[int] | None = None
    """For each character, where it ends in the original text. None if nothing was respelt."""


_Edit = tuple[int, int, list[tuple[str, int]]]
"""The start and end of a disguised word, and its plain characters, each with the position at which it ends."""


def last_gap(text: str) -> int:
    """The last end of a word that can't lie inside a spaced-out word, or 0. The two sides can be respelt apart."""
    gap = _LAST_GAP.search(text)
    return gap.start() if gap else 0


class Speller:
    """The tokenizer is its dictionary: of two spellings, the one with fewer and commoner tokens is the word."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def plain(self, text: str) -> Spelling:
        spelling = Spelling(text)
        for find in (_styled, self._spaced, self._leet):
            if edits := list(find(spelling.text)):
                spelling = _edited(spelling, edits)
        return spelling

    def _spaced(self, text: str) -> Iterator[_Edit]:
        for match in _SPACED.finditer(text):
            start, letters = match.start(), match[0][::2]
            if not any(map(str.isalpha, letters)):
                continue
            # In "a m o r o n" the first letter is a word of its own, and in "a s s e t" it is not.
            apart = match[1] == " " and letters[0] in "aAI" and len(letters) > 3
            if apart and self._rarity(letters[1:]) < self._rarity(letters):
                start, letters = start + 2, letters[1:]
            yield start, match.end(), list(zip(letters, range(start + 1, match.end() + 1, 2), strict=True))

    def _leet(self, text: str) -> Iterator[_Edit]:
        for match in _MIXED.finditer(text):
            if not any(map(str.isalpha, match[0])) or _NUMBERED.fullmatch(match[0]):
                continue
            word = min((match[0].translate(table) for table in _LEET), key=self._rarity)
            word = word.upper() if match[0].isupper() else word
            # Signs at one end are usual in names and amounts, so such a word counts only if it is a common one.
            if self._rarity(word)[0] <= (1 if _AT_ONE_END.fullmatch(match[0]) else (len(word) + 1) // 2):
                yield (
                    match.start(),
                    match.end(),
                    list(zip(word, range(match.start() + 1, match.end() + 1), strict=True)),
                )

    def _rarity(self, word: str) -> tuple[int, int]:
        """A BPE vocabulary numbers its commoner tokens first."""
        tokens = self._tokenizer.encode(f"a {word.lower()}", add_special_tokens=False).ids[1:]
        return len(tokens), max(tokens, default=0)


def _styled(text: str) -> Iterator[_Edit]:
    """Words that are ASCII once their invisible characters are dropped and their full-width ones narrowed."""
    for match in () if text.isascii() else _STYLED.finditer(text):
        if not match[0].isascii():
            plain = [
                (new, end) for end, old in enumerate(match[0], match.start() + 1) for new in fold_for_patterns(old)
            ]
            if plain and all(character.isascii() for character, _ in plain):
                yield match.start(), match.end(), plain


def _edited(spelling: Spelling, edits: list[_Edit]) -> Spelling:
    old = spelling.ends or range(1, len(spelling.text) + 1)
    parts: list[str] = []
    ends: list[int] = []
    done = 0
    for start, end, plain in edits:
        parts += [spelling.text[done:start], *(character for character, _ in plain)]
        ends += [*old[done:start], *(old[at - 1] for _, at in plain[:-1]), old[end - 1]]
        done = end
    return Spelling("".join([*parts, spelling.text[done:]]), [*ends, *old[done:]])
