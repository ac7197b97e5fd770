"""Hands work from another thread to the one in which the consumer handles messages."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Loop:
    def __init__(self, consumer: Any) -> None:
        self._hub, self._timer = consumer.hub, consumer.timer
        self._work: deque[Callable[[], object]] = deque()
        if self._hub:
            self._bell, self._rope = socket.socketpair()
            self._bell.setblocking(False)
            self._rope.setblocking(False)
            self._hub.add_reader(self._bell, self._answer)

    def soon(self, work: Callable[[], object]) -> None:
        if (
            not self._hub
        ):  # Without an event loop, Celery starts a due countdown from its timer too.
            self._timer.call_after(0, work)
            return
        self._work.append(work)
        with suppress(OSError):  # It is full, and so rings already; or it is closed.
            self._rope.send(b"!")

    def _answer(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(65536)
        for _ in range(
            len(self._work)
        ):  # The solo pool runs jobs here, so leave the rest for later.
            self._work.popleft()()

    def close(self) -> None:
        if self._hub:
            self._hub.remove(self._bell)
            self._bell.close()
            self._rope.close()
