"""Background work: how its threads start and end, and the queues that hold work for them.

Every thread of the package starts here. ``repeat`` uses a real thread even where gevent or eventlet
has patched threads into greenlets, because one greenlet that never yields would stop all others,
and with them the renewal of leases. A real thread must not touch green locks, which logging and
Celery's signals use, so it passes such calls to ``call_outside_real_thread``.
"""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from . import green, report

T = TypeVar("T")

#: Seconds between a pausing thread's checks of whether it should end. The thread sleeps rather than
#: wait on a lock, because a lock's timeout follows the wall clock on some platforms.
_CHECK_EVERY = 0.1
#: Seconds for which ``wait_for_end`` waits for threads to end. One may be stuck on a silent server.
_END_WITHIN = 1.0


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that gives each process its own result of ``make``.

    A forked process has none of its parent's threads, so it must not use their queues, locks or
    sockets. A fork is recognised by the process id, because uWSGI forks without Python's hooks.
    """
    made: dict[int, T] = {}

    def of_this_process() -> T:
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return of_this_process


def per_hub(make: Callable[[], T]) -> Callable[[], T]:
    """Like ``per_process``, but under gevent and eventlet each real thread has its own result until
    that thread ends. Each has its own hub, outside which its sockets and greenlets cannot be used.

    Do not call this at import, when the process may not have been patched yet.
    """
    if not green.library():
        return per_process(make)
    local = green.original("_thread", "_local")()

    def of_this_thread() -> T:
        made: dict[int, T] = local.__dict__
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return of_this_thread


class WakeableSleep:
    """One thread or greenlet sleeps in ``for_at_most``, and any other can ``wake`` it early.

    A ``threading.Event`` would not do. It takes a mutex in Python code, so an exception from a
    signal handler, such as a soft time limit, could leave that locked and block the waking thread.
    """

    def __init__(self) -> None:
        # If gevent has patched sockets but not threads, a usual lock would stop every greenlet.
        module = importlib.import_module("gevent.thread") if green.library() == "gevent" else None
        #: It is unlocked while a ``wake`` has not yet ended a sleep.
        self._lock = module.allocate_lock() if module else threading.Lock()
        self._lock.acquire()

    def for_at_most(self, seconds: float) -> None:
        """Returns at once if ``wake`` has been called since the last sleep."""
        self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        with suppress(RuntimeError):  # It has been woken already.
            self._lock.release()


class CallQueue:
    """Calls that one thread leaves for another to make, each once and in order.

    It takes no lock, so any thread or signal handler may use it. With ``limit``, a full queue
    drops its oldest call to make room for a new one.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._calls: deque[Callable[[], object]] = deque(maxlen=limit)

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def run_all(self) -> None:
        """Makes calls until none is left. An error is logged, and does not stop later calls."""
        with suppress(IndexError):  # Another thread, which is also in here, took the last call.
            while self._calls:
                log_errors(self._calls.popleft())


class WriteQueue(Generic[T]):
    """Writes that must reach a server in order, and are tried again until they do.

    Any thread or signal handler may ``add``, and one thread sends. A write stays in the queue while
    it is being sent, so an empty queue means that the server has confirmed every write. A reply can
    be lost, so each write must be safe to make twice.
    """

    def __init__(self) -> None:
        self._writes: deque[T] = deque()

    def __len__(self) -> int:
        return len(self._writes)

    def add(self, write: T) -> None:
        self._writes.append(write)

    def pending(self) -> list[T]:
        """The writes that the server has not confirmed, with the one that is being sent."""
        return list(self._writes.copy())

    def send_all(self, send: Callable[[T], object], retry_on: type[Exception]) -> None:
        """Passes each write to ``send``, oldest first.

        If ``send`` raises ``retry_on``, so does this method, and that write stays first for the
        next try. Any other error is a bug: it is logged, and its write is dropped.
        """
        while self._writes:
            try:
                send(self._writes[0])
            except retry_on:
                raise
            except Exception as error:
                call_outside_real_thread(partial(report.bug, error))
            self._writes.popleft()


class _Background:
    """The background work of one process."""

    def __init__(self) -> None:
        #: For each live thread that ``repeat`` started, its ``until`` function.
        self.untils: dict[object, Callable[[], bool]] = {}
        #: The on-demand threads that have been started since the last ``end_idle_threads``.
        self.on_demand: deque[OnDemandThread] = deque()
        #: Under gevent and eventlet: the calls that real threads have left for a greenlet to make,
        #: and whether that greenlet is running.
        self.foreground_calls = CallQueue()
        self.has_foreground_greenlet = False

    def run_foreground_calls(self) -> None:
        """The body of that greenlet. It ends when no thread is left that could add a call."""
        while self.untils or self.foreground_calls:
            self.foreground_calls.run_all()
            time.sleep(0.05)
        self.has_foreground_greenlet = False


_background = per_process(_Background)
_worker_end_hooks: list[Callable[[], None]] = []


def start(
    function: Callable[[], object], name: str, *, daemon: bool | None = True
) -> threading.Thread:
    """Calls ``function`` once in a new thread, which is a greenlet under gevent and eventlet.

    With ``daemon=None``, the new thread is a daemon only if the calling thread is one.
    """
    thread = threading.Thread(
        target=log_errors, args=[function], name=f"singleton-{name}", daemon=daemon
    )
    thread.start()
    return thread


