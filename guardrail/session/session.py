"""The life of a request, which ends in exactly one audit event whatever happens to it."""

import contextvars
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from guardrail.audit.events import Event, Mode, RequestEvent, Usage
from guardrail.audit.log import AuditLog
from guardrail.audit.recording import Redact, record
from guardrail.chat.replies import Chunk, Reply
from guardrail.detection.calls import CheckCall
from guardrail.detection.checks import Caller, Conversation, Objections
from guardrail.detection.policies import ActivePolicy, applying, crossing, detectors_for, tallies_for
from guardrail.detection.scanner import Scanner
from guardrail.enforcement.decision import Abilities
from guardrail.enforcement.detector import Detectors
from guardrail.enforcement.draft import Finish
from guardrail.enforcement.record import RequestRecord
from guardrail.enforcement.reports import ReportedWords
from guardrail.enforcement.review import Review
from guardrail.enforcement.traces import trace
from guardrail.enforcement.transcript import Transcript
from guardrail.engines.engine import Engine
from guardrail.errors import AuditError, GuardError, InputError
from guardrail.session.reporting import calls_for_report
from guardrail.session.scrubbing import scrub
from guardrail.worker import Worker, after_fork, exiting, on_worker

MAX_METADATA_BYTES = 64_000


class Cancelled(GuardError):
    def __str__(self) -> str:
        return "the request was cancelled, or its guard was closed"


class GuardCore:
    """What a guard's sessions share. Events are written on one thread, so a slow sink stalls no step."""

    def __init__(
        self,
        engine: Engine,
        policies: Sequence[ActivePolicy],
        log: AuditLog,
        mode: Mode,
        holdback: int | None,
        redact: Redact | None,
    ) -> None:
        self.engine, self.policies, self.mode, self.holdback = engine, policies, mode, holdback
        self.scanner = Scanner(engine, policies)
        self.enforces_input = mode == "enforce" and bool(applying(policies, "input"))
        self.masking = [policy for policy in policies if policy.settings.action == "mask" and mode == "enforce"]
        self.calls: set[CheckCall[Objections]] = set()
        """The calls of users' checks that have not returned."""
        self.redact = redact
        """None if texts are not recorded."""
        self.captures: list[list[RequestEvent]] = []
        self.open: set[Session] = set()
        self.closed = False
        self.writable = True
        self.worker = Worker("audit")
        self._log = log
        after_fork(self._forked)

    def write(self, event: Event) -> None:
        try:
            self._log.write(event)
        except AuditError:
            self.writable = False
            raise
        self.writable = True
        if isinstance(event, RequestEvent):
            for events in self.captures:
                events.append(event)

    def begin(self, kind: str, count: int) -> list["Session"]:
        if self.worker.current:
            raise GuardError("an audit sink can't call its own guard, which would wait for that sink")
        sessions = [Session(self, kind) for _ in range(count)]
        self.open.update(sessions)
        if self.closed:
            self.open.difference_update(sessions)
            for session in sessions:
                session.recorded.set_result(None)  # `close` may have seen it
            raise GuardError("this guard is closed")
        return sessions

    def _forked(self) -> None:
        """The parent process finishes the requests in flight, and writes their events."""
        self.calls.clear()
        for session in self.open.copy():
            session.disown()

    def close(self) -> None:
        self.closed = True
        for session in self.open.copy():
            if session.passive:
                session.end("cancelled")
        if not on_worker():
            wait([session.recorded for session in self.open.copy()])


