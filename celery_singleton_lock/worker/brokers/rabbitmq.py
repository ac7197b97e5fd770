"""RabbitMQ, which itself requeues what a closed connection held.

A requeued message can be dropped by its queue's limits. So a message that a worker holds for long,
or gives back, is replaced with a copy in the queue's holding queue: see ``holding_queues.py``.
"""

from __future__ import annotations

import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import amqp
import kombu
from amqp import RecoverableConnectionError, spec

from ...runtime import report, threads
from . import moved
from .base import Broker, ChannelProxy, Covers, Ending, Message
from .copies import Copy
from .holding_queues import RETURN_AFTER, HoldingQueues, declared_ttl
from .prefetch import Window, window_of
from .publisher import AmqpPublisher

#: Seconds for which a message of a task queue is held. A policy's TTL is rarely shorter.
_FIRST_HOLD = 5.0
#: Seconds for which any other is held. A message can be held twice before it gets a new age, and
#: ``consumer_timeout``, which no client can read, is 30 minutes by default and was 15 once.
_LONGEST_HOLD = RETURN_AFTER / 3
#: A hold takes at most this part of a TTL or a timeout that is known.
_PART_OF_A_LIMIT = 1 / 3
#: The TTL that is assumed of a message with ``expires``. A job that has started in time must not be
#: dropped when it is requeued, however soon that is, so its message is copied at once.
_ABOUT_TO_EXPIRE = 0.1
_TIMED_OUT = re.compile(r"timed out\W+Timeout (?:value )?used: (\d+) ms")

#: A classic queue takes a time to requeue a message that grows with those requeued before it,
#: unless they come in one transaction: 50,000 take many minutes. This many still take no time.
_MANY = 100

#: Seconds for which a worker that is shutting down waits for a reply of the broker.
_TIMEOUT = 2
#: Seconds before a message whose copy has failed is shown to Celery again.
_DELIVER_AGAIN = 1
#: Seconds between the warnings that a queue may drop messages.
_WARN_EVERY = 10


@dataclass(slots=True)
class _Hold:
    """What is known of a held message, also once its body has been dropped."""

    is_from_holding_queue: bool
    #: Whether it has been requeued, and so may be near the end of the holding queue's own TTL.
    is_old: bool
    #: Whether its task has requeued it. From then on its deliveries count in the task queue.
    is_counted: bool
    #: The shortest TTL that it is known to have, in seconds.
    ttl: float | None
    has_waited: bool = False
    #: Whether it is to be requeued, where it would otherwise be given back as a copy.
    keeps_its_place: bool = False


