"""The life of a request, which ends in exactly one audit event whatever happens to it."""

import contextvars
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from guardrail.audit.events import Event, Mode, RequestEvent, Usage
from guardrail.audit.log import AuditLog
from guardrail.audit.recording import Redact, record
from guardrail.enforcement.checks import TextCheck
from guardrail.enforcement.draft import Finish
from guardrail.enforcement.findings import Findings
from guardrail.enforcement.scoring import Rule
from guardrail.errors import AuditError, GuardError, InputError
from guardrail.replies import Reply, TokenTrace
from guardrail.worker import Worker, exiting, on_worker

MAX_METADATA_BYTES = 64_000


class Ledger:
    """A guard's open requests and its log. Events are written on one thread, so a slow sink stalls no step."""

    def __init__(
        self,
        log: AuditLog,
        model: str,
        mode: Mode,
        rules: Sequence[Rule],
        checks: Sequence[TextCheck],
        redact: Redact | None,
    ) -> None:
        self.redact = redact
        """None if texts are not recorded."""
        self.captures: list[list[RequestEvent]] = []
        self.model, self.mode, self.rules, self.checks = model, mode, rules, checks
        self.open: set[Request] = set()
        self.closed = False
        self.writable = True
        self.worker = Worker("audit")
        self._log = log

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

    @contextmanager
    def requests(self, kind: str, count: int, metadata: object) -> Iterator[list["Request"]]:
        """Requests that last as long as the block, which is not left before their events are written."""
        requests = self.begin(kind, count)
        try:
            for request in requests:
                request.describe(metadata)
            yield requests
        except BaseException as error:
            for request in requests:
                request.end("error" if isinstance(error, Exception) else "cancelled", error)
            wait([request.recorded for request in requests])
            raise
        for request in requests:
            request.end("stop")
        for request in requests:
            request.recorded.result()

    def begin(self, kind: str, count: int) -> list["Request"]:
        if self.worker.current:
            raise GuardError("an audit sink can't call its own guard, which would wait for that sink")
        requests = [Request(self, kind) for _ in range(count)]
        self.open.update(requests)
        if self.closed:
            self.open.difference_update(requests)
            for request in requests:
                request.recorded.set_result(None)  # `close` may have seen it
            raise GuardError("this guard is closed")
        return requests

    def close(self) -> None:
        self.closed = True
        for request in self.open.copy():
            if request.passive:
                request.end("cancelled")
        if not on_worker():
            wait([request.recorded for request in self.open.copy()])


class Request:
    def __init__(self, ledger: Ledger, kind: str) -> None:
        self.id = uuid.uuid4().hex
        self.findings = Findings(ledger.rules, ledger.checks)
        self.usage = Usage()
        self.cancelled = False
        self.passive = False
        """It only moves when its caller does, so closing the guard can't wait for it."""
        self.recorded: Future[None] = Future()
        """Done once the event is written. It holds the error that the caller must get, if any."""
        self.recorded.set_running_or_notify_cancel()
        self._ledger, self._kind = ledger, kind
        self._metadata: dict[str, Any] = {}
        self._began = time.perf_counter()
        self._context = contextvars.copy_context()
        self._ended = threading.Lock()

    def wanted(self) -> bool:
        return not (self.cancelled or self._ledger.closed or exiting.is_set())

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
            self._ledger.worker.submit(lambda: self._context.run(self._record, reason, error))

    def reply(self, reason: Finish, text: str, trace: tuple[TokenTrace, ...]) -> Reply:
        found = self.findings
        return Reply(text, found.action, reason, self.id, self.usage, found.scores, tuple(found.firings), trace)

    def then(self, callback: Callable[[BaseException | None], None]) -> None:
        self.recorded.add_done_callback(lambda recorded: callback(recorded.exception()))

    def _record(self, reason: str, error: BaseException | None) -> None:
        said, found = self.findings.said, list(self.findings.firings)
        try:
            try:
                firings, texts = record(said, found, self._ledger.redact)
            except AuditError as failure:  # the request fails, and still leaves its event, without the texts
                (firings, texts), reason, error = record(said, found, None), "error", failure
            event = {
                "model": self._ledger.model,
                "mode": self._ledger.mode,
                "request_id": self.id,
                "kind": self._kind,
                "action": self.findings.action,
                "finish_reason": reason,
                "error": type(error).__name__ if error else None,
                "usage": self.usage,
                "latency_ms": round((time.perf_counter() - self._began) * 1000, 2),
                "policies": self.findings.results(),
                "firings": firings,
                "texts": texts,
                "metadata": self._metadata,
            }
            self._ledger.write(RequestEvent.model_validate(event))
        except Exception as failure:
            error = failure
        if reason == "cancelled" and not error:
            error = GuardError("the request was cancelled, or its guard was closed")
        self._ledger.open.discard(self)
        if error:
            self.recorded.set_exception(error)
        else:
            self.recorded.set_result(None)
