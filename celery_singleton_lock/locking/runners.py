"""A few threads that talk to Redis for all the coroutines of a process.

A ``ThreadPoolExecutor`` takes a mutex to submit, so it could deadlock when the garbage collector
closes a coroutine that holds a lock. It also refuses work once the main thread has ended.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..runtime import threads

T = TypeVar("T")

THREADS = 4
#: Seconds for which an exiting process waits for its last releases.
_AT_EXIT = 2.0
#: Seconds without work after which a thread looks whether it should end, and the pause for that.
_IDLE, _PAUSE = 0.5, 0.001


class _Runners:
    def __init__(self) -> None:
        self.queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self.threads = threads.OnDemandThread(self._start, lambda: not self.queue.empty())

    def _start(self, until: Callable[[], bool]) -> None:
        for _ in range(THREADS):
            threads.repeat(self._serve, until, name="runner", may_be_green=True)

    def _serve(self) -> float:
        with suppress(Empty):
            while True:
                _run(*self.queue.get(timeout=_IDLE))
        return _PAUSE


_runners = threads.per_process(_Runners)


def submit(step: Callable[[], T]) -> Future[T]:
    """Steps start in the order in which they come, each in a copy of its caller's context."""
    future: Future[T] = Future()
    runners = _runners()
    runners.queue.put((future, partial(copy_context().run, step)))
    runners.threads.ensure_running()
    return future


def _run(future: Future[T], step: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(step())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _finish() -> None:
    if _runners().threads.is_wanted:
        all_done = threading.Barrier(THREADS + 1, timeout=_AT_EXIT)
        for _ in range(THREADS):
            submit(all_done.wait)
        with suppress(threading.BrokenBarrierError):
            all_done.wait()
