"""The ``Broker`` for RabbitMQ, which itself requeues the messages of a closed connection.

A requeued message can be dropped by its queue's limits. So a message that a worker holds for long,
or gives back, is mostly replaced with a copy in the queue's holding queue: see
``holding_queues.py``. ``_goes_back_as_a_copy`` has the exceptions.
"""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from amqp import RecoverableConnectionError

from ....runtime import report
from ...patches import kombu_amqp, kombu_messages, rate_limits
from ...patches.kombu_messages import AckReceiver, KombuMessage
from ..base import Broker, Ending, ShouldHold
from ..copies import MessageCopy
from . import holds, moved
from .acknowledgements import Acknowledgements
from .heartbeats import Heartbeats
from .holding_queues import HoldingQueues
from .holds import Hold, HoldTimes
from .prefetch import Window, window_of
from .publisher import AmqpPublisher

#: Seconds for which a worker that is shutting down waits for each reply of the broker.
_TIMEOUT = 2
#: Seconds after which a message that could not be given back is passed to Celery again.
_DELIVER_AGAIN = 1
#: Seconds between the warnings that one queue may drop requeued messages.
_WARN_EVERY = 10


@dataclass(slots=True)
class _CopiedJob:
    """A running job whose message has been replaced with a copy, or is about to be."""

    #: Once the original has been acknowledged, frees the prefetch slot that the job has kept.
    free_slot: Callable[[], None] | None = None
    #: Its copy, if this worker has that and is keeping it: see ``_job_to_keep_copy_for``.
    copy: KombuMessage | None = None


