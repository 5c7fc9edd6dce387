"""Reads audit logs, plain or gzipped, one event at a time."""

import codecs
import gzip
import json
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pydantic import JsonValue, ValidationError

from guardrail.audit.chain import is_torn
from guardrail.audit.events import EVENT, VERSION, AnyEvent, RequestEvent
from guardrail.audit.paths import Paths, distinct
from guardrail.errors import AuditError

_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Skipped:
    """A line that holds no event."""

    path: Path
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: skipped, {self.reason}"


OnSkip = Callable[[Skipped], object]


@dataclass(frozen=True)
class Filter:
    """Every part that is set must hold. Only requests have a policy that fired, an action or metadata."""

    since: datetime | None = None
    """Inclusive. A time without a zone is local."""
    until: datetime | None = None
    """Exclusive."""
    policy: Collection[str] = ()
    """One of these fired."""
    action: Collection[str] = ()
    """One of these was the request's action."""
    metadata: Mapping[str, JsonValue] = field(default_factory=dict)
    """A string also matches the value that it spells in JSON: "7" matches 7."""

    def __post_init__(self) -> None:
        for name in ("since", "until"):
            if (time := getattr(self, name)) and time.tzinfo is None:
                object.__setattr__(self, name, time.astimezone())
        for name in ("policy", "action"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))

    def matches(self, event: AnyEvent) -> bool:
        if (self.since and event.time < self.since) or (self.until and event.time >= self.until):
            return False
        if not (self.policy or self.action or self.metadata):
            return True
        return (
            isinstance(event, RequestEvent)
            and (not self.action or event.action in self.action)
            and (not self.policy or any(p.fired and p.name in self.policy for p in event.policies))
            and all(key in event.metadata and _same(event.metadata[key], v) for key, v in self.metadata.items())
        )


def _same(value: JsonValue, wanted: JsonValue) -> bool:
    return value == wanted or (not isinstance(value, str) and json.dumps(value, separators=(",", ":")) == wanted)


def lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line as it is stored, with its newline if it has one, numbered from 1."""
    number = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file, 1):
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise AuditError(f"{path}:{number + 1}: the gzip data is damaged or cut short") from error
    except OSError as error:
        raise AuditError(f"can't read the audit log {path}: {error.strerror}") from error


def warn(skipped: Skipped) -> None:
    warnings.warn(str(skipped), stacklevel=4)


def parse(path: Path, number: int, line: bytes, on_skip: OnSkip = warn) -> AnyEvent | None:
    """The line's event. None for a blank line, and for one that was reported to `on_skip`."""
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        event = EVENT.validate_json(line)
    except ValidationError as error:
        if line.strip():
            on_skip(Skipped(path, number, _fault(path, number, line, error)))
        return None
    if event.time.tzinfo is None:
        on_skip(Skipped(path, number, "its time has no zone"))
        return None
    return event


def _fault(path: Path, number: int, line: bytes, error: ValidationError) -> str:
    try:
        record = json.loads(line.decode())
    except (ValueError, RecursionError):
        return "torn, or not JSON in UTF-8"
    version = record.get("version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise AuditError(
            f"{path}:{number}: format version {version} is later than this reader's {VERSION}; upgrade latentguard"
        )
    # Pydantic's own message quotes the value, which may be recorded text.
    where = ".".join(map(str, error.errors()[0]["loc"][1:]))
    return f"{where!r:.60} is missing or wrong" if where else "not an audit event"


def read_events(paths: Paths, filter: Filter | None = None, on_skip: OnSkip = warn) -> Iterator[AnyEvent]:
    """The events that match, in the order of the files. A line that can't be read goes to `on_skip`."""
    for path in distinct(paths):
        found = foreign = False
        for number, line in lines(path):
            event = parse(path, number, line, on_skip)
            found = found or event is not None
            foreign = foreign or (not found and bool(line.strip()) and not is_torn(line))
            if event is not None and (filter is None or filter.matches(event)):
                yield event
        # Counts of zero would say that nothing had happened.
        if foreign and not found:
            raise AuditError(f"{path}: no line is an audit event; give the log as it was written, JSON Lines in UTF-8")


def read_requests(paths: Paths, filter: Filter | None = None, on_skip: OnSkip = warn) -> Iterator[RequestEvent]:
    """As `read_events`, without the start events."""
    return (event for event in read_events(paths, filter, on_skip) if isinstance(event, RequestEvent))
