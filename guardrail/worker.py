"""The guard's threads, and what becomes of them at a fork and at exit."""

import atexit
import ctypes
import os
import sys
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
_spawned: set[threading.Thread] = set()
_after_fork: list[weakref.WeakMethod[Callable[[], None]]] = []
_pauses: dict[int, threading.Event] = {}  # by the thread that is forking

_PAUSE_SECONDS = 60
_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None
_SOFT_PAUSE = 1

exiting = threading.Event()
"""Set once the app's own threads have ended and the interpreter is on its way out."""


class Worker:
    """A thread that does its jobs one at a time, in order.

    A ThreadPoolExecutor would refuse jobs as soon as the main thread ends, while other threads still need it.
    """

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
        self._jobs.put(partial(_do, job, future))
        return future

    def _start(self) -> None:
        self._jobs: Jobs = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], name=self._name, daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None).atexit = False


def spawn(job: Callable[[], T]) -> Future[T]:
    """Runs a request's job on a thread of its own, where it can wait for anything without holding up another."""
    future: Future[T] = Future()

    def run() -> None:
        _do(job, future)
        _spawned.discard(thread)

    thread = threading.Thread(target=run, name="request", daemon=True)
    if exiting.is_set():
        run()
    else:
        give_up_cores()
        _spawned.add(thread)
        thread.start()
    return future


def give_up_cores() -> None:
    """When two threads each own an OpenMP team, GNU OpenMP stops spinning, and a step takes a quarter longer."""
    if _pause_openmp:
        _pause_openmp(_SOFT_PAUSE)


def after_fork(method: Callable[[], None]) -> None:
    """Has an object's method called in each child process, for as long as the object lives."""
    _after_fork.append(weakref.WeakMethod(method, _after_fork.remove))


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


def _pause() -> None:
    """Before a fork, each worker stops between two jobs, so that the child inherits no half-done work and no lock."""
    give_up_cores()  # a child would wait for ever for the threads of its parent's team
    resume = _pauses[threading.get_ident()] = threading.Event()

    def rest(resting: threading.Event) -> None:
        resting.set()
        resume.wait()

    # A thread that a worker is waiting for, such as a sink's, would wait for itself.
    for worker in () if exiting.is_set() or on_worker() else list(_workers):
        worker.submit(partial(rest, resting := threading.Event()))
        resting.wait(_PAUSE_SECONDS)


def _restart() -> None:
    """Threads don't survive a fork."""
    _pauses.clear()
    _spawned.clear()
    for worker in list(_workers):
        worker._start()
    for reference in list(_after_fork):
        if method := reference():
            method()


if sys.platform != "win32":
    os.register_at_fork(
        before=_pause, after_in_parent=lambda: _pauses.pop(threading.get_ident()).set(), after_in_child=_restart
    )


@atexit.register
def _finish() -> None:
    exiting.set()
    for thread in filter(threading.Thread.is_alive, list(_spawned)):
        thread.join()
    workers = list(_workers)
    for worker in workers:
        worker._jobs.put(None)
        worker._thread.join()
    for worker in workers:  # jobs that one worker handed to another just as that one stopped
        worker._jobs.put(None)
        _serve(worker._jobs)
