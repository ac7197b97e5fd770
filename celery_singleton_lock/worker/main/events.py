"""Keeps Celery's events true of a job.

Celery says "received" of every delivery and "started" of all that reach the pool, and a monitor
never takes either back. So they are withheld until the delivery is known to be the job's own, and
to have its locks.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...runtime import threads

#: A ``celery.events.EventDispatcher``.
Dispatcher = Any
RECEIVED, STARTED = "task-received", "task-started"

#: By task id, the last message to arrive that may be a copy. Its "received" is about to be sent.
_arriving: dict[Any, Withheld] = {}


def are_on(dispatcher: Dispatcher) -> bool:
    """A monitor can turn task events on at any time."""
    if not (dispatcher and dispatcher.enabled):
        return False
    return not dispatcher.groups or "task" in dispatcher.groups


class Withheld:
    """Stands in for one request's dispatcher. Any other event first releases what is withheld."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._events: dict[str, dict[str, Any]] = {}
        #: Under the threads pool, a job ends in one thread while another releases its start.
        self._mutex = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)

    @property
    def started_at(self) -> float | None:
        """None unless a start is withheld."""
        return self._events.get(STARTED, {}).get("timestamp")

    def expect_arrival(self, task_id: Any) -> None:
        _arriving.clear()
        _arriving[task_id] = self

    def send(self, kind: str, **fields: Any) -> None:
        with self._mutex:
            if kind == RECEIVED:
                self._events[kind] = fields
            elif kind == STARTED:
                self._events[kind] = {"timestamp": time.time(), **fields}
            else:
                self.release()
                self._dispatcher.send(kind, **fields)

    def release(self) -> None:
        with self._mutex:
            when = {"timestamp": self.started_at or time.time()}
            events, self._events = self._events, {}
            for kind, fields in events.items():
                threads.log_errors(partial(self._dispatcher.send, kind, **when | fields))

    def forget_start(self) -> None:
        with self._mutex:
            self._events.pop(STARTED, None)


@contextmanager
def withholding_arrivals(dispatcher: Dispatcher) -> Iterator[None]:
    """A strategy sends "received" past the request, with the ``send`` that it starts with."""
    if not dispatcher:
        yield
        return
    send = dispatcher.send

    def send_or_withhold(kind: str, **fields: Any) -> None:
        if _arriving and kind == RECEIVED and (held := _arriving.pop(fields.get("uuid"), None)):
            held.send(kind, **fields)
        elif kind != RECEIVED or are_on(dispatcher):
            send(kind, **fields)

    dispatcher.send = send_or_withhold
    try:
        yield
    finally:
        dispatcher.send = send
