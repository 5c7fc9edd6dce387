"""Runs users' checks on threads of their own, so that one that is stuck or exits can only fail its own request."""

import contextvars
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from guardrail.errors import GuardError

T = TypeVar("T")

_MAX_RUNNING = 512
_POLL_SECONDS = 0.05
_inside: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("checks", default=())


class _CallsItself(GuardError):
    pass


class CheckCall(Generic[T]):
    """`running` holds a guard's calls that have not returned. `owner` is the check, which must not call itself."""

    def __init__(
        self,
        job: Callable[[], T],
        owner: object,
        name: str,
        seconds: float,
        context: contextvars.Context,
        running: set["CheckCall[T]"],
    ) -> None:
        if owner in context.get(_inside, ()):
            raise _CallsItself(f"the check '{name}' calls a guard that runs it again; call a variant without it")
        if len(running) >= _MAX_RUNNING:
            raise GuardError(f"{_MAX_RUNNING} calls of checks have not returned, so '{name}' can't run")
        self._name, self._seconds, self._deadline = name, seconds, time.monotonic() + seconds
        self._returned = threading.Event()
        self._results: list[T] = []
        self._failure = ""

        def run() -> None:
            _inside.set((*_inside.get(), owner))
            try:
                self._results.append(job())
            except _CallsItself as error:
                self._failure = str(error)
            except BaseException as error:  # its own message may quote unchecked text
                kind = type(error).__name__
                self._failure = f"the check '{name}' failed with {kind}; it must be a plain function of one text"
            running.discard(self)
            self._returned.set()

        running.add(self)
        threading.Thread(target=context.copy().run, args=[run], name="check", daemon=True).start()

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def done(self) -> bool:
        return self._returned.is_set() or self.overdue

    def result(self, require_wanted: Callable[[], None]) -> T:
        while not self._returned.wait(_POLL_SECONDS):
            require_wanted()
            if self.overdue:
                raise GuardError(f"the check '{self._name}' did not return in {self._seconds:g} s; raise its 'timeout'")
        if not self._results:
            raise GuardError(self._failure)
        return self._results[0]
