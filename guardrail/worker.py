"""A thread that does its jobs one at a time, in order."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_PREFIX = "latentguard-"

exiting = threading.Event()
"""Set once the interpreter, on its way out, has refused a job."""


class Worker:
    def __init__(self, name: str) -> None:
        self._name = _PREFIX + name
        self._start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._process != os.getpid():  # threads don't survive a fork
            self._start()
        try:
            return self._executor.submit(job)
        except RuntimeError:
            # Requests in flight still owe their audit events.
            exiting.set()
            future: Future[T] = Future()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            return future

    def _start(self) -> None:
        self._process = os.getpid()
        self._executor = ThreadPoolExecutor(1, self._name)


def on_worker() -> bool:
    """Whether this thread must not wait for a worker. The garbage collector can close a stream on any thread."""
    return threading.current_thread().name.startswith(_PREFIX)
