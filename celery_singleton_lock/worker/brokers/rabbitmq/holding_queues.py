"""Holding queues. Beside each task queue, which is one that the app sends tasks to, a worker
declares and consumes a second queue for the messages that it holds for long or gives back.

A message that is requeued keeps its age, and counts against its queue's length limit and delivery
limit. So RabbitMQ may drop it, by a policy that no client can see. A holding queue is declared
not to. Past a policy's length limit it refuses new copies, whose originals are then kept. Past a
TTL or a delivery limit it dead-letters a message to the task queue, where its age and its count of
deliveries start again.
"""

from __future__ import annotations

import logging
from typing import Any

from amqp import ChannelError
from kombu import Queue

from ....config.settings import wants_holding_queues
from ....runtime import report

#: A holding queue's name is its task queue's name with this added.
SUFFIX = ".singleton"

#: A holding queue's TTL: the seconds after which a message that no worker takes returns to the task
#: queue. There it reaches workers without this library, and autoscalers that watch that queue. The
#: longest hold in ``holds.py`` is derived from it. RabbitMQ refuses to declare an existing queue
#: with other arguments, so a release that changes any of them must change ``SUFFIX`` too.
RETURN_AFTER = 15 * 60
#: Seconds after which RabbitMQ deletes a holding queue that no worker uses. It is empty by then.
_UNUSED_FOR = 24 * 3600
#: The most bytes that AMQP allows in a queue's name.
_LONGEST_NAME = 255


def can_have_holding_queue(queue: Queue) -> bool:
    """Whether this task queue can have a holding queue. It cannot if its messages are meant for one
    worker only, if acknowledging a message is not what removes it, or if its name is too long.

    A queue with priorities has one only if it is declared with a limit that can drop messages. The
    holding queue has no priorities, so its messages can pass more urgent ones.
    """
    arguments = queue.queue_arguments or {}
    has_priorities = queue.max_priority or arguments.get("x-max-priority")
    return not (
        queue.exclusive
        or queue.auto_delete
        or queue.no_ack
        or (has_priorities and not declared_limits(queue))
        or arguments.get("x-single-active-consumer")
        or arguments.get("x-queue-type") == "stream"
        or len(f"{queue.name}{SUFFIX}".encode()) > _LONGEST_NAME
    )


def declared_ttl(queue: Queue) -> float | None:
    """The seconds that a message may stay in the queue, if the app's own declaration says."""
    milliseconds = (queue.queue_arguments or {}).get("x-message-ttl")
    seconds: float | None = queue.message_ttl if milliseconds is None else milliseconds / 1000
    return seconds


def declared_limits(queue: Queue) -> list[str]:
    """The names of the arguments in the app's own declaration by which RabbitMQ may drop a message.
    A policy's limits are not among them, as no client sees those. ``doctor`` lists these."""
    options = {
        "x-message-ttl": queue.message_ttl,
        "x-max-length": queue.max_length,
        "x-max-length-bytes": queue.max_length_bytes,
    }
    arguments = options | (queue.queue_arguments or {})
    return [name for name in (*options, "x-delivery-limit") if arguments.get(name) is not None]


def times_rejected(message: Any) -> int:
    """How often a task queue has dead-lettered the message because it was rejected, by RabbitMQ's
    header ``x-death``. A holding queue does that only to return a message, which does not count.
    Above 0, the message has been replayed or has come back from a dead-letter exchange, and is to
    run again."""
    if not isinstance(deaths := message.headers.get("x-death"), list):
        return 0
    return sum(
        int(death.get("count", 1))
        for death in deaths
        if death.get("reason") == "rejected" and not death.get("queue", "").endswith(SUFFIX)
    )


def _holding_queue_for(queue: Queue) -> Queue:
    """The declaration of this task queue's holding queue, which is a quorum queue if the app
    declares the task queue as one. It takes over no other argument. Nothing is sent here."""
    arguments = {
        "x-message-ttl": RETURN_AFTER * 1000,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue.name,
        "x-overflow": "reject-publish",
        "x-expires": _UNUSED_FOR * 1000,
        # From RabbitMQ 3.12 on, this takes the place of the server's ``consumer_timeout``.
        "x-consumer-timeout": _UNUSED_FOR * 1000,
    }
    if kind := (queue.queue_arguments or {}).get("x-queue-type"):
        arguments["x-queue-type"] = kind
    # ``no_declare`` keeps kombu from declaring it on Celery's channel, which a refusal would close.
    return Queue(queue.name + SUFFIX, queue_arguments=arguments, no_declare=True)


class HoldingQueues:
    """Has Celery's consumer take messages from the holding queue of each queue that it serves."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        #: The names of the task queues whose holding queues this worker has declared.
        self._declared_for: set[str] = set()
        #: The holding queues whose refusal has been logged. Each new connection tries them again.
        self._warned_of: set[str] = set()

    def has_any(self) -> bool:
        """Whether this worker has declared any holding queue, even one that it no longer
        consumes."""
        return bool(self._declared_for)

    def of(self, queue: str) -> str | None:
        """The name of this task queue's holding queue, or None if it has none."""
        return queue + SUFFIX if queue in self._declared_for else None

    def task_queue_of(self, name: str) -> str:
        """For a holding queue's name, its task queue's. Any other name is returned as it is."""
        queue = name.removesuffix(SUFFIX)
        return queue if queue in self._declared_for else name

    def add_to_consumer(self) -> None:
        """Declares the holding queues that Celery's consumer lacks, and adds them to it. Call this
        for each connection, before Celery starts to consume. Call it again when a queue has been
        added. It waits for RabbitMQ's replies, and does nothing if
        ``singleton_lock_holding_queues`` is off."""
        tasks = self._consumer.task_consumer
        names = {queue.name for queue in tasks.queues}
        for queue in tasks.queues if wants_holding_queues(self._consumer.app.conf) else ():
            needs_one = can_have_holding_queue(queue) and not queue.name.endswith(SUFFIX)
            if needs_one and queue.name + SUFFIX not in names:
                self._declared_for.discard(queue.name)
                if self._declare(holding := _holding_queue_for(queue)):
                    self._declared_for.add(queue.name)
                    tasks.add_queue(holding)

    def _declare(self, holding: Queue) -> bool:
        """Returns whether the queue can be used. If not, the worker goes on without it. The request
        has a channel of its own, because RabbitMQ closes a channel on which it refuses one."""
        with self._consumer.connection.channel() as channel:
            try:
                holding(channel).queue_declare()
            except ChannelError as error:  # Also for a full vhost, or another queue of that name.
                if holding.name not in self._warned_of:
                    self._warned_of.add(holding.name)
                    text = (
                        "RabbitMQ does not let this worker declare the queue %r (%s). Without it, "
                        "a TTL, a length limit or a delivery limit can drop jobs that wait."
                    )
                    report.log(logging.WARNING, "no_holding_queue", text, holding.name, error)
                return False
        return True

    def after_cancel(self) -> None:
        """Stops consuming the holding queue of a queue that ``celery control cancel_consumer`` has
        removed. The name stays in ``_declared_for``, so that the worker can still give that queue's
        held messages back as copies in the holding queue."""
        tasks = self._consumer.task_consumer
        names = {each.name for each in tasks.queues}
        for name in self._declared_for - names:
            tasks.cancel_by_queue(name + SUFFIX)
