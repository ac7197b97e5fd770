"""A Redis broker, which knows nothing of its consumers: kombu imitates acknowledgements on it.

A held message lies in kombu's ``unacked`` hash like any other, but not in the channel's own table.
So it outlasts the connection, and kombu does not restore it when that closes.

From the BRPOP that takes a message until the write to ``unacked``, the worker has the only copy.
Plain Celery has that gap too, and nothing here may widen it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from celery.concurrency.solo import TaskPool as SoloPool
from redis import ConnectionError as RedisConnectionError
from redis import RedisError, ResponseError

from .base import Broker, Covers, Ending, Message
from .plain_path import warn_of_plain_path
from .redis_brpop import Brpop, list_of
from .redis_patches import ChannelPatches, PatchError, unknown_part_of
from .registry import Registry


class RedisBroker(Broker):
    holds = True

    def __init__(
        self, consumer: Any, covers: Covers, lease: float, on_recovered: Callable[[str, int], None]
    ) -> None:
        super().__init__(consumer, covers)
        self._registry = Registry(consumer.hostname, lease, on_recovered)
        self._patches = ChannelPatches()
        self._brpop: Brpop
        #: The tags of the held messages that are not set aside.
        self._busy: set[str] = set()
        #: The message that kombu was about to file just now, and whether it was left to us.
        self._offered: tuple[Message, bool] | None = None
        self._kombu_append: Callable[[Message, str], None]
        self._paused = self._is_shutting_down = self._has_warned = False

    @classmethod
    def unsupported(cls, consumer: Any) -> str | None:
        if not consumer.conninfo.transport_options.get("ack_emulation", True):
            return "the transport option ack_emulation is off"
        return unknown_part_of(consumer.conninfo.transport)

    def close(self) -> None:
        super().close()
        self._registry.close()

    def send_to_back(self, messages: Iterable[Message]) -> None:
        # The registry pushes the last message first, which is the order that the front needs.
        self._on_loop(partial(self._end, list(messages)[::-1], "requeue"))

    # A new connection

    def _connected(self) -> None:
        channel = self._channel
        self._busy.clear()
        self._paused = self._is_shutting_down = False
        try:
            self._patches.start(channel)
            self._patch_kombu()
            self._registry.check(channel, self._list_queues())
        except PatchError as error:
            self._take_plain_path(str(error))
        except ResponseError as error:
            self._take_plain_path(f"the broker refuses its scripts or their keys ({error})")
        else:
            self.holds = True
            self._registry.connect(channel)

    def _list_queues(self) -> list[str]:
        """The worker's queues, but for those of a fanout exchange, which have no list in Redis."""
        queues = self._consumer.task_consumer.queues
        return [each.name for each in queues if each.name not in self._channel._fanout_queues]

    def _take_plain_path(self, reason: str) -> None:
        """Holds no further message of this connection."""
        self._patches.undo()
        self.holds = False
        if not self._has_warned:
            self._has_warned = True
            warn_of_plain_path(reason)

    def _patch_kombu(self) -> None:
        channel, wrap = self._channel, self._patches.wrap
        self._kombu_append = wrap(channel, "qos.append", self._append)
        wrap(channel, "qos.can_consume", self._can_consume)
        wrap(channel, "_create_client", partial(_unless_closed, channel))
        self._brpop = Brpop(channel, self._registry, self._patches)
        pool = self._consumer.pool
        # The pool outlasts the connection, and so does its patch.
        if isinstance(pool, SoloPool) and getattr(pool.on_apply, "func", 0) != self._run_solo_job:
            wrap(pool, "on_apply", self._run_solo_job)

    # The patches. Each gets what it replaces as its first argument.

    def _append(self, append: Callable[[Message, str], None], message: Message, tag: str) -> None:
        """Kombu files each message here. One that is to be held is filed by ``_arrived``."""
        wanted = self._wants(message)
        self._offered = message, wanted
        if not wanted:
            append(message, tag)

    def _can_consume(self, kombu_has_room: Callable[[], bool]) -> bool:
        # Kombu also asks this before it reads the reply to a BRPOP. A message that was left in
        # the socket would be lost with the process.
        if self._channel._in_poll:
            return True
        room = self._channel.qos.can_consume_max_estimate()
        has_room = room is None or room > len(self._busy)
        return has_room and not self._paused and kombu_has_room()

    def _run_solo_job(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A job that has waited starts while a BRPOP is open, and stops the loop. The message that
        this BRPOP takes would lie in the socket for the whole job, unfiled and out of reach."""
        if self.holds and self._brpop.is_open():
            with self._mutex:
                self._brpop.end(deliver_returned=True)
        return run(*args, **kwargs)

    # Messages

    def _arrived(self, message: Message, queue: str, wanted: bool) -> bool:
        offered, self._offered = self._offered, None
        if not offered or offered[0] is not message:
            if self.holds:
                self._take_plain_path("kombu files its messages without calling QoS.append")
        elif offered[1] and message.singleton_queue is None:  # It has no list to go back to.
            self._kombu_append(message, message.delivery_tag)
        elif offered[1]:
            self._file(message, queue)
        if self.holds and self._brpop.is_ending:  # A solo job is about to start.
            self._consumer.call_soon(self._pass_on, self._channel, message)
            return False
        return True

    def _pass_on(self, channel: Any, message: Message) -> None:
        """After ``stop``, the message is back in its queue, or kombu will put it there."""
        if channel is self._channel and self._loop_thread is not None:
            self._consumer.task_consumer._receive_callback(message)

    def _file(self, message: Message, queue: str) -> None:
        """Celery gets no message that Redis has not filed. As in plain Celery, an error here ends
        the loop, but the message then returns to its queue."""
        tag, payload = message.delivery_tag, message._raw
        self._hold(message)
        self._busy.add(tag)
        try:
            try:
                self._registry.add(payload, list_of(self._channel, payload, queue))
            except ResponseError:  # Redis may refuse only scripts, and still take kombu's write.
                self._kombu_append(message, tag)
                self._forget(message)
                self._busy.discard(tag)
                self._registry.abandon(tag)
                message.channel = self._channel
        except RedisError:
            self._registry.lose_connection({tag: payload})
            self._end([message], "give_back")
            raise

    def _move(self, message: Message, aside: bool) -> None:
        (self._busy.discard if aside else self._busy.add)(message.delivery_tag)

    def _ended(self, messages: list[Message], ending: Ending) -> None:
        payloads = {message.delivery_tag: message._raw for message in messages}
        self._busy.difference_update(payloads)
        if ending in ("acknowledge", "reject"):
            self._registry.acknowledge(list(payloads))
            return
        self._registry.give_back(payloads, "front" if ending == "give_back" else "back")
        if self._is_shutting_down:  # The loop has ended, and the process may be about to.
            self._registry.flush()

    def _confirm(self, then: Callable[[], None]) -> None:
        self._registry.confirm(then)

    # Fetching

    def _set_paused(self, paused: bool) -> None:
        if self.holds and self._loop_thread is not None:
            was_paused, self._paused = self._paused, paused
            if paused and not was_paused:
                self._brpop.interrupt()

    def _stop_fetching(self, lost: bool) -> None:
        self._paused, self._is_shutting_down = True, not lost
        if lost:
            whole = {tag: message._raw for tag, message in self._held.items() if message._raw}
            self._registry.lose_connection(whole)
        elif self.holds:
            self._brpop.end()


def _unless_closed(channel: Any, create_client: Callable[..., Any], **how: Any) -> Any:
    """Celery 5.7 closes a lost connection, and then still acknowledges and restores ordinary
    messages on it. Kombu would raise an error that ends the worker."""
    if not (channel.connection and channel.connection.client):
        raise RedisConnectionError("the connection is closed")
    return create_client(**how)
