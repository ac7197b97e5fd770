"""Background work: how its threads start, how they end, and how they survive an error.

``repeat`` uses a real thread, also where gevent or eventlet has patched threads into greenlets,
because a greenlet that never yields would stop a green heartbeat. A real thread may not touch
green locks, which logging and signals use: it hands such work back with ``in_foreground``.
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
from typing import Any, TypeVar

from kombu.utils.compat import detect_environment

from . import report

T = TypeVar("T")

#: Seconds between the times that a pausing thread looks whether it should end. It sleeps rather
#: than wait for a lock, whose timeout follows the wall clock on some platforms.
_LOOK_EVERY = 0.1
#: Seconds for which a worker's end waits for its threads. One may be stuck on a silent server.
_END_WITHIN = 1.0


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that gives each process its own result of ``make``.

    A forked process has none of its parent's threads, so it must not use what belongs to them.
    The process id tells, since uWSGI forks without Python's hooks.
    """
    made: dict[int, T] = {}

    def of_this_process() -> T:
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return of_this_process


class _Background:
    """The background work of one process."""

    def __init__(self) -> None:
        #: For each thread of ``repeat`` that is alive, the test of whether it should end.
        self.untils: dict[object, Callable[[], bool]] = {}
        #: Those that have been started since the last ``wind_down``.
        self.on_demand: deque[OnDemandThread] = deque()
        #: Under gevent and eventlet: what real threads have left for a greenlet to do.
        self.errands: deque[Callable[[], object]] = deque()
        self.runs_errands = False

    def run_errands(self) -> None:
        while self.untils or self.errands:
            for _ in range(len(self.errands)):
                log_errors(self.errands.popleft())
            time.sleep(0.05)
        self.runs_errands = False


_background = per_process(_Background)


def green() -> str | None:
    """The library that has patched this process, if any."""
    environment: str = detect_environment()
    return None if environment == "default" else environment


def _original(module: str, name: str) -> Any:
    if green() == "gevent":
        return importlib.import_module("gevent.monkey").get_original(module, name)
    if green() == "eventlet":
        return getattr(importlib.import_module("eventlet.patcher").original(module), name)
    return getattr(importlib.import_module(module), name)


def start(function: Callable[[], object], name: str) -> threading.Thread:
    """Calls ``function`` once in a daemon thread, which is a greenlet under gevent and eventlet."""
    thread = threading.Thread(
        target=log_errors, args=[function], name=f"singleton-{name}", daemon=True
    )
    thread.start()
    return thread


def repeat(
    step: Callable[[], float],
    until: Callable[[], bool] = lambda: False,
    *,
    name: str = "background",
    then: Callable[[], object] = lambda: None,
    may_be_green: bool = False,
) -> None:
    """Calls ``step`` again and again in a real thread, pausing for the seconds that it returns.

    Once ``until`` is true, also in the middle of a pause, the thread calls ``then`` and ends.
    Any thread may call ``until``, so it must be cheap and change nothing. With ``may_be_green``
    it is a greenlet under gevent and eventlet, and so can use green locks and sockets.
    """
    background, key, is_usual = _background(), object(), may_be_green or not green()
    sleep = time.sleep if is_usual else _original("time", "sleep")

    def loop() -> None:
        try:
            step_at = 0.0
            while not until():
                if (pause := step_at - monotonic()) > 0:
                    sleep(min(pause, _LOOK_EVERY))
                else:
                    pause = log_errors(step) or _LOOK_EVERY
                    step_at = monotonic() + pause
            log_errors(then)
        finally:
            background.untils.pop(key, None)

    background.untils[key] = until
    if is_usual:
        start(loop, name)
        return
    if not background.runs_errands:
        background.runs_errands = True
        start(background.run_errands, "errands")
    _original("_thread", "start_new_thread")(loop, ())


class OnDemandThread:
    """A thread that starts when it is first needed, and may serve more than one worker or none.

    After ``wind_down`` it ends as soon as it has no work, and starts again if more comes.
    ``run`` gets an ``until``, and must start the thread by ``repeat``.
    """

    def __init__(
        self, run: Callable[[Callable[[], bool]], None], has_work: Callable[[], bool]
    ) -> None:
        self._run, self._has_work = run, has_work
        #: Stands for the thread that is to stay. Any other ends.
        self._current: object | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether it has been started, and not been told to end since."""
        return self._current is not None

    def ensure_running(self) -> None:
        """Call it after adding the work. It takes no lock, so an interruption strands none."""
        if self._current is None:
            try:
                self._current = new = object()
                _background().on_demand.append(self)
                self._run(partial(self._should_end, new))
            except BaseException:
                self._current = None
                raise

    def end_when_idle(self) -> None:
        self._current = None

    def _should_end(self, thread: object) -> bool:
        current = self._current
        return not self._has_work() if current is None else current is not thread


def wind_down() -> None:
    """Call it at a worker's end, after its own threads have been told to end. It ends the
    on-demand threads that have no work, and waits briefly for all that are ending."""
    background, deadline = _background(), monotonic() + _END_WITHIN
    with suppress(IndexError):  # Another worker, which ends too, has taken the last.
        for _ in range(len(background.on_demand)):
            background.on_demand.popleft().end_when_idle()
    while monotonic() < deadline and any(until() for until in background.untils.copy().values()):
        time.sleep(0.01)


def in_foreground(errand: Callable[[], object]) -> None:
    """Has a greenlet do it if this process is green, and else does it at once."""
    background = _background()
    if background.runs_errands:
        background.errands.append(errand)
    else:
        errand()


def log_errors(step: Callable[[], Any]) -> Any:
    """Calls it, and logs what it raises. One message must not stop a thread or a worker."""
    try:
        return step()
    except Exception as error:
        in_foreground(partial(report.bug, error))
        return None
