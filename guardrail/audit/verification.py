"""Follows each writer's chain through a set of logs, and finds the first damage."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from guardrail.audit.chain import KEY_VARIABLE, find_key, is_torn, matches, read_link
from guardrail.audit.events import Link, Record
from guardrail.audit.paths import Paths, distinct
from guardrail.audit.reader import lines

Kind = Literal["edited", "removed", "reordered", "duplicated", "inserted", "unverified"]

_TORN_LISTED = 100
_TIME = re.compile(rb'"time":"([^"]*)"')


class Damage(Record):
    file: Path
    line: int
    kind: Kind
    detail: str


class Verdict(Record):
    ok: bool
    """There are events, and no damage."""
    damage: Damage | None
    """The first, with files taken in the order of their first events."""
    events: int
    writers: int
    keyed: bool
    torn: int
    """Lines cut short, as a crash leaves them. One that breaks a chain is damage too."""
    torn_lines: tuple[str, ...]
    """The first 100, as file:line."""
    empty: tuple[Path, ...]
    """Files without events."""
    headless: int
    """Writers whose first events are in none of the files."""


class _Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class _Run:
    """One writer's events in one file."""

    first: Link
    began: _Place
    last: Link
    ended: _Place
    torn_before: _Place | None
    torn_after: _Place | None = None
    gap: tuple[range, _Place] | None = None


def verify(paths: Paths, key: str | bytes | None = None, partial: bool = False) -> Verdict:
    """Checks logs given in any order. With `partial`, a writer's first events may be missing."""
    walk = _Walk(find_key(key))
    empty = tuple(file for file in distinct(paths) if not walk.read(file))
    headless = walk.join(partial)
    damage = min(walk.damage.values(), key=lambda found: walk.began.get(found.file, b"~"), default=None)
    return Verdict(
        ok=walk.events > 0 and damage is None,
        damage=damage,
        events=walk.events,
        writers=len(walk.runs),
        keyed=walk.key is not None,
        torn=walk.torn,
        torn_lines=tuple(walk.torn_lines),
        empty=empty,
        headless=headless,
    )


class _Walk:
    def __init__(self, key: bytes | None) -> None:
        self.key = key
        self.events = self.torn = 0
        self.torn_lines: list[str] = []
        self.runs: dict[str, dict[Path, _Run]] = {}
        self.damage: dict[Path, Damage] = {}
        self.began: dict[Path, bytes] = {}

    def read(self, file: Path) -> bool:
        """Checks a file by itself, and says whether it has events."""
        runs: dict[str, _Run] = {}
        torn = None
        for number, line in lines(file):
            line, place = line.removesuffix(b"\n"), _Place(file, number)
            if file not in self.began and (time := _TIME.search(line)):
                self.began[file] = time[1]
            if link := read_link(line):
                self.events += 1
                self._check_hash(line, link, place)
                if run := runs.get(link.writer):
                    self._extend(run, link, place, torn)
                else:
                    runs[link.writer] = _Run(link, place, link, place, torn)
            elif is_torn(line):
                torn = place
                self.torn += 1
                if self.torn <= _TORN_LISTED:
                    self.torn_lines.append(str(place))
            elif read_link(line.removesuffix(b"\r")):
                self._report(place, "edited", "its line ending was changed to CRLF; verify the file as it was written")
            elif b'"chain"' in line:
                self._report(place, "edited", "its chain field is not as it was written")
            else:
                self._report(place, "inserted", "it is in no chain")
        for writer, run in runs.items():
            run.torn_after = torn if torn and torn.line > run.ended.line else None
            self.runs.setdefault(writer, {})[file] = run
        return bool(runs)

    def join(self, partial: bool) -> int:
        """Checks each chain from file to file, and counts those without a head."""
        headless = 0
        for by_file in self.runs.values():
            before, *rest = sorted(by_file.values(), key=lambda run: run.first.sequence)
            if count := before.first.sequence:
                headless += 1
                if not partial:
                    self._report_gap(range(count), before.began, before.torn_before)
            for run in rest:
                self._extend(before, run.first, run.began, None, before.torn_after or run.torn_before)
                before = run
        return headless

    def _check_hash(self, line: bytes, link: Link, place: _Place) -> None:
        if line.startswith(codecs.BOM_UTF8):
            self._report(place, "edited", "a byte order mark was put before it; verify the file as it was written")
        elif link.keyed and not self.key:
            self._report(place, "unverified", f"it is keyed; set {KEY_VARIABLE} or give the key")
        elif self.key and not link.keyed:
            self._report(place, "unverified", "it is not keyed, so anyone could have written it")
        elif not matches(line, link, self.key):
            self._report(place, "edited", "it doesn't match its hash" + (", or the key is wrong" if self.key else ""))

    def _extend(self, run: _Run, link: Link, place: _Place, torn: _Place | None, cut: _Place | None = None) -> None:
        """`torn` is the file's last torn line so far, and `cut` one known to lie between the two events."""
        expected = run.last.sequence + 1
        known = self.damage.get(place.file)
        if known and known.line == place.line:
            # A damaged line's claims must not put the blame on a sound one.
            if link.sequence != expected:
                return
        elif link.sequence < expected:
            self._report_late(run, link, place)
            return
        elif link.sequence > expected:
            missing = range(expected, link.sequence)
            self._report_gap(missing, place, torn if torn and torn.line > run.ended.line else cut)
            run.gap = run.gap or (missing, place)
        elif link.previous != run.last.hash:
            self._report(run.ended, "edited", f"it is not the event that {place} follows")
        run.last, run.ended = link, place

    def _report_gap(self, missing: range, place: _Place, torn: _Place | None) -> None:
        which = f"event {missing[0]} is" if missing[0] == missing[-1] else f"events {missing[0]} to {missing[-1]} are"
        if torn:
            self._report(torn, "edited", f"it is cut short, and {which} missing from the chain of {place}")
        else:
            self._report(place, "removed", f"its writer's {which} missing before it")

    def _report_late(self, run: _Run, link: Link, place: _Place) -> None:
        early = run.began if link.sequence < run.first.sequence else None
        if run.gap and link.sequence in run.gap[0]:
            early = run.gap[1]
        if early:
            self._report(early, "reordered", f"it was written after {place}")
        elif link.sequence == run.last.sequence and link.hash != run.last.hash:
            self._report(place, "inserted", f"it and {run.ended} both claim to be their writer's event {link.sequence}")
        else:
            self._report(place, "duplicated", f"its writer's event {link.sequence} has appeared before")

    def _report(self, place: _Place, kind: Kind, detail: str) -> None:
        known = self.damage.get(place.file)
        # What looked removed may turn up further down.
        if (
            not known
            or place.line < known.line
            or (place.line, known.kind, kind) == (known.line, "removed", "reordered")
        ):
            self.damage[place.file] = Damage(file=place.file, line=place.line, kind=kind, detail=detail)
