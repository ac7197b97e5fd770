"""Ends the BRPOP by which kombu fetches from a Redis broker, without losing what it has taken."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any

from .redis_patches import ChannelPatches
from .registry import Payload, Registry

#: Seconds to wait for the reply to a BRPOP that the bell has ended.
_TIMEOUT = 2
#: Seconds to wait for a ring that no BRPOP has taken yet to end this one, before ringing again.
_EARLIER_RING = 0.1


def list_of(channel: Any, payload: Payload, queue: str) -> str:
    """The list in which a message waits. A queue has one for each step of priority."""
    return str(channel._q_for_pri(queue, channel._get_message_priority(payload)))


class Brpop:
    """The BRPOPs of one channel. Each also waits on the worker's bell, by which it can be ended."""

    def __init__(self, channel: Any, registry: Registry, patches: ChannelPatches) -> None:
        self._channel, self._registry = channel, registry
        #: Whether Celery's loop is handling a reply, as it is all through a solo job that came so.
        self._is_reading = False
        #: Whether ``end`` is handling one.
        self.is_ending = False
        self._delivers_returned = False
        self._last_pushed_back: str | None = None
        #: A ring that comes after its BRPOP has taken a message stays, and ends the next at once.
        #: If each BRPOP left such a ring to the next, no message would be fetched any more.
        self._has_ring_left = False
        patches.wrap(channel, "_queue_cycle.consume", self._queues_to_poll)
        patches.wrap(channel, "connection._deliver", self._route)
        patches.wrap_handler(channel, "BRPOP", self._read_reply)

    def is_open(self) -> bool:
        return bool(self._channel._in_poll) and not self._is_reading

    def interrupt(self) -> None:
        """Ends the open BRPOP, and leaves its reply to the loop. It waits for that, because the
        loop may be about to stand still, as it does in a soft shutdown."""
        if self.is_open():
            self._registry.ring()
            self._registry.flush()

    def end(self, deliver_returned: bool = False) -> None:
        """Ends the open BRPOP and reads its reply. A message that it has taken goes back.

        With ``deliver_returned``, the message that went back last time is delivered instead: no
        other worker has wanted it since, and it must get its turn here.
        """
        if not (connection := self._channel._in_poll):
            return
        self.is_ending, self._delivers_returned = True, deliver_returned
        try:
            with suppress(Empty, *self._channel.connection_errors):
                if not connection.can_read(timeout=_EARLIER_RING if self._has_ring_left else 0):
                    self._has_ring_left = True
                    self._registry.ring()
                if connection.can_read(timeout=_TIMEOUT):
                    self._channel._brpop_read()
        finally:
            self.is_ending = False

    # The patches. Each gets what it replaces as its first argument.

    def _queues_to_poll(self, queues: Callable[[int], list[str]], count: int) -> list[str]:
        return [self._registry.bell, *queues(count)] if count else []

    def _read_reply(self, read: Callable[[], Any]) -> Any:
        if not self._channel._in_poll:  # ``end`` has read it since the loop polled the socket.
            raise Empty
        self._is_reading = True
        try:
            return read()
        finally:
            self._is_reading = False

    def _route(self, deliver: Callable[[Payload, str], None], payload: Payload, queue: str) -> None:
        channel = self._channel
        if queue == self._registry.bell:
            self._has_ring_left = False
            return
        if queue in channel._fanout_queues or not self._must_go_back(payload, queue):
            deliver(payload, queue)
            return
        self._last_pushed_back = payload["properties"]["delivery_tag"]
        self._registry.push_back(payload, list_of(channel, payload, queue))

    def _must_go_back(self, payload: Payload, queue: str) -> bool:
        # Kombu would return the message of a queue that was cancelled during the BRPOP by way of
        # ``QoS.append``, which files nothing that is to be held, and which a full server refuses.
        if queue not in self._channel.connection._callbacks:
            return True
        if not self.is_ending:
            return False
        has_returned = payload["properties"]["delivery_tag"] == self._last_pushed_back
        return not (self._delivers_returned and has_returned)
