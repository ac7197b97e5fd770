"""Raises ``LockLost`` or ``JobReplaced`` in a running body, and nowhere else.

A body in the main thread is interrupted by a signal, and one in a greenlet by ``throw``. Other
threads cannot be interrupted safely. The body's stack is checked first: if an exception would do
harm or be lost at that point, nothing is raised, and there is another try shortly.
"""

from __future__ import annotations

import importlib
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

from celery import Task

from ..runtime import green, threads
from .lease import Grant, Lease

#: This signal is ignored by default, so a late one does no harm, and Celery does not use it.
_SIGNAL = signal.SIGURG

#: Seconds between tries to interrupt a body, while its stack is one where nothing may be raised.
_TRY_EVERY = 0.02

_LIBRARY = __name__.partition(".")[0]

#: The leases of the interruptible bodies that the main thread is running, outermost first.
_in_main_thread: list[Grant] = []
#: Has the signal, if that has come since ``was_signalled`` was last called. A ``threading.Event``
#: would not do, since a signal handler must take no lock.
_received: set[int] = set()


def call(lease: Lease, body: Callable[[], Any], *, interrupts: bool, is_job: bool = False) -> Any:
    """Runs a body, which is interrupted if its lock is lost (with ``interrupts``), or if a newer
    call replaces it or it is cancelled (with ``is_job``).

    Every body is run through here, even one that cannot be interrupted itself. ``_in_body`` looks
    for this function's frame to tell where user code begins, so that an enclosing body can still be
    interrupted during a direct call.
    """
    if not ((interrupts or is_job) and isinstance(lease, Grant)):
        return body()
    lease.interrupts = interrupts
    on_main_thread = False
    if green.library():
        greenlet = importlib.import_module("greenlet").getcurrent()
        lease.interrupt = partial(_hub_caller(), partial(_throw, lease, greenlet))
    elif on_main_thread := threading.get_ident() == threading.main_thread().ident:
        _install_signal_handler()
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


def signal_child(pid: int) -> None:
    """Makes ``was_signalled`` true in a prefork child that is running a job. It stops nothing."""
    os.kill(pid, _SIGNAL)


def was_signalled() -> bool:
    """Whether this process has had the signal since the last call."""
    has_come = bool(_received)
    _received.clear()
    return has_come


def _in_body(frame: FrameType | None) -> bool:
    """Whether an exception may be raised at this frame, which is the innermost of its stack.

    It may not be in Celery's own code, or anywhere below a call from the body into this library or
    ``Task.retry``, which would be left half done. Nor may it be below ``logging`` or a ``__del__``,
    which swallow exceptions. The library's ``__call__`` frames only pass on to user code.
    """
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
def _install_signal_handler() -> None:
    signal.signal(_SIGNAL, _on_signal)


def _start_signalling(lease: Grant) -> None:
    """Signals the main thread again and again, until the body has been interrupted or has ended."""

    def signal_repeatedly() -> None:
        while lease.interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            time.sleep(_TRY_EVERY)

    threads.start(signal_repeatedly, "interrupt")


def _on_signal(_: int, frame: FrameType | None) -> None:
    _received.add(_SIGNAL)
    for lease in _in_main_thread:
        if lease.interrupt and (error := lease.interruption()) and _in_body(frame):
            lease.interrupt = None
            raise error


def _hub_caller() -> Callable[[Callable[[], object]], Any]:
    """Returns a function with which any thread can have a hub make a call, after a short pause.
    Under gevent that is the hub of the real thread that calls this, so it must be called before the
    body starts. Under eventlet it is the hub that runs ``threads.call_outside_real_thread``."""
    if green.library() == "gevent":
        gevent = importlib.import_module("gevent")
        loop = gevent.get_hub().loop
        return partial(
            loop.run_callback_threadsafe, gevent.spawn_later, _TRY_EVERY, loop.run_callback
        )
    hubs = importlib.import_module("eventlet.hubs")
    return lambda call: threads.call_outside_real_thread(
        lambda: hubs.get_hub().schedule_call_global(0, call)
    )


def _throw(lease: Grant, greenlet: Any) -> None:
    """Raises the lease's error in the body's greenlet. Its hub calls this, because ``throw``
    switches away from its caller, and nothing would switch back to an ordinary greenlet."""
    if lease.interrupt and _in_body(greenlet.gr_frame):
        lease.interrupt = None
        greenlet.throw(lease.interruption())
    elif lease.interrupt:
        lease.interrupt()
