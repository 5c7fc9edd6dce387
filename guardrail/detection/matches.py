"""The detector of a policy's `words` and `patterns`, and the phrases under `except` that excuse any finding."""

import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from guardrail.detection.checks import Conversation
from guardrail.detection.given import Given
from guardrail.detection.search import Finder, Match, Search, pattern_finder, phrase_finder
from guardrail.detection.validators import valid_length
from guardrail.enforcement.decision import Finding
from guardrail.enforcement.detector import Ending
from guardrail.enforcement.record import Tally
from guardrail.enforcement.transcript import Transcript
from guardrail.policy.folding import fold_for_patterns, fold_for_words
from guardrail.policy.schema import Settings

T = TypeVar("T")

_LEAD_CHARACTERS = 4096


class Finders:
    """A policy's words, patterns and exceptions, compiled once for all texts."""

    def __init__(self, policy: Settings) -> None:
        def kept(groups: Mapping[str, T]) -> dict[str, T]:
            return {name: own for name, own in groups.items() if not policy.categories or name in policy.categories}

        self.policy = policy
        self.words = [phrase_finder(words)] if (words := kept(policy.words)) else []
        patterns = [(pattern, name) for name, own in kept(policy.patterns).items() for pattern in own]
        tests = {name: partial(valid_length, validator) for name, validator in policy.validators.items()}
        self.patterns = [pattern_finder(pattern, name, tests.get(name, len)) for pattern, name in patterns]
        self.categories = [name for _, name in patterns]
        self.exceptions = [phrase_finder({"": policy.except_})] if policy.except_ else []


class Excuses:
    """Where the phrases under `except` stand in one text."""

    def __init__(self, finders: Sequence[Finder], offset: int = 0) -> None:
        self.search = Search(finders, fold_for_words, offset)
        self._spans: list[Match] = []  # both starts and ends rise

    def advance(self, new: str, ended: bool) -> None:
        for match in self.search.advance(new, ended):
            if not self.covers(match.start, match.end):
                self._spans.append(match)

    def covers(self, start: int, end: int) -> bool:
        before = bisect_right(self._spans, start, key=lambda span: span.start)
        return before > 0 and end <= self._spans[before - 1].end


class Matches:
    """The matches in one text that no exception covers."""

    def __init__(self, finders: Finders, offset: int = 0) -> None:
        self._categories, self.settled = finders.categories, offset
        self._patterns = Search(finders.patterns, fold_for_patterns, offset)
        self._searches = [Search(finders.words, fold_for_words, offset)] if finders.words else []
        self._searches += [self._patterns] if finders.patterns else []
        self._excuses = Excuses(finders.exceptions, offset) if finders.exceptions else None
        self._waiting: list[Match] = []
        self._reach = offset

    def advance(self, new: str, ending: Ending) -> list[Match]:
        """Matches come out in the order of the text, and none that lies inside an earlier one."""
        if ending == "cut":
            self._waiting += self._patterns.advance(new, ended=False)
            self._waiting += [match._replace(category=self._categories[n]) for n, match in self._patterns.unfinished()]
        for search in self._searches:
            self._waiting += search.advance("" if ending == "cut" and search is self._patterns else new, bool(ending))
        searched = known = min(search.settled for search in self._searches)
        if self._excuses:
            self._excuses.advance(new, bool(ending))
            known = min(known, self._excuses.search.settled)
        ready = sorted((match for match in self._waiting if match.start < known), key=lambda m: (m[0], -m[1], m[2]))
        self._waiting = [match for match in self._waiting if match.start >= known]
        self.settled = min([searched, *(match.start for match in self._waiting)])
        matches = []
        for match in ready:
            if match.end > self._reach and not (self._excuses and self._excuses.covers(match.start, match.end)):
                matches.append(match)
                self._reach = match.end
        return matches


class MatchDetector:
    """With a `lead`, it finds only the matches that begin in that earlier text and go on in this one.

    `conversation` is the chat that the text answers.
    """

    def __init__(self, finders: Finders, tally: Tally, lead: str = "", conversation: Conversation = ()) -> None:
        self._given = Given(finders.policy, conversation)
        self.example = Finding(finders.policy, "match")
        self._finders, self._tally, self._lead = finders, tally, lead[-_LEAD_CHARACTERS:]
        self._reported: set[tuple[int, int]] = set()
        self._read = 0
        self._start()

    @property
    def settled(self) -> int:
        return self._matches.settled if not self._lead or self._matches.settled < 0 else sys.maxsize

    def find(self, text: Transcript, ending: Ending) -> list[Finding]:
        if self.settled == sys.maxsize:
            return []
        end = text.length if ending else text.certain
        matches, self._read = self._matches.advance(text[self._read : end], ending), max(end, self._read)
        new = [m for m in matches if m[:2] not in self._reported and (not self._lead or m.start < 0 < m.end)]
        self._reported.update(match[:2] for match in new)
        new = [m for m in new if m.start < 0 or not self._given.allows(m.category, text[m.start : m.end])]
        self._tally.saw(float(bool(new)))
        policy = self._finders.policy
        return [Finding(policy, "match", m[:2], text.token_at(max(m.start, 0)), category=m.category) for m in new]

    def take_back(self, text: Transcript) -> None:
        self._reported = {(start, end) for start, end in self._reported if end <= text.length}
        self._start()

    def _start(self) -> None:
        self._matches, self._read = Matches(self._finders, -len(self._lead)), 0
        if self._lead:
            self._matches.advance(self._lead, None)
