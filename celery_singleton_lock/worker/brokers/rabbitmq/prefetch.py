"""Frees the prefetch slots of held messages on RabbitMQ, by asking the broker for more room.

RabbitMQ delivers no more than the prefetch count of unacknowledged messages, so held messages would
keep a worker from fetching others. That room is called the prefetch window.

No request here waits for its reply. Waiting reads the socket, which would deliver messages in the
middle of the caller's work, and under gevent or eventlet another greenlet is reading it already.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery.utils.quorum_queues import detect_quorum_queues
from kombu.common import PREFETCH_COUNT_MAX
from kombu.utils.text import version_string_as_tuple

from ...patches import kombu_amqp
from ...patches.worker_state import pool_size
from .holding_queues import SUFFIX

#: Seconds by which a small adjustment of the window is delayed, so that one request to the broker
#: covers the changes of many jobs.
_ADJUST_AFTER = 0.5

OnLoop = Callable[[Callable[[], None]], None]


def window_of(consumer: Any, on_loop: OnLoop) -> Window:
    """Makes the ``Window`` for a new connection. It decides as Celery's ``Tasks`` step has, whether
    the prefetch count applies to the channel or to each subscription."""
    app = consumer.app
    quorum = app.conf.worker_detect_quorum_queues and detect_quorum_queues(app, "amqp")[0]
    if quorum or consumer.connection.qos_semantics_matches_spec:
        return SubscriptionWindows(consumer, on_loop)
    return ChannelWindow(consumer, on_loop)


def _can_deny_global_prefetch(consumer: Any) -> bool:
    """Whether the server may ignore a request for one prefetch count for the whole channel, and
    silently apply the count to each subscription. RabbitMQ can be set to do that from 3.13 on, and
    does so by default from 4.3 on."""
    version = consumer.connection.connection.server_properties.get("version", "")
    return version_string_as_tuple(version)[:2] >= (3, 13) if version else False


@dataclass(slots=True)
class Subscription:
    """What AMQP calls a consumer. Its messages stay unacknowledged when it is cancelled."""

    queue: str
    #: The prefetch count at the subscription's start. 0 means no limit.
    prefetch_count: int
    unacknowledged: int = 0
    #: How many of the unacknowledged messages have freed their prefetch slots.
    without_slot: int = 0


class Window:
    """Counts one channel's unacknowledged messages, and starts and cancels its subscriptions.
    Ordinary tasks' messages are counted too, since they fill the same window."""

    #: Whether the prefetch count is requested for the channel, or for each subscription.
    _is_global: bool

    def __init__(self, consumer: Any, on_loop: OnLoop) -> None:
        self._consumer, self._on_loop = consumer, on_loop
        self._tasks, self._channel = consumer.task_consumer, consumer.task_consumer.channel
        self._errors = (OSError, *consumer.connection_errors)
        #: By consumer tag. A cancelled subscription stays here until the broker has confirmed the
        #: cancellation, since it can get deliveries until then.
        self._subscriptions: dict[str, Subscription] = {}
        #: The consumer tags whose cancellations the broker may not have confirmed yet.
        self._cancelling: set[str] = set()
        #: The subscription of each unacknowledged message, by the message's delivery tag.
        self._unacknowledged: dict[int, Subscription] = {}
        #: The delivery tags of the unacknowledged messages that have freed their prefetch slots.
        self._without_slot: set[int] = set()
        #: For each queue, how many of its unacknowledged messages take a prefetch slot.
        self._slots_taken: Counter[str] = Counter()
        #: How many of those slots belong to running jobs whose messages were replaced with copies.
        #: The broker no longer counts these, as it has had their acknowledgements.
        self._slots_of_copied = 0
        #: The queues whose subscriptions were cancelled, for a pause or for want of room.
        self._unsubscribed: set[str] = set()
        #: The prefetch count that was last sent to the broker.
        self._sent_count: int = consumer.initial_prefetch_count
        self._paused = self._closed = self._is_adjustment_planned = False

    def subscribed(self, consumer_tag: str, queue: str) -> None:
        """Notes a subscription that Celery or this class is about to start."""
        self._subscriptions[consumer_tag] = Subscription(queue, self._sent_count)

    def set_count(self, prefetch_count: int) -> None:
        """Celery calls this when it changes its prefetch count, in place of telling the broker."""
        raise NotImplementedError

    def delivered(self, tag: int, consumer_tag: str) -> None:
        """Counts a new delivery, of any task, against its subscription and its queue. It takes a
        prefetch slot until ``set_slot`` frees that."""
        subscription = self._unacknowledged[tag] = self._subscriptions[consumer_tag]
        subscription.unacknowledged += 1
        self._slots_taken[subscription.queue] += 1
        # If this message keeps its slot, the task queue's subscription has one too many.
        if subscription.queue.endswith(SUFFIX):
            self._adjust_later()

    def subscription_of(self, tag: int) -> Subscription:
        """The subscription that delivered this unacknowledged message, even if it has been
        cancelled since."""
        return self._unacknowledged[tag]

    def set_slot(self, tag: int, takes_slot: bool) -> None:
        """Sets whether the unacknowledged message with this delivery tag takes a prefetch slot."""
        if takes_slot == (tag in self._without_slot):
            self._count_slot(tag, takes_slot)
            self._adjust_with_task_queue(self._unacknowledged[tag].queue)
            if takes_slot:  # The room that was made for it is still open.
                self._adjust_later()

    def keep_slot(self, tag: int) -> Callable[[], None]:
        """Call it before the message of a running job is acknowledged for a copy. Any slot that it
        takes stays taken until the returned function is called. The worker would otherwise fetch
        a task that it has no pool slot for, and keep it from idle workers."""
        if tag in self._without_slot or tag not in self._unacknowledged:
            return lambda: None
        subscription = self._unacknowledged.pop(tag)
        subscription.unacknowledged -= 1
        self._slots_of_copied += 1
        self._adjust_all(exactly=True)

        def free_slot() -> None:
            """Call it once, when the job has left the pool."""
            self._slots_of_copied -= 1
            self._slots_taken[subscription.queue] -= 1
            self._adjust_all(exactly=True)

        return free_slot

    def acknowledged(self, tag: int) -> None:
        """Notes that the message with this delivery tag is being acknowledged or rejected, and
        adjusts its queue. A tag that is not counted, as after ``keep_slot``, is ignored."""
        if tag in self._without_slot:
            self._count_slot(tag, takes_slot=True)
        if subscription := self._unacknowledged.pop(tag, None):
            subscription.unacknowledged -= 1
            self._slots_taken[subscription.queue] -= 1
            self._adjust_with_task_queue(subscription.queue)

    def set_paused(self, paused: bool) -> None:
        """Cancels every subscription, except to ``auto_delete`` queues, or starts them again. It
        does not wait for RabbitMQ, so messages can still arrive: see ``is_cancelling``."""
        self._paused = paused
        self._adjust_all()

    def is_fetching(self, queue: str) -> bool:
        """Whether the worker means to take messages from the queue, even if its window is full."""
        is_consumed = kombu_amqp.declaration_of(self._tasks, queue) is not None
        return is_consumed and not (self._paused or self._closed)

    def close(self) -> None:
        """From now on ``adjust`` sends nothing. This cancels no subscription: pause first for
        that."""
        self._closed = True

    def is_cancelling(self) -> bool:
        """Whether the broker has yet to confirm a cancellation, so that messages may still come."""
        self._forget_cancelled()
        return bool(self._cancelling)

    def adjust(self, queue: str, exactly: bool = False) -> None:
        """Brings the broker up to date for this queue: it cancels the subscription during a pause,
        and otherwise resizes the window. Most calls have nothing to send. Without ``exactly``, a
        small difference is left to a later adjustment."""
        if self._closed or not kombu_amqp.declaration_of(self._tasks, queue):
            return
        with suppress(*self._errors):  # Celery's loop meets a broken connection too.
            if not self._paused:
                self._resize(queue, exactly)
            else:
                self._unsubscribe(queue)

    def _adjust_with_task_queue(self, queue: str) -> None:
        """Adjusts this queue, and also its task queue if it is a holding queue. The holding queue's
        messages use up the task queue's room."""
        self.adjust(queue)
        if queue.endswith(SUFFIX):
            self.adjust(queue.removesuffix(SUFFIX))

    def _resize(self, queue: str, exactly: bool) -> None:
        """Gives the queue the room that is due, while there is no pause. It also subscribes again
        after a pause."""
        raise NotImplementedError

    def _resubscribe(self, queue: str, exactly: bool) -> None:
        """Resizes the window where the prefetch count applies to each subscription. That of a
        running subscription cannot be changed, so it is replaced with one for the room that is due:
        if it is full, after a pause, and, with ``exactly``, if it has too much room."""
        consumer = self._consumer
        usual = min(consumer.initial_prefetch_count, PREFETCH_COUNT_MAX)
        # ``qos.value`` is the usual count, plus one for each message that waits for its countdown.
        taken = self._slots_taken[queue] + self._slots_taken[queue + SUFFIX]
        room = min(consumer.qos.value - taken, usual)
        has_excess_room = bool(exactly and usual) and self._room_in(queue) > max(room, 0)
        if not (has_excess_room or queue in self._unsubscribed or self._is_full(queue, usual)):
            return
        if not usual:  # Prefetching has no limit.
            self._subscribe(queue)
        elif room > 0 and (exactly or usual - room < pool_size(consumer)):
            count_for_celery = self._sent_count  # A subscription that Celery starts must get this.
            self._send_count(room)
            self._subscribe(queue)
            self._send_count(count_for_celery)
        elif room > 0:  # The worker has enough messages to keep its pool busy meanwhile.
            self._adjust_later()
        elif has_excess_room:
            self._unsubscribe(queue)

    def _room_in(self, queue: str) -> int:
        """How many more messages the broker would deliver to the queue's subscription."""
        current = self._subscriptions.get(kombu_amqp.consumer_tag_of(self._tasks, queue))
        return current.prefetch_count - current.unacknowledged if current else 0

    def _is_full(self, queue: str, usual: int) -> bool:
        """Whether the queue's subscription is full because of this library: it has messages that
        freed their slots, or was started with less than the ``usual`` prefetch count."""
        current = self._subscriptions.get(kombu_amqp.consumer_tag_of(self._tasks, queue))
        if not current or not 0 < current.prefetch_count <= current.unacknowledged:
            return False
        return bool(current.without_slot or current.prefetch_count < usual)

    def _count_slot(self, tag: int, takes_slot: bool) -> None:
        """Updates the counters for a message that has just taken or freed its prefetch slot."""
        subscription, change = self._unacknowledged[tag], 1 if takes_slot else -1
        (self._without_slot.remove if takes_slot else self._without_slot.add)(tag)
        subscription.without_slot -= change
        self._slots_taken[subscription.queue] += change

    def _adjust_all(self, exactly: bool = False) -> None:
        """Calls ``adjust`` for each queue that the worker consumes, the holding queues too."""
        for queue in self._tasks.queues:
            self.adjust(queue.name, exactly)

    def _adjust_later(self) -> None:
        """Has every queue adjusted exactly, ``_ADJUST_AFTER`` seconds from the first such call."""
        if not self._is_adjustment_planned:
            self._is_adjustment_planned = True
            self._consumer.timer.call_after(
                _ADJUST_AFTER, self._on_loop, (self._adjust_as_planned,)
            )

    def _adjust_as_planned(self) -> None:
        """The timer of ``_adjust_later`` calls this, by way of ``Broker._on_loop``."""
        self._is_adjustment_planned = False
        self._adjust_all(exactly=True)

    def _send_count(self, count: int) -> None:
        """Sends the prefetch count unless it was the last one sent. Where it applies to each
        subscription, only those that start later get it."""
        if count != self._sent_count:
            self._sent_count = count
            kombu_amqp.send_prefetch_count(self._channel, count, self._is_global)

    def _subscribe(self, queue: str) -> None:
        """Starts a new subscription to the queue, and then cancels the old one, if any. In the
        other order, RabbitMQ would delete an ``auto_delete`` queue in between."""
        self._unsubscribed.discard(queue)
        old = kombu_amqp.forget_subscription(self._tasks, queue)
        kombu_amqp.send_subscribe(self._tasks, queue)
        if old:
            self._cancel(old)

    def _unsubscribe(self, queue: str) -> None:
        """Cancels the queue's subscription, for a pause or for want of room, and notes that
        ``_resize`` is to start it again. Its messages stay unacknowledged."""
        declared = kombu_amqp.declaration_of(self._tasks, queue)
        if declared and declared.auto_delete:
            return  # RabbitMQ would delete the queue with its last subscription.
        if tag := kombu_amqp.forget_subscription(self._tasks, queue):
            self._unsubscribed.add(queue)
            self._cancel(tag)

    def _cancel(self, consumer_tag: str) -> None:
        """Asks RabbitMQ to end a subscription, which can deliver until that is confirmed."""
        self._forget_cancelled()
        self._cancelling.add(consumer_tag)
        kombu_amqp.send_cancel(self._channel, consumer_tag)

    def _forget_cancelled(self) -> None:
        """Drops the subscriptions whose cancellations the broker has confirmed."""
        for tag in list(self._cancelling):
            if not kombu_amqp.is_subscribed(self._channel, tag):
                self._cancelling.remove(tag)
                self._subscriptions.pop(tag, None)


