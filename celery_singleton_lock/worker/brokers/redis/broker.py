"""The ``Broker`` for Redis, which knows nothing of its consumers. Kombu imitates acknowledgements
on it: a fetched message is written to the hash ``unacked``, and deleted when it is acknowledged.

A held message lies in that hash like any other, but the ``Registry`` writes it, and kombu's channel
does not know of it. So it stays held when the connection closes, where kombu would requeue it. It
is stored with ``redelivered`` already set (``Registry._write_entry``), and so has that flag
whenever it comes back.

From the BRPOP that pops a message until the write to ``unacked``, the message exists only in this
worker, and is lost if the worker dies. Plain Celery has that risk too, and nothing here may make
that time longer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from redis import RedisError, ResponseError

from ...patches import kombu_messages, kombu_redis
from ...patches.kombu_messages import KombuMessage
from ...patches.kombu_redis import payload_of
from ..base import Broker, Ending, ShouldHold
from ..routing import reaches_several_queues
from .brpop import Brpop
from .registry import Registry


class RedisBroker(Broker):
    """``Broker`` says what each overridden method is for. Here a hold outlasts its connection."""

    holds = True

    def __init__(
        self,
        consumer: Any,
        should_hold: ShouldHold,
        lease: float,
        on_recovered: Callable[[str, int], None],
    ) -> None:
        #: Closing it removes the patches from the current connection's channel.
        self._undo_patches = ExitStack()
        super().__init__(consumer, should_hold)
        self._registry = Registry(consumer.hostname, lease, on_recovered)
        self._brpop: Brpop
        #: The delivery tags of the held messages that take a prefetch slot.
        self._with_slot: set[str] = set()
        #: The message that ``_append`` saw last, and whether it is to be held. Kombu delivers that
        #: message next, and ``_arrived`` then takes this. ``_bypassed`` does if kombu has changed.
        self._appended: tuple[KombuMessage, bool] | None = None
        #: Kombu's own ``QoS.append``, for a message that turns out not to be held after all.
        self._kombu_append: Callable[[KombuMessage, str], None]
        self._paused = self._is_shutting_down = self._has_patched_pool = False

    def close(self) -> None:
        """After ``Broker.close``, this waits for the registry's writes, and ends its threads."""
        super().close()
        self._registry.close()

    def send_to_back(self, messages: Iterable[KombuMessage]) -> None:
        """Pushes the messages to the back of their queues, behind all that is there."""
        # The registry pushes the last message first. That keeps their order at the front of a
        # queue, but would reverse it at the back, so they are reversed here.
        self._on_loop(partial(self._end, list(messages)[::-1], "requeue"))

    # A new connection

    def _connected(self) -> None:
        """Checks that the server allows the scripts, patches the new channel, and points the
        registry at its server. If the check or a patch fails, the worker takes the plain path.
        Messages that are still held from the connection before take no prefetch slot of this one.
        """
        channel = self._channel
        self._with_slot.clear()
        self._paused = self._is_shutting_down = False
        self._undo_patches = undo = ExitStack()
        if not self._has_patched_pool:  # The pool outlasts the connection, and so does its patch.
            self._has_patched_pool = True
            self._apply(kombu_redis.before_solo_jobs, self._consumer.pool, self._before_solo_job)
        if self._patch_has_failed or not self._apply(kombu_redis.check_channel, channel):
            return
        try:
            self._registry.check(channel, self._queues_with_lists())
        except ResponseError as error:  # The next connection checks again.
            cause = f"the broker refuses its scripts or their keys: {error}"
            self._take_plain_path("the Redis broker", cause)
            return
        self._kombu_append = channel.qos.append
        self._brpop = brpop = Brpop(channel, self._registry)
        wrappers = brpop.queues_to_poll, brpop.read_reply, brpop.deliver_or_push_back
        self.holds = (
            self._apply(kombu_redis.intercept_qos, channel, undo, self._append, self._can_consume)
            and self._apply(kombu_redis.intercept_brpop, channel, undo, *wrappers)
            and self._apply(kombu_redis.fail_softly_when_closed, channel, undo)
        )
        if self.holds:
            self._registry.connect(channel)

    def _queues_with_lists(self) -> list[str]:
        """The worker's queues, except those of a fanout exchange, which have no list in Redis."""
        names = [queue.name for queue in self._consumer.task_consumer.queues]
        return [name for name in names if not kombu_redis.is_fanout(self._channel, name)]

    def _take_plain_path(self, part: str, cause: str) -> None:
        """Also removes this connection's patches of kombu's Redis channel, so that kombu stores and
        fetches messages by itself again."""
        self._undo_patches.close()
        super()._take_plain_path(part, cause)

    # What the patches call. A method that wraps one of kombu's gets that as its first argument.

    def _append(self, append: Callable[..., None], message: KombuMessage, tag: str) -> None:
        """Wraps ``QoS.append``, by which kombu writes each fetched message to ``unacked``. One that
        is to be held is left for ``_arrived`` to write, which knows its queue."""
        should_hold = self._is_to_be_held(message)
        self._appended = message, should_hold
        if not should_hold:
            append(message, tag)

    def _can_consume(self, kombu_has_room: Callable[[], bool]) -> bool:
        """Wraps ``QoS.can_consume``, by which kombu decides whether to fetch another message. Kombu
        does not count held messages, so this adds those that take a prefetch slot."""
        # Kombu also asks this before it reads the reply to an open BRPOP. The answer must then be
        # yes, since a message that was left in the socket would be lost with the process.
        if kombu_redis.brpop_connection(self._channel):
            return True
        room = self._channel.qos.can_consume_max_estimate()
        has_room = room is None or room > len(self._with_slot)
        return has_room and not self._paused and kombu_has_room()

    def _before_solo_job(self) -> None:
        """A solo job that has waited starts while a BRPOP is open, and blocks the loop. A message
        that this BRPOP popped would lie in the socket for the whole job, where no other worker can
        get it and this worker's death would lose it. So the BRPOP is ended first."""
        if self.holds and self._brpop.is_open():
            with self._mutex:
                self._brpop.end(deliver_returned=True)

    # Messages

    def _arrived(self, message: KombuMessage, queue: str) -> bool:
        """Writes a message that is to be held to ``unacked``. It goes by what ``_append`` has
        decided. It returns False only while a BRPOP is being ended outside the loop, and Celery
        then gets the message at the loop's next turn."""
        appended, self._appended = self._appended, None
        if not appended or appended[0] is not message:
            if self.holds:
                cause = "kombu stores its messages without calling QoS.append"
                self._patch_failed(kombu_redis.intercept_qos, cause)
        elif appended[1] and message.singleton_queue is None:
            # It came from a fanout exchange and has no list to go back to, so it cannot be held.
            self._kombu_append(message, message.delivery_tag)
        elif appended[1]:
            self._register(message, queue)
        if self.holds and self._brpop.is_ending:
            # A solo job is about to start. Celery would run this message's job inside that one.
            self._consumer.call_soon(self._pass_to_celery, self._channel, message)
            return False
        return True

    def _bypassed(self, message: KombuMessage) -> None:
        """Has kombu write the message to ``unacked`` after all, if ``_append`` left that to
        ``_arrived``, which has not seen it. Otherwise a crash would lose it."""
        appended, self._appended = self._appended, None
        if appended == (message, True):
            self._kombu_append(message, message.delivery_tag)
        super()._bypassed(message)

    def _pass_to_celery(self, channel: Any, message: KombuMessage) -> None:
        """Delivers a message that ``_arrived`` kept from Celery until a solo job had run. If
        ``stop`` came first, the message is back in its queue, or kombu will put it there."""
        if channel is self._channel and self._loop_thread is not None:
            kombu_messages.pass_to_celery(self._consumer.task_consumer, message)

    def _register(self, message: KombuMessage, queue: str) -> None:
        """Holds the message and writes it to ``unacked``, before Celery sees it. If Redis cannot be
        reached, the error ends Celery's loop as in plain Celery, and the message is given back."""
        # Kombu puts one message into several queues with one tag, but each delivery needs a field
        # of its own in ``unacked``. One that was given back has its new tag already.
        has_shared_tag = reaches_several_queues(self._consumer.app, message)
        if has_shared_tag and not message.delivery_tag.endswith(f".{queue}"):
            kombu_redis.set_tag(message, f"{message.delivery_tag}.{queue}")
        tag, payload = message.delivery_tag, payload_of(message)
        its_list = kombu_redis.list_of(self._channel, payload, queue)
        self._hold(message)
        self._with_slot.add(tag)
        try:
            try:
                self._registry.add(payload, its_list, self._brpop.idle_connection())
            except ResponseError:
                # Redis may refuse only scripts, as after a change of its ACL. Kombu then writes the
                # message in its own way, and it is not held.
                self._kombu_append(message, tag)
                self._forget(message)
                self._with_slot.discard(tag)
                self._registry.forget(tag)
                kombu_messages.set_channel(message, self._channel)
        except RedisError:
            self._registry.lose_connection({tag: payload})
            self._end([message], "give_back")
            raise

    def _set_slot(self, message: KombuMessage, takes_slot: bool) -> None:
        """Sends nothing: ``_can_consume`` counts these before kombu's next BRPOP."""
        (self._with_slot.add if takes_slot else self._with_slot.discard)(message.delivery_tag)

    def _ended(self, messages: list[KombuMessage], ending: Ending) -> None:
        """As in kombu, a rejected message is deleted, and one that its task requeues goes to the
        back of its queue. ``send_to_back`` uses "requeue" for that reason."""
        payloads = {message.delivery_tag: payload_of(message) for message in messages}
        self._with_slot.difference_update(payloads)
        if ending in ("acknowledge", "reject"):
            self._registry.acknowledge(list(payloads))
            return
        self._registry.give_back(payloads, "front" if ending == "give_back" else "back")
        if self._is_shutting_down:  # The process may end before the writer's thread gets to it.
            self._registry.flush()

    def _confirm(self, then: Callable[[], None]) -> None:
        """The registry's writer calls ``then``, once it has made every earlier write."""
        self._registry.confirm(then)

    # Fetching

    def _set_paused(self, paused: bool) -> None:
        """During a pause ``_can_consume`` lets kombu start no BRPOP. Its start also ends the open
        one, and waits until Redis has that request. It does nothing on the plain path, or after
        ``stop``."""
        if self.holds and self._loop_thread is not None:
            was_paused, self._paused = self._paused, paused
            if paused and not was_paused:
                self._brpop.interrupt()

    def _stop_fetching(self, lost: bool) -> None:
        """At a shutdown, this ends the open BRPOP, and pushes back what that has popped. After a
        lost connection, Redis may come back without the held messages, so they are written again.
        One whose body was dropped cannot be."""
        self._paused, self._is_shutting_down = True, not lost
        if lost:
            payloads = {tag: payload_of(message) for tag, message in self._held.items()}
            self._registry.lose_connection({tag: each for tag, each in payloads.items() if each})
        elif self.holds:
            self._brpop.end()
