"""Real threads, also where gevent or eventlet has patched them into greenlets.

A greenlet that never yields would stop a green heartbeat. A real thread goes on, but may not
touch green locks, which logging and signals use: it hands such work back with ``in_foreground``.
"""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.utils.compat import detect_environment

from . import report

_errands: deque[Callable[[], object]] = deque()
#: The processes in which a greenlet runs them.
_runs_errands: set[int] = set()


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


def repeat(step: Callable[[], float], until: Callable[[], bool] = lambda: False) -> None:
    """Calls ``step`` again and again in a real thread, pausing for the seconds that it returns."""
    sleep = _original("time", "sleep")

    def loop() -> None:
        while not until():
            sleep(survive(step) or 0.1)

    if green() and os.getpid() not in _runs_errands:
        _runs_errands.add(os.getpid())
        threading.Thread(target=_run_errands, daemon=True).start()
    _original("_thread", "start_new_thread")(loop, ())


def in_foreground(errand: Callable[[], object]) -> None:
    if os.getpid() in _runs_errands:
        _errands.append(errand)
    else:
        errand()


def _run_errands() -> None:
    while True:
        for _ in range(len(_errands)):
            survive(_errands.popleft())
        time.sleep(0.05)


def survive(step: Callable[[], Any]) -> Any:
    """Calls it, and logs what it raises. One message must not stop a thread or a worker."""
    try:
        return step()
    except Exception as error:
        in_foreground(partial(report.bug, error))
        return None
