"""A few threads that talk to Redis for all the coroutines of a process.

A ``ThreadPoolExecutor`` would not do. It takes a mutex in ``submit``, and the garbage collector can
close a coroutine at that very moment, whose ``async with hold()`` then submits its release and
deadlocks. It also refuses work once the main thread has ended.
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

from ..runtime import green, threads

T = TypeVar("T")

THREADS = 4
#: The most seconds for which an exiting process waits for the releases that it has submitted.
_WAIT_AT_EXIT = 2.0
#: Seconds without work after which a thread checks whether it has been told to end.
_CHECK_WHEN_IDLE_FOR = 0.5


class _Executor:
    """One process's queue of steps, and the threads that take from it."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self.threads = threads.OnDemandThread(self._start, lambda: not self.queue.empty())
        #: Under gevent each step has a greenlet of its own instead. These are not done yet.
        self.in_greenlets: set[Future[Any]] = set()

    def _start(self, until: Callable[[], bool]) -> None:
        for _ in range(THREADS):
            threads.repeat(self._run_until_idle, until, name="executor", may_be_green=True)

    def _run_until_idle(self) -> float:
        """Runs steps until none has come for a while. ``repeat`` then asks whether to end."""
        with suppress(Empty):
            while True:
                _run(*self.queue.get(timeout=_CHECK_WHEN_IDLE_FOR))
        return 0


_executor = threads.per_process(_Executor)


def submit(step: Callable[[], T]) -> Future[T]:
    """Steps start in the order in which they come, each in a copy of its caller's context."""
    future: Future[T] = Future()
    executor, in_context = _executor(), partial(copy_context().run, step)
    if green.library() == "gevent":
        # Shared greenlets would all be in one real thread's hub, which others cannot count on.
        executor.in_greenlets.add(future)
        future.add_done_callback(executor.in_greenlets.discard)
        threads.start_green(partial(_run, future, in_context), "executor")
    else:
        executor.queue.put((future, in_context))
        executor.threads.ensure_running()
    return future


def _run(future: Future[T], step: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(step())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _finish_submitted_steps() -> None:
    """The threads are daemons, so an exit would cut off a release that is still queued. Once every
    thread has reached the barrier, all earlier steps are done."""
    threads.wait_for_end(lambda: bool(_executor().in_greenlets))
    if _executor().threads.is_wanted:
        all_done = threading.Barrier(THREADS + 1, timeout=_WAIT_AT_EXIT)
        for _ in range(THREADS):
            submit(all_done.wait)
        with suppress(threading.BrokenBarrierError):
            all_done.wait()
