"""The thread that writes to a Redis broker, so that Celery's loop waits for none of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from redis import RedisError

from ....runtime import green, threads
from .registry_client import BackgroundClient, FailureLog, RegistryClient

#: Seconds to wait for each reply of Redis.
_TIMEOUT = 5
#: Seconds before a write that failed is tried again.
_RETRY_AFTER = 0.2
#: ``flush`` gives up when no write has succeeded for this many seconds.
_GIVE_UP_AFTER = 3

Write = Callable[[RegistryClient], object]


class Writer:
    """Makes writes in the order of their submission, and repeats each until it succeeds.

    A reply can be lost, so a write must be safe to make twice. ``Registry.give_back`` says why its
    write may still queue a message twice. A write that Redis keeps refusing holds up all later
    ones.
    """

    def __init__(self, failures: FailureLog) -> None:
        self._failures = failures
        self._client = BackgroundClient(_TIMEOUT)
        #: Each write with its purpose, which is logged if the write fails.
        self._pending = threads.WriteQueue[tuple[str, Write]]()
        #: The thread blocks on this while it has nothing to write.
        self._wake_ups = green.native_queue()
        self._succeeded_at = 0.0
        self._started = self._closed = False

    def connect(self, channel: Any) -> None:
        """Sends all further writes to this channel's server. The first call starts the thread."""
        self._client.use_settings_of(channel)
        if not self._started:
            self._started = True
            threads.repeat(
                self._step, lambda: self._closed, name="broker-writes", then=self._client.disconnect
            )

    def submit(self, purpose: str, write: Write) -> None:
        """Queues the write and returns at once. Any thread or signal handler may call this.
        Writes are made in order, and one that fails is repeated before any later one is made.
        ``purpose`` completes the sentence "This worker could not ..." in the log."""
        self._pending.add((purpose, write))
        self._wake_ups.put(None)

    def is_idle(self) -> bool:
        """Whether Redis has confirmed every write. One that is being sent still counts as
        pending."""
        return not self._pending

    def flush(self) -> None:
        """Waits until no write is pending, or none has succeeded for ``_GIVE_UP_AFTER`` seconds."""
        began = time.monotonic()
        while self._pending and time.monotonic() < max(began, self._succeeded_at) + _GIVE_UP_AFTER:
            time.sleep(0.005)

    def close(self) -> list[str]:
        """Ends the thread. Returns the purposes of the writes that it has not made."""
        self._closed = True
        self._wake_ups.put(None)
        return list(dict.fromkeys(purpose for purpose, _ in self._pending.pending()))

    def _step(self) -> float:
        """Makes the pending writes, or waits for one. Returns the seconds until the next step."""
        if not self._pending:
            self._wake_ups.get()
            return 0
        try:
            self._pending.send_all(self._send, retry_on=RedisError)
        except RedisError:
            return _RETRY_AFTER
        return 0

    def _send(self, pending: tuple[str, Write]) -> None:
        """Makes one write. A failure of Redis is logged and raised, so that ``_step`` tries this
        same write again."""
        purpose, write = pending
        try:
            write(self._client.get())
        except RedisError as error:
            self._failures.note(purpose, error)
            raise
        self._succeeded_at = time.monotonic()