def start_green(function: Callable[[], object], name: str) -> None:
    """Like ``start``, but under gevent it uses a greenlet even if threads are not patched. This is
    for a function that is mostly asleep in gevent's hub: in a real thread, that crashes the
    interpreter as it exits."""
    if green.library() == "gevent":
        importlib.import_module("gevent").spawn(log_errors, function)
    else:
        start(function, name)


def repeat(
    step: Callable[[], float],
    until: Callable[[], bool] = lambda: False,
    *,
    name: str = "background",
    then: Callable[[], object] = lambda: None,
    may_be_green: bool = False,
) -> None:
    """Calls ``step`` again and again in a real thread, pausing for the seconds that it returns.

    If ``step`` raises, the error is logged and the thread goes on after a short pause. Once
    ``until`` is true, even in the middle of a pause, the thread calls ``then`` and ends. Any thread
    may call ``until``, so it must be cheap and change nothing. With ``may_be_green``, the thread is
    a greenlet under gevent and eventlet, and so can use green locks and sockets.
    """
    background, key, uses_threading = _background(), object(), may_be_green or not green.library()
    sleep = time.sleep if uses_threading else green.original("time", "sleep")

    def loop() -> None:
        try:
            step_at = 0.0
            while not until():
                if (pause := step_at - monotonic()) > 0:
                    sleep(min(pause, _CHECK_EVERY))
                else:
                    pause = log_errors(step)
                    step_at = monotonic() + (_CHECK_EVERY if pause is None else pause)
            log_errors(then)
        finally:
            background.untils.pop(key, None)

    background.untils[key] = until
    if uses_threading:
        start(loop, name)
        return
    # A greenlet would stop with its hub. ``call_outside_real_thread`` can do without it in gevent.
    if not (background.has_foreground_greenlet or _in_second_gevent_thread()):
        background.has_foreground_greenlet = True
        start_green(background.run_foreground_calls, "foreground")
    green.original("_thread", "start_new_thread")(loop, ())


class OnDemandThread:
    """A thread that starts when it is first needed, and belongs to the process, not to a worker.

    After ``end_idle_threads`` it ends as soon as ``has_work`` is false, and starts again if more
    work comes. ``run`` must start the thread with ``repeat``, passing on the ``until`` that it is
    given.
    """

    def __init__(
        self, run: Callable[[Callable[[], bool]], None], has_work: Callable[[], bool]
    ) -> None:
        self._run, self._has_work = run, has_work
        #: Identifies the newest thread, or is None once that has been told to end when idle. An
        #: older thread that is still finishing its work sees that it has been replaced, and ends.
        self._current: object | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether the thread has been started, and has not been told to end since."""
        return self._current is not None

    def ensure_running(self) -> None:
        """Call this after adding the work. It takes no lock, because an exception from a signal
        handler, such as a soft time limit, could leave one locked."""
        if self._current is None:
            try:
                self._current = new = object()
                _background().on_demand.append(self)
                self._run(partial(self._should_end, new))
            except BaseException:
                self._current = None
                raise

    def end_when_idle(self) -> None:
        """Tells the thread to end once ``has_work`` is false. It does not wait for that."""
        self._current = None

    def _should_end(self, thread: object) -> bool:
        """The ``until`` of one thread: it has been replaced, or told to end and has no work."""
        current = self._current
        return not self._has_work() if current is None else current is not thread


def at_worker_end(hook: Callable[[], None]) -> None:
    """Has every ``end_idle_threads`` call ``hook``, which tells idle threads of its own to end."""
    _worker_end_hooks.append(hook)


def end_idle_threads() -> None:
    """A worker calls this at its end, after it has told its own threads to end. This tells the
    process's shared threads to end once they are idle, and waits briefly for all that can end."""
    background = _background()
    for hook in _worker_end_hooks:
        log_errors(hook)
    with suppress(IndexError):  # Another worker in this process, also ending, took the last one.
        for _ in range(len(background.on_demand)):
            background.on_demand.popleft().end_when_idle()
    wait_for_end(lambda: any(until() for until in background.untils.copy().values()))


def wait_for_end(is_ending: Callable[[], bool]) -> None:
    """Waits while a thread that has been told to end is still alive, but only briefly."""
    deadline = monotonic() + _END_WITHIN
    while monotonic() < deadline and is_ending():
        time.sleep(0.01)


def call_outside_real_thread(call: Callable[[], object]) -> None:
    """Makes a call that may use green locks, such as one that logs. Under gevent and eventlet a
    greenlet makes it shortly, since the caller may be a real thread. Elsewhere it is made now."""
    background = _background()
    if background.has_foreground_greenlet:
        background.foreground_calls.add(call)
    elif _in_second_gevent_thread():
        # The background threads were started from a second real thread, so no greenlet makes calls.
        green.original("_thread", "start_new_thread")(_call_and_run_hub, (call,))
    else:
        call()


def _in_second_gevent_thread() -> bool:
    """Whether gevent has patched the process, and this real thread is not the main one."""
    return green.library() == "gevent" and green.hub_may_stop()


def _call_and_run_hub(call: Callable[[], object]) -> None:
    """The body of a real thread that makes one call, and ends with any greenlets that it starts."""
    gevent = importlib.import_module("gevent")
    gevent.spawn(call)
    gevent.wait()
    gevent.get_hub().destroy(destroy_loop=True)


def log_errors(step: Callable[[], Any]) -> Any:
    """Returns the result of ``step``, or logs its exception as a bug and returns None. An error
    in the handling of one message must not end a background thread or a worker."""
    try:
        return step()
    except Exception as error:
        call_outside_real_thread(partial(report.bug, error))
        return None