class ChannelWindow(Window):
    """The channel has one prefetch count, which can be changed at any time."""

    _is_global = True

    def __init__(self, consumer: Any, on_loop: OnLoop) -> None:
        super().__init__(consumer, on_loop)
        self._may_be_denied = _can_deny_global_prefetch(consumer)

    def set_count(self, prefetch_count: int) -> None:
        """Ignores the argument, and sends ``_target_count``. That starts from Celery's own
        ``qos.value``, and allows for the held messages."""
        self._on_loop(lambda: self._send_count(self._target_count()))

    def _target_count(self) -> int:
        """The count to send, where 0 means no limit."""
        is_limited = 0 < self._consumer.qos.value <= PREFETCH_COUNT_MAX
        return min(max(self._size(), 1), int(PREFETCH_COUNT_MAX)) if is_limited else 0

    def _size(self) -> int:
        """How many unacknowledged messages the broker may count before the window is full: Celery's
        count, plus the messages that have freed their slots, less the slots of ``keep_slot``. It
        can be 0 or less."""
        return int(self._consumer.qos.value) + len(self._without_slot) - self._slots_of_copied

    def _resize(self, queue: str, exactly: bool) -> None:
        """Raises the channel's count once the window is full. It lowers it at once if ``exactly``
        or if it is too high by more than the pool's size, and else later."""
        target = self._target_count()
        if target and self._size() < 1:  # No count can say that, since 0 means no limit.
            self._unsubscribe(queue)
            return
        excess = self._sent_count - target
        if excess < 0:  # The count is too low, which matters only once the window is full.
            if len(self._unacknowledged) >= self._sent_count:
                self._send_count(target)
        elif exactly or excess > pool_size(self._consumer):
            self._send_count(target)
        elif excess:  # A job has ended, and the next will probably need the room that it leaves.
            self._adjust_later()
        # The server may be applying the count to each subscription, and does not say so. If it is
        # not, a new subscription does no harm.
        if self._may_be_denied:
            self._resubscribe(queue, exactly)
        elif queue in self._unsubscribed:
            self._subscribe(queue)


class SubscriptionWindows(Window):
    """Each subscription has a prefetch count of its own, which is fixed when it starts."""

    _is_global = False

    def set_count(self, prefetch_count: int) -> None:
        """Sends Celery's count as it is. No running subscription is changed by that."""
        self._on_loop(lambda: self._send_count(prefetch_count))

    def _resize(self, queue: str, exactly: bool) -> None:
        """The only way to change the room here is a new subscription."""
        self._resubscribe(queue, exactly)