class RabbitBroker(Broker):
    holds = True
    _publisher_class = AmqpPublisher

    def __init__(self, consumer: Any, covers: Covers) -> None:
        super().__init__(consumer, covers)
        self._errors = (OSError, *consumer.connection_errors, *consumer.channel_errors)
        self._holding_queues = HoldingQueues(consumer)
        self._longest_hold = _LONGEST_HOLD
        #: By delivery tag.
        self._holds: dict[int, _Hold] = {}
        #: By the consumer tag in the request, what to call when the broker has answered it.
        self._confirmations: dict[str, Callable[[], None]] = {}
        self._window: Window
        self._reject: Callable[..., Any]
        self._closed = threading.Event()
        #: Whether the channel needs a commit after each request. That cannot be undone.
        self._in_transactions = False
        self._warned_at: dict[str, float] = {}
        self._received_once = moved.ReceivedOnce(consumer.hostname)
        logging.getLogger("celery.worker.strategy").addFilter(self._received_once)
        moved.exempt_from_rate_limits(consumer)

    @classmethod
    def unsupported(cls, consumer: Any) -> str | None:
        private_names = (
            (consumer, "_limit_task _limit_post_eta"),
            (kombu.Consumer(None), "_active_tags _basic_consume _queues _receive_callback"),
            (amqp.Channel(amqp.Connection()), "_callbacks _confirm_selected"),
        )
        for owner, names in private_names:
            for name in names.split():
                if not hasattr(owner, name):
                    return f"{type(owner).__module__}.{type(owner).__name__} has no {name}"
        return None

    # The connection

    def _connected(self) -> None:
        channel = self._channel
        self._holding_queues.add()
        self._window = window = window_of(self._consumer, self._on_loop)
        self._reject = channel.basic_reject
        channel.basic_ack = partial(self._settle, window, channel.basic_ack)
        channel.basic_reject = partial(self._settle, window, channel.basic_reject)
        for method, listener in (
            (spec.Channel.Close, self._channel_closed),
            (spec.Basic.CancelOk, self._cancelled),
        ):
            channel._callbacks[method] = partial(listener, channel._callbacks[method])

    def _channel_closed(
        self, on_close: Callable[..., None], code: int, text: str, *more: Any
    ) -> None:
        """Celery exits if a message outlasts ``consumer_timeout``. One that only this library has
        kept so long must cost no more than the connection, and only once."""
        if self._held and (timeout := _TIMED_OUT.search(text)):
            self._longest_hold = min(self._longest_hold, int(timeout[1]) / 1000 * _PART_OF_A_LIMIT)
            raise RecoverableConnectionError(text)
        on_close(code, text, *more)

    def _show_life(self) -> None:
        with suppress(*self._errors):
            if (connection := self._channel.connection) and connection.heartbeat:
                connection.send_heartbeat()
                connection.last_heartbeat_received = time.monotonic()  # Nobody is reading them.

    def _set_paused(self, paused: bool) -> None:
        if self._loop_thread is not None:
            self._window.set_paused(paused)

    def _stop_fetching(self, lost: bool) -> None:
        connection = self._channel.connection
        if lost or not connection:
            self._window.close()
            self._confirmations.clear()
            for message in list(self._held.values()):
                self._forget(message)
            self._holds.clear()
            return
        self._window.set_paused(True)
        self._window.close()
        with suppress(*self._errors):
            while self._window.is_cancelling():
                connection.drain_events(timeout=_TIMEOUT)
        if self._consumer.hub and connection.heartbeat:
            threads.start(partial(self._stay_connected, connection), "broker heartbeat")

    def _stay_connected(self, connection: Any) -> None:
        """Celery's heartbeats can end with its loop, and RabbitMQ would requeue what runs."""
        with suppress(*self._errors):
            while not self._closed.wait(connection.heartbeat / 2):
                with self._mutex:
                    connection.send_heartbeat()

    def close(self) -> None:
        super().close()
        with self._mutex, suppress(*self._errors):
            self._closed.set()
            if self._in_transactions:  # Replies to commits would otherwise reach a closing channel.
                self._confirm(lambda: None)
            while self._confirmations and (connection := self._channel.connection):
                connection.drain_events(timeout=_TIMEOUT)
        logging.getLogger("celery.worker.strategy").removeFilter(self._received_once)

    # Deliveries

    def _deliver(self, to_celery: Callable[..., Any], queue: str, acks: bool, raw: Any) -> None:
        if acks:
            with self._mutex:
                self._window.delivered(raw.delivery_tag, raw.delivery_info["consumer_tag"])
        super()._deliver(partial(self._show_to_celery, to_celery), queue, acks, raw)
        with self._mutex:
            self._window.adjust(queue)

    def _show_to_celery(self, to_celery: Callable[..., Any], message: Message) -> None:
        self._received_once.expect(message)
        to_celery(message)

    def _arrived(self, message: Message, queue: str, wanted: bool) -> bool:
        task_queue = message.singleton_queue = self._holding_queues.task_queue_of(queue)
        is_old = message.delivery_info["redelivered"]
        asked = moved.restore(message)
        if asked == "reject":
            self._channel.basic_reject(message.delivery_tag, requeue=False)
            return False
        if wanted:
            self._hold(message)
            is_counted, ttl = asked == "requeue", self._known_ttl(message)
            self._holds[message.delivery_tag] = _Hold(queue != task_queue, is_old, is_counted, ttl)
        return True

    def _known_ttl(self, message: Message) -> float | None:
        """A timeout for acknowledgements counts as one, since it too limits a hold."""
        if message.properties.get("expiration"):
            return _ABOUT_TO_EXPIRE
        if not (queue := self._consumer.task_consumer._queues.get(message.singleton_queue)):
            return None
        timeout = (queue.queue_arguments or {}).get("x-consumer-timeout", 0) / 1000
        return min(filter(None, (declared_ttl(queue), timeout)), default=None)

    # Holds

    def _hold_of(self, message: Message) -> _Hold | None:
        return self._holds.get(message.delivery_tag) if self.has(message) else None

    def may_hold_until(self, message: Message, arrived_at: float) -> float:
        if not (hold := self._hold_of(message)):
            return math.inf
        until = arrived_at + self._seconds_to_hold(message, hold)
        # While no copy can be published, as in an alarm, a message is safest where it is.
        return until if self._publisher.is_working else max(until, time.monotonic() + _FIRST_HOLD)

    def _seconds_to_hold(self, message: Message, hold: _Hold) -> float:
        if hold.is_from_holding_queue:
            return self._longest_hold
        can_move = self._holding_queues.of(message.singleton_queue) and not hold.is_counted
        longest = min(_FIRST_HOLD, self._longest_hold) if can_move else self._longest_hold
        return min(longest, hold.ttl * _PART_OF_A_LIMIT) if hold.ttl else longest

    def can_drop_body(self, message: Message) -> bool:
        hold = self._hold_of(message)
        if not (hold and (self._publisher.is_working or hold.ttl)):  # Memory comes first.
            return True
        if hold.is_from_holding_queue:
            return not (hold.is_old and self._publisher.is_working)
        return not self._needs_a_copy(message, hold)

    def _needs_a_copy(self, message: Message, hold: _Hold) -> bool:
        """Whether a copy is the safer way to give it back. Without a holding queue, a copy goes to
        the back of the task queue, which only a TTL makes worthwhile."""
        return bool(self._holding_queues.of(message.singleton_queue) or hold.ttl)

    def _move(self, message: Message, aside: bool) -> None:
        self._holds[message.delivery_tag].has_waited |= aside
        self._window.move(message.delivery_tag, aside)

    # The ends of holds

    def _ended(self, messages: list[Message], ending: Ending) -> None:
        requeued = []
        with suppress(*self._errors):  # The loop will find the connection broken.
            for message in messages:
                hold = self._holds.pop(message.delivery_tag)
                if ending == "acknowledge":
                    self._channel.basic_ack(message.delivery_tag)
                elif ending != "give_back":
                    self._reject_for_task(message, hold, ending)
                elif self._goes_back_as_a_copy(message, hold):
                    copy = self._copy_of(message, {}, 0, is_running=False)
                    self._leave_as(copy, message, partial(self._keep, message, hold))
                else:
                    requeued.append(message)
                    if hold.has_waited and not hold.is_from_holding_queue:
                        self._warn_of_requeue(message)
            self._requeue(requeued)

    def send_to_back(self, messages: Iterable[Message]) -> None:
        """A requeue puts a message where it was in the holding queue, ahead of every new copy."""

        def requeue_or_copy(messages: list[Message]) -> None:
            for hold in filter(None, map(self._hold_of, messages)):
                hold.keeps_its_place = hold.is_from_holding_queue
            self._end(messages, "give_back")

        self._on_loop(partial(requeue_or_copy, list(messages)))

    def _goes_back_as_a_copy(self, message: Message, hold: _Hold) -> bool:
        """At a shutdown, one that was only fetched ahead is requeued, as in plain Celery."""
        if message.headers is None or hold.keeps_its_place:
            return False
        if self._loop_thread is None and (hold.is_from_holding_queue or not hold.has_waited):
            return False
        return self._needs_a_copy(message, hold)

    def _copy_of(
        self,
        message: Message,
        headers: Mapping[str, Any],
        countdown: float,
        *,
        is_running: bool = True,
    ) -> Copy:
        queue = self._holding_queues.of(message.singleton_queue) or message.singleton_queue
        header = moved.header_for(message, self._consumer.hostname, is_running=is_running)
        return Copy.of(message, queue, {**headers, **header}, countdown)

    def _leave_as(self, copy: Copy, message: Message, otherwise: Callable[[], None]) -> None:
        """Acknowledges a message whose hold has ended, once its copy is confirmed."""
        channel, window = self._channel, self._window

        def conclude(is_confirmed: bool) -> None:
            if window is self._window and channel.connection:  # Else it has been requeued.
                with suppress(*self._errors):
                    channel.basic_ack(message.delivery_tag) if is_confirmed else otherwise()

        window.move(message.delivery_tag, aside=True)
        self._publish(copy, conclude)

    def _keep(self, message: Message, hold: _Hold) -> None:
        """Its copy has failed. A requeue could lose it, so this worker takes it up again."""
        if not self._window.is_fetching(message.singleton_queue):
            if not hold.is_from_holding_queue:
                self._warn_of_requeue(message)
            self._requeue([message])
            return
        self._hold(message)
        self._holds[message.delivery_tag] = hold
        message.delivery_info["redelivered"] = True
        message.singleton_moved = {"worker": self._consumer.hostname}
        self._consumer.timer.call_after(_DELIVER_AGAIN, self._deliver_again, (message,))

    def _warn_of_requeue(self, message: Message) -> None:
        text = (
            "Jobs that have waited go back to the queue %r, as its holding queue cannot be used. "
            "A TTL, a length limit or a delivery limit there may drop them."
        )
        queue, now = message.singleton_queue, time.monotonic()
        if now > self._warned_at.get(queue, -math.inf) + _WARN_EVERY:
            self._warned_at[queue] = now
            report.log(logging.WARNING, "requeued", text, queue)

    def _deliver_again(self, message: Message) -> None:
        if self.has(message):
            self.take_up(message)
            self._show_to_celery(self._consumer.task_consumer._receive_callback, message)

    def _requeue(self, messages: list[Message]) -> None:
        # Transactions are for a shutdown only, when nothing else will be published on the channel.
        if len(messages) <= _MANY or self._loop_thread or self._channel._confirm_selected:
            for message in messages:
                self._channel.basic_reject(message.delivery_tag, requeue=True)
            return
        self._in_transactions = True
        self._channel.send_method(spec.Tx.Select)
        latest: dict[str, object] = {}
        for message in messages:
            # RabbitMQ takes a transaction's subscriptions in an order of its own.
            source = self._window.subscription_of(message.delivery_tag)
            if latest.get(source.queue, source) is not source:
                self._channel.send_method(spec.Tx.Commit)
            latest[source.queue] = source
            self._reject(message.delivery_tag, requeue=True)
        self._channel.send_method(spec.Tx.Commit)

    def _settle(
        self, window: Window, send: Callable[..., Any], tag: int, *args: Any, **options: Any
    ) -> None:
        """Every acknowledgement and rejection on the channel, also of messages that aren't held."""
        with self._mutex:
            window.settled(tag)
            send(tag, *args, **options)
            if self._in_transactions:
                self._channel.send_method(spec.Tx.Commit)

    # A task's own rejections. Only the task queue knows their limit and its dead-letter exchange.

    def _reject_for_task(self, message: Message, hold: _Hold, asked: moved.Asked) -> None:
        reject = partial(self._channel.basic_reject, message.delivery_tag, asked == "requeue")
        if hold.is_from_holding_queue and message.headers is not None:
            self._leave_as(self._for_task_queue(message, asked), message, reject)
        else:
            reject()

    def _acknowledge_copied(self, message: Message) -> None:
        """Its job runs on. Should that ask for a requeue, the copy serves as one."""

        def dead_letter(tag: int, ending: Ending) -> None:
            if ending == "reject":
                self._publisher.publish(
                    self._for_task_queue(message, "reject"), lambda outcome: None
                )

        if self.has(message):
            self._acknowledge(message)
            message.channel = ChannelProxy(dead_letter)

    def _for_task_queue(self, message: Message, asked: moved.Asked) -> Copy:
        header = moved.header_for(message, self._consumer.hostname, asked=asked)
        return Copy.of(message, message.singleton_queue, header)

    # Confirmed acknowledgements

    def _confirm(self, then: Callable[[], None]) -> None:
        """AMQP has no reply to an acknowledgement, but a channel handles its requests in order.
        Cancelling a subscription that does not exist has a reply, and no other effect."""
        tag = f"singleton.{uuid.uuid4().hex}"
        with suppress(*self._errors):
            self._channel.send_method(spec.Basic.Cancel, "sb", (tag, False))
            self._confirmations[tag] = then

    def _cancelled(self, on_cancel_ok: Callable[[str], None], tag: str) -> None:
        on_cancel_ok(tag)
        if then := self._confirmations.pop(tag, None):
            then()
