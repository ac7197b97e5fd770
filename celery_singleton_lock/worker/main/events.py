"""Delays Celery's task events until they are true of the job.

Celery sends "task-received" for every delivery, also a copy, and "task-started" for every request
that the pool accepts, also one that then has to wait. A monitor never takes either back. So the
first is withheld until the delivery is known to be no copy, and the second until it has its locks.
The pool does not report that, so ``PoolLeases.announce_starts`` looks for the job's lease at each
tick.
"""

from __future__ import annotations

import threading
import time
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ...runtime import threads
from ..patches.events import Dispatcher, Send, replacing_send, sends_task_events

RECEIVED, STARTED = "task-received", "task-started"

#: By task id, the events of the request that has just been made, if it may be a copy. Celery's
#: strategy sends its "task-received" next. There is at most one entry.
_expecting_received: dict[Any, WithheldEvents] = {}


class WithheldEvents:
    """Takes the place of one request's event dispatcher, and keeps its "task-received" and
    "task-started" until ``flush``. Any other event is sent at once, after those two."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._events: dict[str, dict[str, Any]] = {}
        #: Under the threads pool, a job can end in its thread while the loop flushes its start.
        self._mutex = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)

    @property
    def started_at(self) -> float | None:
        """When the pool accepted the request. None unless its "task-started" is being withheld."""
        return self._events.get(STARTED, {}).get("timestamp")

    def expect_received(self, task_id: Any) -> None:
        """Has the strategy's next "task-received" for this id withheld here. It is called as a
        request is made that may be a copy. Any other request's "task-received" is sent at once."""
        _expecting_received.clear()
        _expecting_received[task_id] = self

    def send(self, kind: str, **fields: Any) -> None:
        """Withholds "task-received" and "task-started", the latter with the present time. Any other
        event first flushes those, so that a monitor sees a job's end after its start."""
        with self._mutex:
            if kind == RECEIVED:
                self._events[kind] = fields
            elif kind == STARTED:
                self._events[kind] = {"timestamp": time.time(), **fields}
            else:
                self.flush()
                self._dispatcher.send(kind, **fields)

    def flush(self) -> None:
        """Sends the withheld events. If the job has started, both are dated at its start, so that a
        monitor does not see it received after it began. It is called when Redis has a message wait
        and has found it no copy, when a job is seen to have its locks, when it leaves the pool, and
        before any other event."""
        with self._mutex:
            when = {"timestamp": self.started_at or time.time()}
            events, self._events = self._events, {}
            for kind, fields in events.items():
                threads.log_errors(partial(self._dispatcher.send, kind, **when | fields))

    def discard_start(self) -> None:
        """Drops the withheld "task-started" of a request that goes back to wait, or is dropped with
        no outcome. One that ``flush`` has sent already cannot be taken back."""
        with self._mutex:
            self._events.pop(STARTED, None)


def withholding_received_events(dispatcher: Dispatcher) -> AbstractContextManager[None]:
    """Start a task's strategy in here. A strategy sends "task-received" itself, and not through the
    request, so the request's ``WithheldEvents`` would not see it otherwise."""

    def wrap(send: Send) -> Send:
        """Makes the ``send`` that the strategy keeps and uses for as long as the connection
        lasts."""

        def send_or_withhold(kind: str, **fields: Any) -> None:
            """Passes "task-received" to the request's ``WithheldEvents`` if it may be a copy. Any
            other request's is sent at once, if task events are on."""
            if kind != RECEIVED:
                send(kind, **fields)
            elif _expecting_received and (
                events := _expecting_received.pop(fields.get("uuid"), None)
            ):
                events.send(kind, **fields)
            elif sends_task_events(dispatcher):
                send(kind, **fields)

        return send_or_withhold

    return replacing_send(dispatcher, wrap)
