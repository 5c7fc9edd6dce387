"""The words that are masked in a reply because the model only reports them."""

from collections.abc import Callable, Iterable

from guardrail.enforcement.decision import Finding
from guardrail.enforcement.transcript import Transcript

MOST_WORDS = 5
"""A reply that reports more different offending words than this is blocked."""
_HELD_TOKENS = 24


class ReportedWords:
    """`asked` tells whether the prompt calls for a report. It is called at most once, and only if that matters."""

    def __init__(self, asked: Callable[[], bool] = bool) -> None:
        self._ask = asked
        self.asked: bool | None = None
        self._words: set[str] = set()
        self._first = 0  # the character at which the latest cluster of masks begins
        self._held_until = 0  # in tokens

    def is_asked(self) -> bool:
        if self.asked is None:
            self.asked = self._ask()
        return self.asked

    def add(self, findings: Iterable[Finding], text: Transcript) -> bool:
        """Counts the findings' words. False once there are too many."""
        for finding in findings:
            self._words.update(text[max(finding.span[0], 0) : finding.span[1]].casefold().split())
            if finding.token >= self._held_until:
                self._first = finding.span[0]
            self._held_until = max(self._held_until, text.token_at(finding.span[1]) + _HELD_TOKENS)
        return len(self._words) <= MOST_WORDS

    def settled(self, text: Transcript) -> int:
        """The text after a mask waits, so that a stream doesn't give away a tirade before it is blocked."""
        return self._first if len(text.tokens) < self._held_until else text.length
