"""Brings wake-ups, ticks and the pool's news to where the consumer handles messages.

That is its event loop. Under gevent and eventlet there is none, and it is any greenlet.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...runtime import threads
from ...store import Wakeups

_TICK = 0.2

#: Tokens, each with the record at which it was woken.
Woken = list[tuple[str, str]]


class Loop:
    """For one connection to the broker. What it calls may raise without harm to the worker."""

    def __init__(self, consumer: Any, wakeups: Wakeups) -> None:
        self._hub, self._timer, self.wakeups = consumer.hub, consumer.timer, wakeups
        self._thread = threading.get_ident()
        self._errands: deque[Callable[[], object]] = deque()
        self._socket: Any = None
        self._descriptor = -1
        self.closed = False

    def start(self, on_wake: Callable[[Woken], None], on_tick: Callable[[], None]) -> None:
        self._on_wake, self._on_tick = on_wake, on_tick
        if self._hub:
            self._bell = _Bell()
            self._hub.add_reader(self._bell.descriptor, self._answer_bell)
            self._tick()
        else:
            threads.start(self._relay, "wakeups")

    def close(self) -> None:
        self.closed = True
        if self._hub:
            self._hub.remove(self._bell.descriptor)
            self._watch(None)
            self.wakeups.close()
        self._run_errands()

    def soon(self, errand: Callable[[], object]) -> None:
        """From any thread, and never inside the caller's own work."""
        self._errands.append(errand)
        if self.closed:
            self._run_errands()
        elif not self._hub:
            self._timer.call_after(0, self._run_errands)
        else:
            self._hub.call_soon(self._run_errands)
            self.rouse()

    def rouse(self) -> None:
        """Ends the loop's wait for its sockets, so that it sees what another thread has left."""
        if self._hub and threading.get_ident() != self._thread:
            self._bell.ring()

    def after(self, seconds: float, step: Callable[[], object]) -> None:
        self._timer.call_after(seconds, lambda: self.closed or threads.log_errors(step))

    def _answer_bell(self) -> None:
        self._bell.clear()

    def _run_errands(self) -> None:
        with suppress(IndexError):  # Another thread took the last.
            while self._errands:
                threads.log_errors(self._errands.popleft())

    def _tick(self) -> None:
        self.after(_TICK, self._tick)
        self._hear()
        self._on_tick()

    def _hear(self) -> None:
        woken = threads.log_errors(partial(self.wakeups.receive, 0))
        self._watch(self.wakeups.socket)
        if woken:
            threads.log_errors(partial(self._on_wake, woken))

    def _watch(self, socket: Any) -> None:
        if socket is not self._socket:
            if self._socket:
                self._hub.remove(self._descriptor)
                os.close(self._descriptor)
            if socket:
                # Its own descriptor: epoll cannot drop a closed one that a child has inherited.
                self._descriptor = os.dup(socket.fileno())
                self._hub.add_reader(self._descriptor, self._hear)
            self._socket = socket

    def _relay(self) -> None:
        """Without an event loop, Celery starts a due countdown from its timer too."""
        while not self.closed:
            if woken := threads.log_errors(partial(self.wakeups.receive, _TICK)):
                self.after(0, partial(self._on_wake, woken))
            self.after(0, self._on_tick)
        self.wakeups.close()


class _Bell:
    """A pipe. It is closed only when nothing can ring it any more."""

    def __init__(self) -> None:
        self.descriptor, writing = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(writing, False)
        self._reader, self._writer = (
            os.fdopen(self.descriptor, "rb", 0),
            os.fdopen(writing, "wb", 0),
        )

    def ring(self) -> None:
        self._writer.write(b".")

    def clear(self) -> None:
        self._reader.read()

    def __del__(self) -> None:
        self._reader.close()
        self._writer.close()
