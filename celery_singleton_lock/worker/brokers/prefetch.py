"""Keeps the messages that are set aside from filling RabbitMQ's prefetch window.

No request here waits for its reply. Waiting reads the socket, which would deliver messages in the
middle of the caller's work, and under gevent or eventlet another greenlet is reading it already.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from amqp import spec
from celery.utils.quorum_queues import detect_quorum_queues
from kombu.common import PREFETCH_COUNT_MAX
from kombu.utils.text import version_string_as_tuple

from ..patches.worker_state import pool_size

#: Seconds by which a correction is put off if the pool has enough to do. One then serves many jobs.
_LEISURE = 0.5

OnLoop = Callable[[Callable[[], None]], None]


def window_of(consumer: Any, on_loop: OnLoop) -> Window:
    """The kind of window that Celery's ``Tasks`` step has asked for."""
    app = consumer.app
    quorum = app.conf.worker_detect_quorum_queues and detect_quorum_queues(app, "amqp")[0]
    if quorum or consumer.connection.qos_semantics_matches_spec:
        return ConsumerWindows(consumer, on_loop)
    return ChannelWindow(consumer, on_loop)


def _can_deny_global_prefetch(consumer: Any) -> bool:
    """From 3.13 on RabbitMQ can be told to, and from 4.3 on it does by default. It then applies the
    count to each subscription, and tells the client nothing."""
    version = consumer.connection.connection.server_properties.get("version", "")
    return version_string_as_tuple(version)[:2] >= (3, 13) if version else False


@dataclass(slots=True)
class Subscription:
    """What AMQP calls a consumer. Its messages stay unacknowledged when it is cancelled."""

    queue: str
    size: int
    unacknowledged: int = 0
    aside: int = 0


