"""A few threads that talk to Redis for all the coroutines of a process.

A ``ThreadPoolExecutor`` takes a mutex to submit, so it could deadlock when the garbage collector
closes a coroutine that holds a lock. It also refuses work once the main thread has ended.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    _Queue = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

T = TypeVar("T")

THREADS = 4
#: Seconds for which an exiting process waits for its last releases.
_AT_EXIT = 2.0

#: By process id, as a forked process has none of its parent's threads.
_queues: dict[int, _Queue] = {}


def submit(step: Callable[[], T]) -> Future[T]:
    """Steps start in the order in which they come, each in a copy of its caller's context."""
    future: Future[T] = Future()
    new: _Queue = SimpleQueue()
    queue = _queues.setdefault(os.getpid(), new)
    queue.put((future, partial(copy_context().run, step)))
    for _ in range(THREADS if queue is new else 0):
        threading.Thread(target=_serve, args=[queue], name="singleton-runner", daemon=True).start()
    return future


def _serve(queue: _Queue) -> None:
    while True:
        _run(*queue.get())


def _run(future: Future[T], step: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(step())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _finish() -> None:
    if os.getpid() in _queues:
        all_done = threading.Barrier(THREADS + 1, timeout=_AT_EXIT)
        for _ in range(THREADS):
            submit(all_done.wait)
        with suppress(threading.BrokenBarrierError):
            all_done.wait()
