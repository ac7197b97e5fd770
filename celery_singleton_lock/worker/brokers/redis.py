"""A Redis broker, which knows nothing of its consumers: kombu imitates acknowledgements on it.

A held message lies in kombu's ``unacked`` hash like any other, but not in the channel's own table.
So it outlasts the connection, and kombu does not restore it when that closes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any

from redis import ConnectionError as RedisConnectionError

from .base import Broker, Covers, Ending, Message
from .registry import Place, Registry

#: Seconds to wait for the reply to a BRPOP that the bell has ended.
_TIMEOUT = 2


def _unless_closed(channel: Any, create_client: Callable[..., Any], **how: Any) -> Any:
    """Celery 5.7 closes a lost connection, and then still acknowledges and restores ordinary
    messages on it. Kombu would raise an error that ends the worker."""
    if not (channel.connection and channel.connection.client):
        raise RedisConnectionError("the connection is closed")
    return create_client(**how)


class RedisBroker(Broker):
    holds = True
    longest_hold = math.inf

    def __init__(
        self, consumer: Any, covers: Covers, lease: float, on_recovered: Callable[[str, int], None]
    ) -> None:
        super().__init__(consumer, covers)
        self._registry = Registry(consumer.hostname, lease, on_recovered)
        #: The tags of the held messages that are not set aside.
        self._busy: set[str] = set()
        self._paused = False
        self._kombu_holds: Callable[[Message, str], None]

    def close(self) -> None:
        super().close()
        self._registry.close()

    def send_to_back(self, messages: Iterable[Message]) -> None:
        # The registry pushes the last message first, which is the order that the front needs.
        self._on_loop(partial(self._end, list(messages)[::-1], "requeue"))

    def _connected(self) -> None:
        channel, qos, bell = self._channel, self._channel.qos, self._registry.bell
        self._registry.connect(channel)
        self._busy.clear()
        self._paused = False
        self._kombu_holds = append = qos.append
        kombu_has_room, queues_to_poll = qos.can_consume, channel._queue_cycle.consume

        def can_consume() -> bool:
            # Kombu also asks this before it reads the reply to a BRPOP. A message that was left in
            # the socket would be lost with the process.
            if channel._in_poll:
                return True
            room = qos.can_consume_max_estimate()
            has_room = room is None or room > len(self._busy)
            return has_room and not self._paused and kombu_has_room()

        qos.can_consume = can_consume
        qos.append = lambda message, tag: self._wants(message) or append(message, tag)
        channel.connection._reject_inbound_message = self._push_back
        channel._create_client = partial(_unless_closed, channel, channel._create_client)
        # Each BRPOP also waits on the bell, a list of this worker's own by which it can be ended.
        channel._queue_cycle.consume = lambda count: [bell, *queues_to_poll(count)] if count else []
        channel.connection._callbacks[bell] = lambda _: None

    def _push_back(self, raw: Any) -> None:
        """A message of a queue that was cancelled during the BRPOP. Kombu would requeue it by
        ``append``, which here keeps nothing that is wanted."""
        message = self._channel.Message(raw, channel=self._channel)
        self._kombu_holds(message, message.delivery_tag)
        self._channel.basic_reject(message.delivery_tag, requeue=True)

    def _arrived(self, message: Message, queue: str, wanted: bool) -> bool:
        if queue in self._channel.active_fanout_queues:  # There is no list to go back to.
            message.singleton_queue = None
            if wanted:
                self._kombu_holds(message, message.delivery_tag)
        elif wanted:
            self._hold(message)
            self._busy.add(message.delivery_tag)
            self._register(message)
        return True

    def _register(self, message: Message, only_if_missing: bool = False) -> None:
        priority = self._channel._get_message_priority(message._raw)
        queue_key = self._channel._q_for_pri(message.singleton_queue, priority)
        self._registry.add(message._raw, queue_key, only_if_missing)

    def _register_again(self, messages: Iterable[Message]) -> None:
        """The server may come back empty, and then this worker has the only copies."""
        for message in messages:
            if message._raw:
                self._register(message, only_if_missing=True)

    def _move(self, message: Message, aside: bool) -> None:
        (self._busy.discard if aside else self._busy.add)(message.delivery_tag)

    def _ended(self, messages: list[Message], ending: Ending) -> None:
        tags = [message.delivery_tag for message in messages]
        self._busy.difference_update(tags)
        if ending in ("acknowledge", "reject"):
            self._registry.acknowledge(tags)
        else:
            place: Place = "front" if ending == "give_back" else "back"
            self._registry.remove(tags, place, partial(self._register_again, messages))

    def _set_paused(self, paused: bool) -> None:
        if self._loop_thread is not None:
            was_paused, self._paused = self._paused, paused
            if paused and not was_paused and self._channel._in_poll:
                self._registry.ring()

    def _stop_fetching(self, lost: bool) -> None:
        self._paused = True
        if lost:
            self._register_again(self._held.values())
        elif (polling := self._channel._in_poll) and self._registry.ring():
            with suppress(Empty, *self._consumer.connection_errors):
                if polling.can_read(timeout=_TIMEOUT):
                    self._channel._brpop_read()
