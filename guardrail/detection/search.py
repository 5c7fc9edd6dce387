"""Searches a text for words and patterns while it arrives, however it is cut into pieces."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import regex

from guardrail.policy.folding import Fold, fold_all, fold_for_words
from guardrail.policy.patterns import compile_pattern

# In these scripts a word needs no space around it. Korean has spaces, but joins particles to its nouns.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[\p{{No}}{_UNSPACED}]]"
_UNITS = regex.compile(rf"(?V1)(\s+)|{_LETTER}+|\X")
_LAST_WORD = regex.compile(rf"(?V1r)[{_LETTER}\p{{Cf}}_]{{0,1000}}")
_REST_OF_WORD = regex.compile(rf"(?V1)[{_LETTER}\p{{Cf}}_]{{0,1000}}")
_CONTEXT = 8  # characters before a search, by which it tells where a word begins
_LONG_WAIT = 1024
_TELLING = 6
_CODE = regex.compile(r"[\d@]")


class Match(NamedTuple):
    start: int
    end: int
    category: str


Finder = Callable[[str, int, bool], tuple[list[Match], int]]
"""Takes a folded text, where to start, and whether the text has ended.

Gives the matches that no further text can change, and the first place at which another may yet begin.
"""


def whole_words(text: str) -> int:
    """The length of the text without a last word that may go on."""
    return len(text) - len(_LAST_WORD.match(text)[0])


def rest_of_word(text: str) -> int:
    """How many of the text's first characters continue a word."""
    return len(_REST_OF_WORD.match(text)[0])


def phrase_finder(phrases: Mapping[str, Sequence[str]]) -> Finder:
    """Finds the longest phrase at each word. Any run of white space counts as one space."""
    categories = {" ".join(fold_all(p, fold_for_words).split()): name for name, own in phrases.items() for p in own}
    ordered = sorted(categories)

    def begins_phrase(text: str) -> bool:
        at = bisect_left(ordered, text)
        return at < len(ordered) and ordered[at].startswith(text)

    def find(text: str, start: int, ended: bool) -> tuple[list[Match], int]:
        matches: list[Match] = []
        for first in _UNITS.finditer(text):
            unit, seen, longest = first if first.start() >= start else None, "", None
            while unit and begins_phrase(seen := seen + (" " if unit[1] else unit[0])):
                if unit.end() == len(text) and not ended:
                    return matches, first.start()
                if seen in categories:
                    longest = Match(first.start(), unit.end(), categories[seen])
                unit = _UNITS.match(text, unit.end())
            matches += [longest] if longest else []
        return matches, len(text)

    return find


def pattern_finder(pattern: str, category: str, valid_length: Callable[[str], int] = len) -> Finder:
    """If the pattern has a group named "value", only that group is the match."""
    whole, partial = compile_pattern(pattern)
    group = whole.groupindex.get("value", 0)

    def find(text: str, start: int, ended: bool) -> tuple[list[Match], int]:
        matches: list[Match] = []
        for found in (whole if ended else partial).finditer(text, start):
            if found.end() == len(text) and not ended:
                return matches, found.start()
            if found[group] and (length := valid_length(found[group])):
                matches.append(Match(found.start(group), found.start(group) + length, category))
        return matches, len(text)

    return find


class Search:
    """One text's search by finders that share a way of folding. Its positions count from `offset`."""

    def __init__(self, finders: Sequence[Finder], fold: Fold, offset: int = 0) -> None:
        self._finders, self._fold, self._starts = finders, fold, [0] * len(finders)
        self._text = ""  # folded, from just before the first unfinished match
        self._origins: list[int] = []  # where each of its characters stands in the real text
        self._waiting: list[str] = []
        self._folded = self._read = self.settled = offset

    def advance(self, new: str, ended: bool) -> list[Match]:
        self._waiting.append(new)
        self._read += len(new)
        # An unfinished match is searched again each time. A long one waits for more text, to keep the cost linear.
        if not ended and len(self._text) > _LONG_WAIT and self._read - self._folded < len(self._text) // 8:
            return []
        self._add("".join(self._waiting))
        matches = []
        for n, finder in enumerate(self._finders):
            found, self._starts[n] = finder(self._text, self._starts[n], ended)
            matches += [Match(self._origins[start], self._origins[end - 1] + 1, name) for start, end, name in found]
        first = min(self._starts, default=len(self._text))
        self.settled = self._origins[first] if first < len(self._text) else self._read
        if (done := first - _CONTEXT) > 0:
            self._text, self._starts = self._text[done:], [start - done for start in self._starts]
            del self._origins[:done]
        return matches

    def unfinished(self) -> list[tuple[int, Match]]:
        """By the index of a finder: its unfinished match, if that looks more like a number or a code than a word."""
        self._add("".join(self._waiting))
        return [
            (n, Match(self._origins[start], self._read, ""))
            for n, start in enumerate(self._starts)
            if len(self._text) - start >= _TELLING and _CODE.search(self._text, start)
        ]

    def _add(self, new: str) -> None:
        if new.isascii():
            self._text += self._fold(new)
            self._origins += range(self._folded, self._read)
        else:
            parts = list(map(self._fold, new))
            self._text += "".join(parts)
            self._origins += [at for at, part in enumerate(parts, self._folded) for _ in part]
        self._waiting, self._folded = [], self._read
