"""Raises ``LockLost`` or ``JobReplaced`` in a running body, and nowhere else.

A main thread gets a signal and a greenlet a throw. Other threads cannot be interrupted safely.
Either way the stack is looked at first; if the moment is wrong, there is another try shortly.
"""

from __future__ import annotations

import importlib
import signal
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

from celery import Task

from ..runtime import threads
from .lease import Grant, Lease

#: Ignored by default, and unused by Celery.
_SIGNAL = signal.SIGURG

_LIBRARY = __name__.partition(".")[0]

_in_main_thread: list[Grant] = []


def call(lease: Lease, body: Callable[[], Any], *, interrupts: bool, restarts: bool = False) -> Any:
    """Runs a body. This frame marks where it begins, also for an enclosing body's lease."""
    if not ((interrupts or restarts) and isinstance(lease, Grant)):
        return body()
    lease.interrupts = interrupts
    on_main_thread = False
    if threads.green():
        greenlet = importlib.import_module("greenlet").getcurrent()
        lease.interrupt = partial(threads.in_foreground, partial(_throw, lease, greenlet))
    elif on_main_thread := threading.get_ident() == threading.main_thread().ident:
        _listen()
        _in_main_thread.append(lease)
        lease.interrupt = partial(_start_signalling, lease)
    try:
        if error := lease.interruption():
            raise error
        return body()
    finally:
        lease.interrupt = None
        if on_main_thread:
            _in_main_thread.remove(lease)


def _in_body(frame: FrameType | None) -> bool:
    """False in this library, in a retry being published, and where an exception would be lost."""
    if frame is None or _package(frame) in (_LIBRARY, "celery"):
        return False
    while frame and frame.f_code is not call.__code__:
        if _package(frame) in (_LIBRARY, "logging") and frame.f_code.co_name != "__call__":
            return False
        if frame.f_code is Task.retry.__code__ or frame.f_code.co_name == "__del__":
            return False
        frame = frame.f_back
    return frame is not None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@cache
def _listen() -> None:
    signal.signal(_SIGNAL, _on_signal)


def _start_signalling(lease: Grant) -> None:
    def insist() -> None:
        while lease.interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            time.sleep(0.02)

    threads.start(insist, "interrupt")


def _on_signal(_: int, frame: FrameType | None) -> None:
    for lease in _in_main_thread:
        if lease.interrupt and (error := lease.interruption()) and _in_body(frame):
            lease.interrupt = None
            raise error


def _throw(lease: Grant, greenlet: Any) -> None:
    def from_hub() -> None:
        if lease.interrupt and _in_body(greenlet.gr_frame):
            lease.interrupt = None
            greenlet.throw(lease.interruption())
        elif lease.interrupt:
            lease.interrupt()

    if threads.green() == "gevent":
        importlib.import_module("gevent").get_hub().loop.run_callback(from_hub)
    else:
        importlib.import_module("eventlet.hubs").get_hub().schedule_call_global(0, from_hub)
