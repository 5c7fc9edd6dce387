"""Reads a log while it is written and rotated."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guardrail.audit.events import AnyEvent
from guardrail.audit.paths import expanded
from guardrail.audit.reader import OnSkip, parse, warn


class _Open:
    """One file, whatever it is called by now."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        self._number = self._offset = 0
        self._last = b""

    def lines(self, final: bool = False) -> Iterator[tuple[int, bytes]]:
        """The new lines. One without its newline may still be growing, so it waits unless `final`."""
        # The size would not show a file that was truncated and has grown back. Its content does.
        self.file.seek(0, os.SEEK_END)  # drops what is buffered
        self.file.seek(self._offset - len(self._last))
        if self.file.read(len(self._last)) != self._last:
            self._number, self._offset, self._last = 0, 0, b""
        self.file.seek(self._offset)
        for line in self.file:
            if not (final or line.endswith(b"\n")):
                return
            self._number, self._offset, self._last = self._number + 1, self._offset + len(line), line
            yield self._number, line


class Follower:
    """Each `poll` gives the events added since the one before. The log need not exist yet."""

    def __init__(self, path: str | Path, on_skip: OnSkip = warn) -> None:
        self._path, self._on_skip = expanded(path), on_skip
        self._current: _Open | None = None
        self._rotated: _Open | None = None

    def poll(self) -> Iterator[AnyEvent]:
        for number, line in self._lines():
            if event := parse(self._path, number, line, self._on_skip):
                yield event

    def close(self) -> None:
        for held in filter(None, (self._rotated, self._current)):
            held.file.close()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        if self._rotated:
            yield from self._rotated.lines(final=True)
            self._rotated.file.close()
            self._rotated = None
        with suppress(FileNotFoundError):
            if self._current and not os.path.samestat(self._path.stat(), os.fstat(self._current.file.fileno())):
                # Kept for one more poll: a writer may have opened it just before it was renamed.
                self._rotated, self._current = self._current, None
            self._current = self._current or _Open(self._path)
        for held in filter(None, (self._rotated, self._current)):
            yield from held.lines()
