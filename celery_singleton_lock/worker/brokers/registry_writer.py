"""The thread that writes to a Redis broker, so that Celery's loop waits for none of it."""

from __future__ import annotations

import time
from _queue import SimpleQueue  # Under the name ``queue``, gevent replaces it with a green one.
from collections import deque
from collections.abc import Callable
from typing import Any

from redis import RedisError

from ...runtime import threads
from .registry_client import FailureLog, RegistryClient, ThreadsClient

#: Seconds to wait for Redis, and before a write that failed is tried again.
_TIMEOUT, _RETRY_AFTER = 5, 0.2
#: ``flush`` gives up when no write has succeeded for this many seconds.
_GIVE_UP_AFTER = 3
#: As a pause between the thread's steps. To ``threads.repeat``, 0 means its default pause.
_AT_ONCE = 1e-6

Write = Callable[[RegistryClient], object]


class Writer:
    """Makes writes in the order of their submission, and repeats each until it succeeds.

    A reply can be lost, so a write must be safe to make twice.
    """

    def __init__(self, failures: FailureLog) -> None:
        self._failures = failures
        self._client = ThreadsClient(_TIMEOUT)
        #: Each with its purpose, for the log. A write stays here until Redis has confirmed it.
        self._pending: deque[tuple[str, Write]] = deque()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._succeeded_at = 0.0
        self._started = self._closed = False

    def connect(self, channel: Any) -> None:
        self._client.follow(channel)
        if not self._started:
            self._started = True
            threads.repeat(
                self._step, lambda: self._closed, name="broker-writes", then=self._client.disconnect
            )

    def submit(self, purpose: str, write: Write) -> None:
        """Returns at once. Any thread may call it, and so may a signal handler."""
        self._pending.append((purpose, write))
        self._wake_ups.put(None)

    def is_idle(self) -> bool:
        return not self._pending

    def flush(self) -> None:
        """Waits for the pending writes, for as long as they get on."""
        began = time.monotonic()
        while self._pending and time.monotonic() < max(began, self._succeeded_at) + _GIVE_UP_AFTER:
            time.sleep(0.005)

    def close(self) -> list[str]:
        """Ends the thread. Returns the purposes of the writes that it has not made."""
        self._closed = True
        self._wake_ups.put(None)
        return list(dict.fromkeys(purpose for purpose, _ in self._pending.copy()))

    def _step(self) -> float:
        if not self._pending:
            self._wake_ups.get()
            return _AT_ONCE
        purpose, write = self._pending[0]
        try:
            write(self._client.get())
        except RedisError as error:
            self._failures.note(purpose, error)
            return _RETRY_AFTER
        self._pending.popleft()
        self._succeeded_at = time.monotonic()
        return _AT_ONCE
