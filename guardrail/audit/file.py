"""Appends chained events to a file that threads and processes share."""

import os
import stat
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from guardrail.audit.chain import find_key, seal
from guardrail.audit.paths import expanded
from guardrail.errors import AuditError

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class FileSink:
    """Appends JSON Lines to a file that only its owner can read. The key defaults to $LATENTGUARD_AUDIT_KEY."""

    def __init__(self, path: str | Path, key: str | bytes | None = None) -> None:
        self.path = expanded(path).absolute()
        self._key = find_key(key)
        self._begin_chain()
        _sinks.add(self)

    def __call__(self, event: dict[str, Any]) -> None:
        with self._lock:
            line, digest = seal(event, self._writer, self._sequence, self._previous, self._key)
            try:
                # Opened for each event, so that rotation needs no signal.
                with _opened(self.path) as descriptor, _locked(descriptor):
                    self._append(descriptor, line, digest)
            except OSError as error:
                raise AuditError(f"can't write the audit log {self.path}: {error.strerror}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is a new writer, or two would count the same sequence.
        return type(self), (self.path, self._key)

    def _begin_chain(self) -> None:
        self._lock = threading.Lock()
        self._writer, self._sequence, self._previous = uuid.uuid4().hex, 0, ""
        self._tore = False

    def _append(self, descriptor: int, line: bytes, digest: str) -> None:
        data = (b"\n" if self._ends_torn(descriptor) else b"") + line + b"\n"
        written = 0
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
        finally:
            if 0 < written < len(data) and _take_back(descriptor, written):
                written = 0
            if written:
                self._tore = written < len(data)
            # An event that lacks only its newline will be read, so it counts.
            if written >= len(data) - 1:
                self._sequence, self._previous = self._sequence + 1, digest

    def _ends_torn(self, descriptor: int) -> bool:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return self._tore
        if not status.st_size:
            return False
        with suppress(OSError):  # the log may be open for writing only
            os.lseek(descriptor, -1, os.SEEK_END)
            try:
                return os.read(descriptor, 1) not in (b"\n", b"")
            finally:
                os.lseek(descriptor, 0, os.SEEK_END)
        return self._tore


def _take_back(descriptor: int, count: int) -> bool:
    try:
        os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - count, 0))
        os.lseek(descriptor, 0, os.SEEK_END)
    except OSError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        descriptor = _open(path)
    except FileNotFoundError:
        # `parents=True` would leave all but the last folder open to others.
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        descriptor = _open(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(path: Path) -> int:
    if stream := _STREAMS.get(str(path)):
        # A pipe is opened anew to get a lock of its own. A socket can't be, and a file must keep the app's offset.
        if path.is_fifo():
            with suppress(PermissionError):
                return os.open(path, _APPEND)
        return os.dup(stream)
    # Holding a pipe's reading end would hide that nobody else reads it.
    if not path.is_fifo():
        with suppress(PermissionError):
            return os.open(path, _APPEND & ~os.O_WRONLY | os.O_RDWR, 0o600)
    return os.open(path, _APPEND, 0o600)


_sinks: WeakSet[FileSink] = WeakSet()


def _begin_chains() -> None:
    for sink in _sinks:
        sink._begin_chain()


if sys.platform == "win32":
    _one_at_a_time = threading.Lock()

    @contextmanager
    def _locked(descriptor: int) -> Iterator[None]:
        with _one_at_a_time:
            yield

else:
    import fcntl

    os.register_at_fork(after_in_child=_begin_chains)

    @contextmanager
    def _locked(descriptor: int) -> Iterator[None]:
        with suppress(OSError):  # some devices and file systems have no locks; an append is still one write
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # closing would not release it if a child was forked meanwhile
                fcntl.flock(descriptor, fcntl.LOCK_UN)
