"""What differs in a process that gevent or eventlet has patched, where threads are greenlets.

Greenlets take turns in a hub, which is their event loop. Each real thread has its own hub, and that
runs only while the code in its thread waits.
"""

from __future__ import annotations

import importlib
from queue import SimpleQueue
from typing import Any

from kombu.utils.compat import detect_environment


def library() -> str | None:
    """The library that has patched this process ("gevent" or "eventlet"), or None."""
    environment: str = detect_environment()
    return None if environment == "default" else environment


def original(module: str, name: str) -> Any:
    """An attribute of the standard library, as it was before gevent or eventlet patched it."""
    if library() == "gevent":
        return importlib.import_module("gevent.monkey").get_original(module, name)
    if library() == "eventlet":
        return getattr(importlib.import_module("eventlet.patcher").original(module), name)
    return getattr(importlib.import_module(module), name)


def hub_may_stop() -> bool:
    """Whether the caller is under gevent or eventlet, in a real thread other than the main one. Its
    hub runs only while code in that thread waits, so no greenlet may be left behind in it."""
    if library() == "gevent":
        return not importlib.import_module("gevent").get_hub().main_hub
    if library() == "eventlet":
        return bool(
            original("_thread", "get_ident")() != original("threading", "main_thread")().ident
        )
    return False


def select_stops_hub() -> bool:
    """Whether the process is under gevent, and no greenlet runs while a thread waits in ``select``,
    as an asyncio loop does."""
    return library() == "gevent" and not (
        importlib.import_module("gevent.monkey").is_module_patched("select")
    )


def native_queue() -> SimpleQueue[Any]:
    """A queue on which a real thread may block. gevent replaces the usual one with a green one."""
    queue: SimpleQueue[Any] = original("queue", "SimpleQueue")()
    return queue
