"""A thread that does its jobs one at a time, in order."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
Jobs = SimpleQueue[Callable[[], None] | None]

_PREFIX = "latentguard-"
_workers: weakref.WeakSet["Worker"] = weakref.WeakSet()

exiting = threading.Event()
"""Set once the app's own threads have ended and the interpreter is on its way out."""


class Worker:
    """A ThreadPoolExecutor would refuse jobs as soon as the main thread ends, while other threads still need it."""

    def __init__(self, name: str) -> None:
        self._name = _PREFIX + name
        self._start()
        _workers.add(self)

    @property
    def current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if exiting.is_set():  # requests in flight still owe their audit events
            _do(job, future)
            return future
        if self._process != os.getpid():  # threads don't survive a fork
            self._start()
        self._jobs.put(partial(_do, job, future))
        return future

    def _start(self) -> None:
        self._jobs: Jobs = SimpleQueue()
        self._process = os.getpid()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], name=self._name, daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None).atexit = False


def on_worker() -> bool:
    """Whether this thread must not wait for a worker. The garbage collector can close a stream on any thread."""
    return threading.current_thread().name.startswith(_PREFIX)


def _do(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def _serve(jobs: Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # an idle thread must not keep the model alive


@atexit.register
def _finish() -> None:
    exiting.set()
    workers = [worker for worker in _workers if worker._process == os.getpid()]
    for worker in workers:
        worker._jobs.put(None)
        worker._thread.join()
    for worker in workers:  # jobs that one worker handed to another just as that one stopped
        worker._jobs.put(None)
        _serve(worker._jobs)
