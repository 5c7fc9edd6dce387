"""The spans of a text that placeholders replace."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from guardrail.audit.events import Outcome
from guardrail.enforcement.decision import Finding


class Mask(NamedTuple):
    start: int
    end: int
    placeholder: str
    rank: tuple[int, int, str] = (0, 0, "")
    """Of masks that start together, the lowest gives the placeholder."""


class Masks:
    """Masks that overlap become one, with the placeholder of the first."""

    def __init__(self, decided: Iterable[tuple[Finding, Outcome]] = ()) -> None:
        self._masks: list[Mask] = []
        self.add(decided)

    def __bool__(self) -> bool:
        return bool(self._masks)

    def add(self, decided: Iterable[tuple[Finding, Outcome]], sent: int = 0) -> None:
        """The first `sent` characters have left, and can't be masked any more."""
        for finding, outcome in decided:
            start, end = finding.span
            if outcome == "mask" and max(start, sent) < end:
                rank = -finding.policy.priority, -end, finding.policy.name
                goes_on = (finding.continues or start < sent) and self.touch(max(start, sent) - 1, max(start, sent))
                self.insert(Mask(max(start, sent) - goes_on, end, finding.placeholder, rank))

    def insert(self, mask: Mask) -> None:
        overlap = self._overlap(mask.start, mask.end)
        merged = [*self._masks[overlap], mask]
        first = min(merged, key=lambda own: (own.start, own.rank))
        self._masks[overlap] = [first._replace(end=max(own.end for own in merged))]

    def take_back(self, length: int) -> None:
        """Drops the masks that begin past `length`, and shortens one that crosses it."""
        self._masks = [mask._replace(end=min(mask.end, length)) for mask in self._masks if mask.start < length]

    def touch(self, start: int, end: int) -> bool:
        return bool(self._masks[self._overlap(start, end)])

    def apply(self, text: str, offset: int = 0) -> str:
        """Masks the part of a text that begins at `offset`. A placeholder stands where its mask begins."""
        parts, done = [], 0
        for mask in self._masks[self._overlap(offset, offset + len(text))] if text else ():
            if mask.start >= offset:
                parts += [text[done : mask.start - offset], mask.placeholder]
            done = mask.end - offset
        return "".join([*parts, text[done:]])

    def _overlap(self, start: int, end: int) -> slice:
        masks = self._masks
        return slice(bisect_right(masks, start, key=lambda m: m.end), bisect_left(masks, end, key=lambda m: m.start))
