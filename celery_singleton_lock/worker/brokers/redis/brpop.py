"""Ends the BRPOP by which kombu fetches from a Redis broker, without losing what it has popped.

A BRPOP cannot be cancelled. So each also waits on the worker's *interrupt list*, a list that only
this worker polls, and a push to that list ends it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any

from ...patches import kombu_redis
from ...patches.kombu_redis import Payload
from .registry import Registry

#: Seconds to wait for the reply to a BRPOP after a push to the interrupt list.
_TIMEOUT = 2
#: Seconds to wait for an unused earlier push to end the open BRPOP, before pushing another.
_WAIT_FOR_EARLIER_PUSH = 0.1


class Brpop:
    """The BRPOPs of one channel, of which at most one is open at a time."""

    def __init__(self, channel: Any, registry: Registry) -> None:
        self._channel, self._registry = channel, registry
        #: Whether Celery's loop is handling a BRPOP's reply. A solo job that starts straight from
        #: its delivery runs inside that handling, and kombu still counts the BRPOP as open.
        self._is_reading = False
        #: Whether ``end`` is running, so that a reply is being read outside Celery's loop.
        self.is_ending = False
        #: The argument ``deliver_returned`` of the running ``end``.
        self._delivers_returned = False
        #: The delivery tag of the last message that was pushed back to its queue.
        self._last_pushed_back: str | None = None
        #: Whether a push by ``end`` may still lie in the interrupt list. One that comes after its
        #: BRPOP has popped a message stays there, and ends the next BRPOP at once. If ``end`` then
        #: pushed again, every BRPOP would be ended by the push before, and fetch nothing.
        self._has_unused_push = False

    def is_open(self) -> bool:
        """Whether a BRPOP has been sent whose reply nobody has begun to read."""
        return bool(kombu_redis.brpop_connection(self._channel)) and not self._is_reading

    def idle_connection(self) -> Any:
        """The connection that has just popped the message which Celery's loop is delivering. Call
        it only during a delivery. It is None if ``end`` has read the reply instead of the loop.

        Kombu sends no BRPOP until the delivery has returned, so the connection is free for a
        request whose reply is read at once. That is cheaper than taking one from kombu's pool."""
        return kombu_redis.brpop_connection(self._channel) if self._is_reading else None

    def interrupt(self) -> None:
        """Ends the open BRPOP, and leaves its reply for the loop to read. This waits until Redis
        has the push, because the loop may be about to stand still, as in a soft shutdown. Unlike
        after ``end``, a message that the BRPOP has already popped is delivered as usual."""
        if self.is_open():
            self._registry.interrupt_brpop()
            self._registry.flush()

    def end(self, deliver_returned: bool = False) -> None:
        """Ends the open BRPOP and reads its reply. A message that it has popped is pushed back to
        the front of its queue. If no reply comes within ``_TIMEOUT``, the BRPOP stays open.

        With ``deliver_returned``, a message that was also pushed back the last time is delivered
        instead. No other worker has taken it since, and it would wait forever behind solo jobs.
        """
        if not (connection := kombu_redis.brpop_connection(self._channel)):
            return
        self.is_ending, self._delivers_returned = True, deliver_returned
        try:
            with suppress(Empty, *self._channel.connection_errors):
                wait = _WAIT_FOR_EARLIER_PUSH if self._has_unused_push else 0
                if not connection.can_read(timeout=wait):
                    self._has_unused_push = True
                    self._registry.interrupt_brpop()
                if connection.can_read(timeout=_TIMEOUT):
                    kombu_redis.read_brpop_reply(self._channel)
        finally:
            self.is_ending = False

    # The wrappers for ``kombu_redis.intercept_brpop``. Each first gets the method that it wraps.

    def queues_to_poll(self, queues: Callable[[int], list[str]], count: int) -> list[str]:
        """Adds the interrupt list to the ``count`` queues that kombu's next BRPOP waits on."""
        return [self._registry.interrupt_list, *queues(count)] if count else []

    def read_reply(self, read: Callable[[], Any]) -> Any:
        """Celery's loop calls this when it has found the BRPOP's socket readable."""
        if not kombu_redis.brpop_connection(self._channel):
            raise Empty  # ``end`` has read the reply since the loop polled the socket.
        self._is_reading = True
        try:
            return read()
        finally:
            self._is_reading = False

    def deliver_or_push_back(
        self, deliver: Callable[[Payload, str], None], payload: Payload, queue: str
    ) -> None:
        """Gets all that kombu has fetched. It discards a push to the interrupt list, and either
        lets kombu ``deliver`` a message or pushes it back to its queue."""
        channel = self._channel
        if queue == self._registry.interrupt_list:
            self._has_unused_push = False
            return
        if kombu_redis.is_fanout(channel, queue) or not self._must_go_back(payload, queue):
            deliver(payload, queue)
            return
        self._last_pushed_back = payload["properties"]["delivery_tag"]
        self._registry.push_back(payload, kombu_redis.list_of(channel, payload, queue))

    def _must_go_back(self, payload: Payload, queue: str) -> bool:
        """Whether a popped message, of any task, is pushed back and not delivered. That is so if
        its queue has been cancelled, or if ``end`` is reading the reply, except as
        ``deliver_returned`` says."""
        # If the queue was cancelled during the BRPOP, kombu would return the message by way of
        # ``QoS.append``. That would lose it: the patched method writes no message that is to be
        # held, and a full server refuses kombu's own write.
        if not kombu_redis.is_consumed(self._channel, queue):
            return True
        if not self.is_ending:
            return False
        has_returned = payload["properties"]["delivery_tag"] == self._last_pushed_back
        return not (self._delivers_returned and has_returned)
