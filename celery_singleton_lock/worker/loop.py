"""Brings wake-ups and ticks to where the consumer handles messages."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from ..store import Wakeups

_TICK = 0.2


class Loop:
    def __init__(
        self,
        consumer: Any,
        wakeups: Wakeups,
        on_wake: Callable[[str, str], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._hub, self._timer = consumer.hub, consumer.timer
        self._wakeups, self._on_wake, self._on_tick = wakeups, on_wake, on_tick
        self._socket: Any = None
        self._descriptor = -1
        self.closed = False
        if self._hub:
            self._tick()
        else:
            threading.Thread(target=self._relay, daemon=True).start()

    def close(self) -> None:
        self.closed = True
        if self._hub:
            self._watch(None)
            self._wakeups.close()

    def _tick(self) -> None:
        if not self.closed:
            self._timer.call_after(_TICK, self._tick)
            self._hear()
            self._on_tick()

    def _hear(self) -> None:
        woken = self._wakeups.wait(0)
        self._watch(self._wakeups.socket)
        for token, record in woken:
            self._on_wake(token, record)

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
            for token, record in self._wakeups.wait(_TICK):
                self._timer.call_after(0, self._on_wake, (token, record))
            self._timer.call_after(0, self._on_tick)
        self._wakeups.close()