class Window:
    """Counts one channel's unacknowledged messages, and starts and cancels its subscriptions."""

    _is_global: bool

    def __init__(self, consumer: Any, on_loop: OnLoop) -> None:
        self._consumer, self._on_loop = consumer, on_loop
        self._tasks, self._channel = consumer.task_consumer, consumer.task_consumer.channel
        self._errors = (OSError, *consumer.connection_errors)
        #: By consumer tag. Deliveries can follow a cancellation until the broker has confirmed it.
        self._subscriptions: dict[str, Subscription] = {}
        self._cancelling: set[str] = set()
        #: By delivery tag.
        self._unacknowledged: dict[int, Subscription] = {}
        self._aside: set[int] = set()
        #: For each queue, its unacknowledged messages that are not set aside.
        self._busy: Counter[str] = Counter()
        #: The queues whose subscriptions a pause has cancelled.
        self._unsubscribed: set[str] = set()
        #: The prefetch count that the broker was last told.
        self._told: int = consumer.initial_prefetch_count
        self._paused = self._closed = self._correction_due = False
        self._basic_consume, self._channel.basic_consume = self._channel.basic_consume, self._note
        consumer.qos.callback = self._celery_sets

    def delivered(self, tag: int, consumer_tag: str) -> None:
        subscription = self._unacknowledged[tag] = self._subscriptions[consumer_tag]
        subscription.unacknowledged += 1
        self._busy[subscription.queue] += 1

    def subscription_of(self, tag: int) -> Subscription:
        return self._unacknowledged[tag]

    def move(self, tag: int, aside: bool) -> None:
        if aside != (tag in self._aside):
            self._count(tag, aside)
            self.adjust(self._unacknowledged[tag].queue)

    def settled(self, tag: int) -> None:
        if tag in self._aside:
            self._count(tag, aside=False)
        if subscription := self._unacknowledged.pop(tag, None):
            subscription.unacknowledged -= 1
            self._busy[subscription.queue] -= 1
            self.adjust(subscription.queue)

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._adjust_all()

    def is_fetching(self, queue: str) -> bool:
        return not (self._paused or self._closed) and queue in self._tasks._queues

    def close(self) -> None:
        self._closed = True

    def is_cancelling(self) -> bool:
        for tag in self._cancelling - self._channel.callbacks.keys():
            self._cancelling.remove(tag)
            self._subscriptions.pop(tag, None)
        return bool(self._cancelling)

    def adjust(self, queue: str, exactly: bool = False) -> None:
        """Tells the broker whatever it needs to know, which is mostly nothing."""
        if self._closed or not (declared := self._tasks._queues.get(queue)):
            return
        with suppress(*self._errors):  # The loop will find the connection broken.
            if not self._paused:
                self._resize(queue, exactly)
            elif not declared.auto_delete and (tag := self._tasks._active_tags.pop(queue, None)):
                self._unsubscribed.add(queue)
                self._cancel(tag)

    def _resize(self, queue: str, exactly: bool) -> None:
        raise NotImplementedError

    def _celery_sets(self, prefetch_count: int) -> None:
        raise NotImplementedError

    def _renew_if_full(self, queue: str, exactly: bool) -> None:
        """Where the count applies to each subscription, more room takes a new subscription."""
        consumer = self._consumer
        usual = min(consumer.initial_prefetch_count, PREFETCH_COUNT_MAX)
        if not (queue in self._unsubscribed or self._is_full(queue, usual)):
            return
        # Celery's count also has one for each message that waits for its countdown.
        room = min(consumer.qos.value - self._busy[queue], usual)
        if not usual:
            self._subscribe(queue)
        elif room > 0 and (exactly or usual - room < pool_size(consumer)):
            told = self._told
            self._tell(room)
            self._subscribe(queue)
            self._tell(told)  # for the subscriptions that Celery starts
        elif room > 0:
            self._correct_later()

    def _is_full(self, queue: str, usual: int) -> bool:
        """Whether its subscription is full, and would not be in plain Celery."""
        current = self._subscriptions.get(self._tasks._active_tags.get(queue))
        if not current or not 0 < current.size <= current.unacknowledged:
            return False
        return bool(current.aside or current.size < usual)

    def _count(self, tag: int, aside: bool) -> None:
        subscription, change = self._unacknowledged[tag], 1 if aside else -1
        (self._aside.add if aside else self._aside.remove)(tag)
        subscription.aside += change
        self._busy[subscription.queue] -= change

    def _adjust_all(self, exactly: bool = False) -> None:
        for queue in self._tasks.queues:
            self.adjust(queue.name, exactly)

    def _correct_later(self) -> None:
        if not self._correction_due:
            self._correction_due = True
            self._consumer.timer.call_after(_LEISURE, self._on_loop, (self._correct,))

    def _correct(self) -> None:
        self._correction_due = False
        self._adjust_all(exactly=True)

    def _note(self, *args: Any, **options: Any) -> Any:
        if tag := options.get("consumer_tag"):
            self._subscriptions[tag] = Subscription(options.get("queue", ""), self._told)
        return self._basic_consume(*args, **options)

    def _tell(self, count: int) -> None:
        if count != self._told:
            self._told = count
            self._channel.send_method(spec.Basic.Qos, "lBb", (0, count, self._is_global))

    def _subscribe(self, queue: str) -> None:
        """Replaces the queue's subscription. The new one comes first, for ``auto_delete``."""
        self._unsubscribed.discard(queue)
        tasks = self._tasks
        old = tasks._active_tags.pop(queue, None)
        tasks._basic_consume(tasks._queues[queue], no_ack=tasks.no_ack, nowait=True)
        if old:
            self._cancel(old)

    def _cancel(self, tag: str) -> None:
        self.is_cancelling()  # forgets those that are confirmed
        self._cancelling.add(tag)
        self._channel.send_method(spec.Basic.Cancel, "sb", (tag, False))


class ChannelWindow(Window):
    """One prefetch count for the channel, which can change at any time."""

    _is_global = True

    def __init__(self, consumer: Any, on_loop: OnLoop) -> None:
        super().__init__(consumer, on_loop)
        self._may_be_denied = _can_deny_global_prefetch(consumer)

    def _wanted(self) -> int:
        count: int = self._consumer.qos.value
        unlimited = not 0 < count <= PREFETCH_COUNT_MAX
        return 0 if unlimited else min(count + len(self._aside), int(PREFETCH_COUNT_MAX))

    def _celery_sets(self, prefetch_count: int) -> None:
        self._on_loop(lambda: self._tell(self._wanted()))

    def _resize(self, queue: str, exactly: bool) -> None:
        wanted = self._wanted()
        excess = self._told - wanted
        if excess < 0:
            if len(self._unacknowledged) >= self._told:
                self._tell(wanted)
        elif exactly or excess > pool_size(self._consumer):
            self._tell(wanted)
        elif excess:  # A job has ended, and the next will probably need its room.
            self._correct_later()
        if self._may_be_denied:  # Where the count is global after all, this does no harm.
            self._renew_if_full(queue, exactly)
        elif queue in self._unsubscribed:
            self._subscribe(queue)


class ConsumerWindows(Window):
    """A prefetch count for each subscription, fixed at its start. More room takes a new one."""

    _is_global = False

    def _celery_sets(self, prefetch_count: int) -> None:
        self._on_loop(lambda: self._tell(prefetch_count))

    def _resize(self, queue: str, exactly: bool) -> None:
        self._renew_if_full(queue, exactly)
