"""Sends events through a structlog logger of our own to files and callables."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import platformdirs
import structlog

from guardrail.audit.events import Event
from guardrail.audit.file import FileSink
from guardrail.errors import AuditError

Sink = Callable[[dict[str, Any]], object]
"""Takes each event as a dict of JSON values. If it raises, the request fails."""
Destination = str | Path | Sink
Audit = Destination | Sequence[Destination] | Literal[False] | None


def default_log() -> Path:
    return Path(os.environ.get("LATENTGUARD_AUDIT") or platformdirs.user_state_path("latentguard") / "audit.jsonl")


class _Sinks:
    """The end of structlog's chain."""

    def __init__(self, sinks: list[Sink]) -> None:
        self._sinks = sinks

    def info(self, **event: Any) -> None:
        failures = []
        for sink in self._sinks:
            try:
                if inspect.iscoroutine(result := sink(copy.deepcopy(event))):
                    result.close()
                    raise AuditError("an audit sink must be a plain callable, not an async one")
            except BaseException as error:  # even a SystemExit must reach the request that waits for this event
                failures.append(error)
        if failures and isinstance(failures[0], AuditError):
            raise failures[0]
        if failures:
            raise AuditError(f"an audit sink failed with {type(failures[0]).__name__}") from failures[0]


class AuditLog:
    def __init__(self, audit: Audit) -> None:
        # Every part is given, so that the app's own structlog configuration is neither read nor changed.
        self._logger = structlog.BoundLogger(_Sinks(_sinks(audit)), processors=[], context={})

    def write(self, event: Event) -> None:
        self._logger.info(**event.model_dump(mode="json", exclude={"chain"}))


def _sinks(audit: Audit | bool) -> list[Sink]:
    if audit is False:
        return []
    if audit is None or audit is True:
        return [FileSink(default_log())]
    if isinstance(audit, str | Path):
        return [FileSink(audit)]
    if callable(audit):
        return [audit]
    if isinstance(audit, list | tuple) and audit:
        return [sink for destination in audit for sink in _sinks(destination)]
    raise AuditError("'audit' takes a path, a callable, a list of them, or False for no log")