class Session:
    def __init__(self, guard: GuardCore, kind: str) -> None:
        self.id = uuid.uuid4().hex
        self.record = RequestRecord(guard.mode, tallies_for(guard.policies))
        self.usage = Usage()
        self.streams = guard.writable
        """While the log can't be written, no text leaves ahead of its event."""
        self.sent = 0
        """How many characters of the reply have left."""
        self.cancelled = False
        self.passive = False
        """It only moves when its caller does, so closing the guard can't wait for it."""
        self.recorded: Future[None] = Future()
        """Done once the event is written. It holds the error that the caller must get, if any."""
        self.recorded.set_running_or_notify_cancel()
        self.guard, self.kind = guard, kind
        self._metadata: dict[str, Any] = {}
        self._began = time.perf_counter()
        self._context = contextvars.copy_context()
        self._ended = threading.Lock()
        self.caller = Caller(self.require_wanted, guard.calls, self._context.copy())
        self.conversation: Conversation = ()
        """The prompt as the model gets it."""
        self.on_disown: Callable[[BaseException], object] = bool

    def wanted(self) -> bool:
        return not (self.cancelled or self.guard.closed or exiting.is_set())

    def require_wanted(self) -> None:
        if not self.wanted():
            raise Cancelled

    def disown(self) -> None:
        """Fails a request that a child process has inherited, and writes no event for it."""
        self._ended.acquire(blocking=False)
        self.cancelled, self.recorded = True, Future()  # whoever waited on the old one may have held its lock
        self.recorded.set_exception(error := GuardError("this request belongs to the process that began it"))
        self.guard.open.discard(self)
        self.on_disown(error)

    def fail(self, error: BaseException | None) -> None:
        """Ends a request that has no answer. Without an ordinary error, it was cancelled."""
        failed = isinstance(error, Exception) and not isinstance(error, Cancelled)
        self.end("error" if failed else "cancelled", error if failed else None)

    def describe(self, metadata: object) -> None:
        """Takes a snapshot of the caller's metadata. Values that JSON lacks become strings."""
        if not isinstance(metadata, Mapping | None):
            raise InputError("'metadata' must be a dict")
        try:
            encoded = json.dumps(dict(metadata or {}), default=str, ensure_ascii=False).encode()
            snapshot = json.loads(encoded, parse_constant=str)
            RequestEvent.check_metadata(snapshot)
        except (TypeError, ValueError, RecursionError):
            raise InputError("'metadata' needs keys that are strings, valid Unicode and shallow nesting") from None
        if len(encoded) > MAX_METADATA_BYTES:
            raise InputError(f"'metadata' is larger than the limit of {MAX_METADATA_BYTES:,} bytes")
        self._metadata = snapshot

    def end(self, reason: str, error: BaseException | None = None) -> None:
        """Has the final event written. Only the first call counts."""
        if self._ended.acquire(blocking=False):
            self.guard.worker.submit(lambda: self._context.run(self._record, reason, error))

    def review(self, text: Transcript, can: Abilities, judging: Sequence[ActivePolicy], lead: str = "") -> Review:
        """Puts a reply under these policies. `lead` is the text that it continues, in which a match may begin."""
        tallies = self.record.tallies
        own = detectors_for(self.guard.policies, judging, tallies, self.caller, self.conversation)
        rereading = self.guard.scanner.disguises(judging, tallies, self.caller) if self.kind == "generate" else []
        detectors = Detectors(own.scorers, [*own.judges, *crossing(judging, tallies, lead), *rereading], rereading)
        asked = partial(calls_for_report, self.guard.engine, self.guard.policies, self.conversation)
        reported = ReportedWords(asked, self.conversation[-1]["content"] if self.conversation else "")
        return Review(text, detectors, self.record, can, self.guard.holdback, reported)

    @property
    def block_message(self) -> str | None:
        return self.record.blocker.message if self.record.blocker else None

    def finish(self, reason: Finish, review: Review | None, values: Sequence[Any] = ()) -> Chunk:
        """Ends a request that was answered or blocked. Its last chunk may leave once the event is `recorded`."""
        record = self.record
        if review and not record.blocker:
            text, encode = review.masks.apply(review.text.text), self.guard.engine.renderer.continuation
            steps = trace(review.text, review.masks, review.detectors.scorers, encode, record.firings)
            rest, record.texts.withheld = text[self.sent :], None
        else:
            text = rest = self.block_message or ""
            reason, steps, values = "content_filter", (), ()
        record.texts.reply = text
        self.end(reason)
        found = record.scores, tuple(record.firings), steps, tuple(values)
        separator = "\n\n" if record.blocker and self.sent else ""
        return Chunk(rest, Reply(text, record.action, reason, self.id, self.usage, *found), separator=separator)

    def then(self, callback: Callable[[BaseException | None], object]) -> None:
        self.recorded.add_done_callback(lambda recorded: callback(recorded.exception()))

    def _record(self, reason: str, error: BaseException | None) -> None:
        said, found = self.record.texts, list(self.record.firings)
        try:
            if self.guard.redact and (self.guard.masking or self.record.masked):
                scrub(self.record, self.guard.masking)
            try:
                firings, texts = record(said, found, self.guard.redact)
            except AuditError as failure:  # the request fails, and still leaves its event, without the texts
                (firings, texts), reason, error = record(said, found, None), "error", failure
            needs_format_2 = len(firings) < len(found) or any(firing.outcome == "mask" for firing in firings)
            event = {
                "version": 2 if needs_format_2 else 1,
                "model": self.guard.engine.name,
                "mode": self.guard.mode,
                "request_id": self.id,
                "kind": self.kind,
                "action": self.record.action,
                "finish_reason": reason,
                "error": type(error).__name__ if error else None,
                "usage": self.usage,
                "latency_ms": round((time.perf_counter() - self._began) * 1000, 2),
                "policies": self.record.results(),
                "firings": firings,
                "firings_left_out": len(found) - len(firings),
                "texts": texts,
                "metadata": self._metadata,
            }
            self.guard.write(RequestEvent.model_validate(event))
        except Exception as failure:
            error = failure
        if reason == "cancelled" and not error:
            error = Cancelled()
        self.guard.open.discard(self)
        if error:
            self.recorded.set_exception(error)
        else:
            self.recorded.set_result(None)


@contextmanager
def serving(sessions: Sequence[Session], metadata: object) -> Iterator[None]:
    """Ends the sessions with the block, which is not left before their events are written."""
    try:
        for session in sessions:
            session.describe(metadata)
        yield
    except BaseException as error:
        for session in sessions:
            session.fail(error)
        wait([session.recorded for session in sessions])
        raise
    for session in sessions:
        session.end("stop")
    for session in sessions:
        session.recorded.result()
