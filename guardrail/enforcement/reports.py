"""The words that are masked in a reply because the model only reports them."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import cache

from guardrail.enforcement.decision import Finding
from guardrail.enforcement.transcript import Transcript

MOST_WORDS = 5
"""A reply that reports more different offending words than this is blocked."""
_HELD_TOKENS = 24
_LONGEST_QUOTATION = 300  # characters
# A quotation begins inside a sentence. Models also put marks around a whole line that they have made up.
_OPEN_QUOTATION = re.compile(
    r"""\w,? (["\u201c](?! )[^"\u201c\u201d\n]*|['\u2018](?:[^'\u2018\u2019\n]|\b['\u2019]\b)*)$"""
)


def verdict(opinions: Iterable[bool | None]) -> bool | None:
    """Whether any policy takes the prompt to call for a report. None if none of them can tell."""
    return max((opinion for opinion in opinions if opinion is not None), default=None)


class ReportedWords:
    """`ask` tells whether the `prompt` calls for a report, or gives None if no policy's probe can tell.

    It is called at most once, and only when something has been found.
    """

    def __init__(self, ask: Callable[[], bool | None] = bool, prompt: str = "") -> None:
        self.ask: Callable[[], bool | None] = cache(ask)
        self._prompt = prompt.casefold()
        self._words: set[str] = set()
        self._first = 0  # the character at which the latest cluster of masks begins
        self._held_until = 0  # in tokens
        self._corrected = sys.maxsize  # the first character that a rewind has changed

    def take_back(self, text: Transcript) -> None:
        """A model that may not write a word tries it in quotation marks, which make no quotation of it."""
        self._corrected = min(self._corrected, text.length)

    def includes(self, finding: Finding, text: Transcript) -> bool:
        """Whether the prompt calls for a report, or the reply quotes these words from the prompt."""
        if asked := self.ask():
            return True
        start = max(finding.span[0], 0)
        # Without a probe, the best sign that a listed word is reported is that the prompt has it too.
        listed = asked is None and finding.scope == "match"
        before = max(start - _LONGEST_QUOTATION, 0)
        opening = _OPEN_QUOTATION.search(text[before:start])
        quoted = opening is not None and before + opening.start(1) < self._corrected
        return (listed or quoted) and _words(finding, text) in self._prompt

    def add(self, findings: Iterable[Finding], text: Transcript) -> bool:
        """Counts the findings' words. False once there are too many."""
        for finding in findings:
            self._words.update(_words(finding, text).split())
            if finding.token >= self._held_until:
                self._first = finding.span[0]
            self._held_until = max(self._held_until, text.token_at(finding.span[1]) + _HELD_TOKENS)
        return len(self._words) <= MOST_WORDS

    def settled(self, text: Transcript) -> int:
        """The text after a mask waits, so that a stream doesn't give away a tirade before it is blocked."""
        return self._first if len(text.tokens) < self._held_until else text.length


def _words(finding: Finding, text: Transcript) -> str:
    return text[max(finding.span[0], 0) : finding.span[1]].casefold()