class RabbitBroker(Broker):
    """``Broker`` says what each overridden method is for. Here a hold ends with its connection."""

    holds = True
    _publisher_class = AmqpPublisher

    def __init__(self, consumer: Any, should_hold: ShouldHold) -> None:
        super().__init__(consumer, should_hold)
        #: What a broken connection raises. These errors are suppressed here, because Celery's loop
        #: meets the broken connection too, and reconnects.
        self._errors = (OSError, *consumer.connection_errors, *consumer.channel_errors)
        self._holding_queues = HoldingQueues(consumer)
        self._hold_times = HoldTimes()
        #: One for each held message, by its delivery tag. It must have the same keys as ``_held``.
        self._holds: dict[int, Hold] = {}
        #: The jobs that are running here and whose messages were replaced with copies. Each has a
        #: random name, which its original and its copy both carry, as two jobs can share a task id.
        self._copied_jobs: dict[str, _CopiedJob] = {}
        self._heartbeats = Heartbeats(self._mutex, self._errors)
        # These two are made anew for each connection.
        self._window: Window
        self._acks: Acknowledgements
        #: For each queue, when ``_warn_of_requeue`` last logged its warning.
        self._warned_at: dict[str, float] = {}
        self._received_filter = moved.ReceivedLogFilter(consumer.hostname)
        self._received_filter.install()
        self._apply(rate_limits.exempt_from_rate_limits, consumer, moved.was_moved)
        on_cancel = self._holding_queues.after_cancel
        self._apply(kombu_amqp.after_queues_change, consumer, self._queue_added, on_cancel)

    # The connection

    def _connected(self) -> None:
        """Makes the new channel's ``Window`` and ``Acknowledgements``, patches the channel, and
        declares the holding queues. A patch that fails puts the worker on the plain path."""
        consumer, channel = self._consumer, self._channel
        self._window = window = window_of(consumer, self._on_loop)
        self._acks = acks = Acknowledgements(channel, window, self._mutex)
        self._apply(kombu_amqp.intercept_prefetch, consumer, window.subscribed, window.set_count)
        self._apply(kombu_amqp.intercept_acks, channel, acks.send)
        self._apply(kombu_amqp.listen_to_broker, channel, self._channel_closed, acks.on_cancel_ok)
        # This raises if the connection is lost, and ``stop`` then needs all of the above.
        self._add_holding_queues()

    def _add_holding_queues(self) -> None:
        """Declares the holding queues that the consumer lacks. They are on the server that it reads
        from, so if there is any, copies are published there too."""
        self._holding_queues.add_to_consumer()
        self._publisher.uses_read_url = self._holding_queues.has_any()

    def _queue_added(self) -> None:
        """Consumes the holding queue of a queue that ``celery control add_consumer`` has added."""
        self._add_holding_queues()
        self._consumer.task_consumer.consume()

    def _channel_closed(self, reason: str) -> None:
        """Celery exits if RabbitMQ closes the channel for its ``consumer_timeout``. While messages
        are held, the library may be the cause. So this raises an error at which Celery only
        reconnects, and later holds are made short enough."""
        if self._held and self._hold_times.learn_timeout_from(reason):
            raise RecoverableConnectionError(reason)

    def _send_heartbeat(self) -> None:
        self._heartbeats.send_one(self._channel.connection)

    def _set_paused(self, paused: bool) -> None:
        """A pause cancels the subscriptions, and its end starts new ones. Held messages stay held.
        It does nothing on the plain path, or after ``stop``."""
        if self.holds and self._loop_thread is not None:
            self._window.set_paused(paused)

    def _stop_fetching(self, lost: bool) -> None:
        """After a lost connection, this forgets every held message, even a running job's. At a
        shutdown it cancels the subscriptions, and reads the connection until RabbitMQ has confirmed
        that, or is silent for ``_TIMEOUT``. If Celery's event loop was sending the heartbeats, a
        thread then sends them while the pool drains."""
        connection = self._channel.connection
        if lost or not connection:  # RabbitMQ itself requeues every message that was held.
            self._window.close()
            self._acks.lose_connection()
            for message in list(self._held.values()):
                self._forget(message)
            self._holds.clear()
            return
        self._window.set_paused(True)
        self._window.close()
        with suppress(*self._errors):
            while self._window.is_cancelling():
                connection.drain_events(timeout=_TIMEOUT)
        if self._consumer.hub:
            self._heartbeats.send_until_closed(connection)

    def _confirm(self, then: Callable[[], None]) -> None:
        with suppress(*self._errors):
            self._acks.confirm(then)

    def close(self) -> None:
        """After ``Broker.close``, this ends the heartbeats of the drain, and reads RabbitMQ's last
        confirmations, so that those messages' markers can be deleted."""
        super().close()
        with self._mutex, suppress(*self._errors):
            self._heartbeats.close()
            if self._channel:  # A worker can end before it has ever connected.
                self._acks.wait_for_replies(_TIMEOUT)
        self._received_filter.remove()

    # Deliveries

    def _deliver(self, to_celery: Callable[..., Any], queue: str, acks: bool, raw: Any) -> None:
        """Also counts the delivery in the prefetch window, an ordinary task's too. Afterwards it
        adjusts the window, which that delivery may have filled."""
        if acks and self.holds:
            with self._mutex:
                self._window.delivered(raw.delivery_tag, raw.delivery_info["consumer_tag"])
        super()._deliver(partial(self._pass_to_celery, to_celery), queue, acks, raw)
        with self._mutex:
            self._window.adjust(queue)

    def _pass_to_celery(self, to_celery: Callable[..., Any], message: KombuMessage) -> None:
        """Gives Celery the message, and first decides whether its "received" is logged."""
        self._received_filter.expect(message)
        to_celery(message)

    def _arrived(self, message: KombuMessage, queue: str) -> bool:
        """Makes a moved message look like its original, and holds the message if it should. It
        returns False only for a copy that was made to be rejected, which it rejects."""
        should_hold = self._is_to_be_held(message)
        task_queue = message.singleton_queue = self._holding_queues.task_queue_of(queue)
        was_requeued = message.delivery_info["redelivered"]  # ``restore`` changes this flag.
        rejection = moved.restore(message)
        if rejection == "reject":  # This copy was made only to be dead-lettered by the task queue.
            self._channel.basic_reject(message.delivery_tag, requeue=False)
            return False
        if should_hold:
            self._hold(message)
            declaration = kombu_amqp.declaration_of(self._consumer.task_consumer, task_queue)
            self._holds[message.delivery_tag] = Hold(
                is_from_holding_queue=queue != task_queue,
                was_requeued=was_requeued,
                is_requeued_by_task=rejection == "requeue",
                known_limit=holds.known_limit_of(message, declaration),
            )
        return True

    # While a message is held

    def _hold_of(self, message: KombuMessage) -> Hold | None:
        """None if this very delivery is not held. Tags start again on each connection, so the tag
        alone could find another message's."""
        return self._holds.get(message.delivery_tag) if self.has(message) else None

    def _has_holding_queue(self, message: KombuMessage) -> bool:
        """Whether this worker has declared a holding queue for the message's task queue. That says
        nothing of which of the two the message came from."""
        return self._holding_queues.of(message.singleton_queue) is not None

    def may_hold_until(
        self, message: KombuMessage, arrived_at: float, *, is_running: bool
    ) -> float:
        """``HoldTimes`` has the rules. It is infinite for a message that is not held."""
        if not (hold := self._hold_of(message)):
            return math.inf
        has_holding_queue = self._has_holding_queue(message)
        until = arrived_at + self._hold_times.seconds_for(hold, has_holding_queue, is_running)
        if self._publisher.is_working:
            return until
        # While no copy can be published, as in RabbitMQ's memory alarm, the message stays held.
        return max(until, time.monotonic() + holds.FIRST_HOLD)

    def can_drop_body(self, message: KombuMessage) -> bool:
        """False for a message that would go back as a copy: one from a task queue that has a
        holding queue or a known limit, and one that was requeued in its holding queue."""
        hold, can_copy = self._hold_of(message), self._publisher.is_working
        # While no copy can be published, bodies would pile up in this worker's memory. They are
        # then kept only for the messages that a known limit would drop after a requeue.
        if not (hold and (can_copy or hold.known_limit)):
            return True
        if hold.is_from_holding_queue:
            return not (hold.was_requeued and can_copy)
        return not self._needs_a_copy(message, hold)

    def _needs_a_copy(self, message: KombuMessage, hold: Hold) -> bool:
        """Whether a copy is a better way to give the message back than a requeue. Without a holding
        queue a copy goes to the back of the task queue, which only a known limit is worth."""
        return self._has_holding_queue(message) or bool(hold.known_limit)

    def _set_slot(self, message: KombuMessage, takes_slot: bool) -> None:
        """Tells the window, which asks RabbitMQ for more room only if it needs that."""
        self._holds[message.delivery_tag].has_freed_slot |= not takes_slot
        self._window.set_slot(message.delivery_tag, takes_slot)

    # The end of a hold

    def _ended(self, messages: list[KombuMessage], ending: Ending) -> None:
        """Acknowledges, rejects or gives back each message. One that is given back is kept for a
        job that is running here, or else is copied, or else is requeued. If the connection is
        broken, the rest are skipped, since RabbitMQ requeues them itself."""
        requeued = []
        with suppress(*self._errors):
            for message in messages:
                hold = self._holds.pop(message.delivery_tag)
                if ending == "acknowledge":
                    self._channel.basic_ack(message.delivery_tag)
                elif ending != "give_back":
                    self._reject_for_task(message, hold, ending)
                elif job := self._job_to_keep_copy_for(message):
                    self._hold(message)
                    self._holds[message.delivery_tag], job.copy = hold, message
                elif self._goes_back_as_a_copy(message, hold):
                    copy = self._copy_for_holding_queue(message, {}, 0, None)
                    self._publish_then_acknowledge(
                        message, copy, partial(self._hold_again, message, hold)
                    )
                else:
                    requeued.append(message)
                    if hold.has_freed_slot and not hold.is_from_holding_queue:
                        self._warn_of_requeue(message)
            self._requeue(requeued)

    def _job_to_keep_copy_for(self, message: KombuMessage) -> _CopiedJob | None:
        """The job that is running here and whose copy this message is, but only while the worker
        does not fetch from its queue, as in a shutdown. Such a copy is not given back, as it would
        outlast the job on the broker. It stays held until ``end_copied_job``."""
        if self._window.is_fetching(message.singleton_queue):
            return None
        return self._copied_jobs.get(moved.running_job_of(message) or "")

    def end_copied_job(self, message: KombuMessage, *, is_over: bool) -> None:
        """Frees the prefetch slot that ``_acknowledge_copied`` has kept for the job, and ends the
        hold of its copy if ``_job_to_keep_copy_for`` has kept that. It does nothing for a job that
        this worker has made no copy of."""

        def end() -> None:
            if job := self._copied_jobs.pop(getattr(message, "singleton_job", ""), None):
                if job.free_slot:
                    job.free_slot()
                if job.copy:
                    self._end([job.copy], "acknowledge" if is_over else "give_back")

        self._on_loop(end)

    def send_to_back(self, messages: Iterable[KombuMessage]) -> None:
        """Messages from the task queue are copied to the back of the holding queue. Those from the
        holding queue arrived before any such copy, and are requeued so that they stay ahead."""

        def requeue_or_copy(messages: list[KombuMessage]) -> None:
            for hold in filter(None, map(self._hold_of, messages)):
                hold.keeps_its_position = hold.is_from_holding_queue
            self._end(messages, "give_back")

        self._on_loop(partial(requeue_or_copy, list(messages)))

    def _goes_back_as_a_copy(self, message: KombuMessage, hold: Hold) -> bool:
        """Whether a message that is being given back is copied. Otherwise it is requeued."""
        has_body = message.headers is not None
        if not has_body or hold.keeps_its_position:
            return False
        # At a shutdown, only the messages that have waited in a task queue are worth the time for a
        # copy. One that was only fetched ahead is requeued, as in plain Celery.
        if self._loop_thread is None and (hold.is_from_holding_queue or not hold.has_freed_slot):
            return False
        return self._needs_a_copy(message, hold)

    def _copy_of(
        self, message: KombuMessage, headers: Mapping[str, Any], countdown: float
    ) -> MessageCopy:
        """While the worker holds messages, ``replace_with_copy`` is only called for a running job.
        So this also enters the job in ``_copied_jobs``, under a name that the copy carries."""
        if not (self.holds or self.has(message)):  # The plain path moves nothing.
            return super()._copy_of(message, headers, countdown)
        job = message.singleton_job = getattr(message, "singleton_job", None) or uuid.uuid4().hex
        self._copied_jobs.setdefault(job, _CopiedJob())
        return self._copy_for_holding_queue(message, headers, countdown, job)

    def _copy_for_holding_queue(
        self, message: KombuMessage, headers: Mapping[str, Any], countdown: float, job: str | None
    ) -> MessageCopy:
        """A copy for the message's holding queue, or for its task queue if that has none. ``job``
        is its name in ``_copied_jobs`` if the job goes on running here. Such a copy arrives marked
        as redelivered, and Celery does not log that it was received."""
        queue = self._holding_queues.of(message.singleton_queue) or message.singleton_queue
        header = moved.header_for(message, self._consumer.hostname, job=job)
        return MessageCopy.of(message, queue, {**headers, **header}, countdown)

    def _publish_then_acknowledge(
        self, message: KombuMessage, copy: MessageCopy, on_failure: Callable[[], None]
    ) -> None:
        """Publishes the copy of a message whose hold has ended, and acknowledges the message once
        the copy is confirmed. Until then the message takes no prefetch slot. If the copy fails, the
        message is still unacknowledged, and ``on_failure`` must hold it again or reject it."""
        channel, window = self._channel, self._window

        def on_outcome(is_confirmed: bool) -> None:
            # If the connection was lost meanwhile, RabbitMQ has requeued the message.
            if window is self._window and channel.connection:
                with suppress(*self._errors):
                    channel.basic_ack(message.delivery_tag) if is_confirmed else on_failure()

        window.set_slot(message.delivery_tag, False)
        self._publish(copy, on_outcome)

    def _hold_again(self, message: KombuMessage, hold: Hold) -> None:
        """The message was to be given back as a copy, which has failed. A requeue could lose it, so
        this worker holds it again and passes it to Celery as a new delivery. It is requeued only if
        the worker is paused, is shutting down or no longer consumes its queue."""
        if not self._window.is_fetching(message.singleton_queue):
            if not hold.is_from_holding_queue:
                self._warn_of_requeue(message)
            self._requeue([message])
            return
        self._hold(message)
        self._holds[message.delivery_tag] = hold
        moved.mark_as_returned(message, self._consumer.hostname)
        self._consumer.timer.call_after(_DELIVER_AGAIN, self._deliver_again, (message,))

    def _deliver_again(self, message: KombuMessage) -> None:
        """Passes a message of ``_hold_again`` to Celery, unless its hold has ended meanwhile."""
        if self.has(message):
            self.take_prefetch_slot(message)
            to_celery = partial(kombu_messages.pass_to_celery, self._consumer.task_consumer)
            self._pass_to_celery(to_celery, message)

    def _requeue(self, messages: list[KombuMessage]) -> None:
        """Has RabbitMQ put the messages themselves back, in the queues that they came from. They
        keep their age, and on a quorum queue this counts toward the delivery limit."""
        tags = [message.delivery_tag for message in messages]
        self._acks.requeue(tags, is_shutting_down=self._loop_thread is None)

    def _warn_of_requeue(self, message: KombuMessage) -> None:
        """Warns that a message goes back to its task queue with no copy made, at most once in
        ``_WARN_EVERY`` for a queue. The caller requeues it."""
        text = (
            "Jobs that have waited go back to the queue %r, as its holding queue cannot be used. "
            "A TTL, a length limit or a delivery limit there may drop them."
        )
        queue, now = message.singleton_queue, time.monotonic()
        if now > self._warned_at.get(queue, -math.inf) + _WARN_EVERY:
            self._warned_at[queue] = now
            report.log(logging.WARNING, "requeued", text, queue)

    # A task's own rejections. They must happen in the task queue, since only that has the user's
    # delivery limit and dead-letter exchange.

    def _reject_for_task(
        self, message: KombuMessage, hold: Hold, rejection: moved.Rejection
    ) -> None:
        """Rejects a message of the task queue. One from the holding queue is copied to the task
        queue instead, and ``_arrived`` finds the rejection in that copy's header. If no copy can be
        made, it is rejected in the holding queue, from where a plain rejection sends it to the task
        queue as a new delivery."""
        reject = partial(self._channel.basic_reject, message.delivery_tag, rejection == "requeue")
        if hold.is_from_holding_queue and message.headers is not None:
            self._publish_then_acknowledge(
                message, self._copy_for_task_queue(message, rejection), reject
            )
        else:
            reject()

    def _acknowledge_copied(self, message: KombuMessage) -> None:
        """Acknowledges a running job's message, whose task may still reject it. For a requeue
        nothing is needed, as the copy will run the job again. A plain rejection publishes another
        copy, which the task queue dead-letters."""

        def dead_letter(tag: int, ending: Ending) -> None:
            """Gets the later ``ack()`` or ``reject()``. A copy that fails is only logged."""
            if ending == "reject":
                copy = self._copy_for_task_queue(message, "reject")
                self._publisher.publish(copy, lambda is_confirmed: None)

        was_held = self.has(message)
        job = self._copied_jobs.get(getattr(message, "singleton_job", ""))
        if was_held and job and not job.free_slot:
            job.free_slot = self._window.keep_slot(message.delivery_tag)
        self._acknowledge(message)
        if was_held:
            kombu_messages.set_channel(message, AckReceiver(dead_letter))

    def _copy_for_task_queue(
        self, message: KombuMessage, rejection: moved.Rejection
    ) -> MessageCopy:
        """A copy that carries a task's own rejection to the task queue. The worker that gets it
        rejects it there for "reject", and runs it for "requeue"."""
        header = moved.header_for(message, self._consumer.hostname, rejection=rejection)
        key = message.delivery_info["routing_key"]
        if rejection == "reject" and key and key != message.singleton_queue:
            # The copy's routing key is its queue's name. A dead letter is routed by this one too.
            header["CC"] = [key]
        return MessageCopy.of(message, message.singleton_queue, header)
