"""The detector for disguised words that our own model writes.

The model's states on "i-d-i-o-t" show little of the word, so the plain spelling is read in a pass of its own.
Other texts need no such detector, since the model only ever reads them in plain spelling.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Ending
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.spelling import Speller, last_gap

_CONTEXT = 120  # characters that are read before a disguised word
_LONGEST_WORD = 160


class DisguiseDetector:
    """`scan` has one policy judge a text between two of the engine's steps."""

    def __init__(self, tally: Tally, speller: Speller, scan: Callable[[str], Future[list[Finding]]]) -> None:
        self.example, self.settled = Finding(tally.policy, "word"), 0
        self._tally, self._speller, self._scan = tally, speller, scan
        self._done = 0  # the text before this character has been judged
        self._pending: tuple[int, int, Future[list[Finding]]] | None = None  # with the start and end of its text

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        if self._pending and not self._pending[2].done():
            return []
        findings = self._collect(text)
        rest = text[self._done :]
        whole = len(rest) if ending else last_gap(rest) or (len(rest) > _LONGEST_WORD) * len(rest)
        if self._speller.plain(rest[:whole]).ends:
            before = text[max(self._done - _CONTEXT, 0) : self._done]
            start = self._done - len(before) + (before.find(" ") + 1 if self._done > _CONTEXT else 0)
            self._pending = start, self._done + whole, self._scan(text[start : self._done + whole])
        else:
            self._done += whole
        held = self._pending or self._speller.plain(rest[whole:]).ends
        self.settled = self._done if held else text.length
        return findings

    def take_back(self, text: Transcript) -> None:
        start = max(min(self._done, text.length) - _LONGEST_WORD, 0)
        self._pending, self.settled = None, min(self.settled, text.length)
        if self._done > text.length:
            self._done = start + last_gap(text[start:] + " ")

    def _collect(self, text: Transcript) -> list[Finding]:
        """The findings in the new words of the text that was last scanned."""
        if not self._pending:
            return []
        (offset, end, scan), self._pending, findings = self._pending, None, []
        for finding in scan.result():
            start, stop = max(offset + finding.span[0], self._done), offset + finding.span[1]
            start += text[start:stop].startswith(" ")
            if start < stop:
                self._tally.saw(finding.score)
                findings.append(replace(finding, span=(start, stop), token=text.token_at(start), excerpt=None))
        self._done = end
        return findings
