"""Beside each RabbitMQ queue, a second one for the messages that workers hold for long.

A message that goes back to its queue keeps its age, and counts against the queue's length limit and
delivery limit. So RabbitMQ may drop it, by a policy that no client can see. A holding queue has
none of those limits. Should a policy give it some, it dead-letters its messages to the task queue,
where they start afresh.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from amqp import ChannelError, PreconditionFailed
from kombu import Queue

from ...runtime import report

SUFFIX = ".singleton"

#: Seconds after which a message that no worker takes returns to the task queue. That brings it to
#: workers without this library, and to whatever starts workers by the length of that queue.
RETURN_AFTER = 15 * 60
#: Seconds after which RabbitMQ deletes a holding queue that no worker uses. It is empty by then.
_UNUSED_FOR = 24 * 3600
#: AMQP's limit on a name.
_LONGEST_NAME = 255


def can_have_one(queue: Queue) -> bool:
    """False where a message belongs to one consumer, or is not removed as it is acknowledged."""
    arguments = queue.queue_arguments or {}
    return not (
        queue.exclusive
        or queue.auto_delete
        or queue.no_ack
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
    """The arguments in the app's own declaration by which RabbitMQ may drop a message."""
    options = {
        "x-message-ttl": queue.message_ttl,
        "x-max-length": queue.max_length,
        "x-max-length-bytes": queue.max_length_bytes,
    }
    arguments = options | (queue.queue_arguments or {})
    return [name for name in (*options, "x-delivery-limit") if arguments.get(name) is not None]


def _beside(queue: Queue) -> Queue:
    arguments = {
        "x-message-ttl": RETURN_AFTER * 1000,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue.name,
        "x-expires": _UNUSED_FOR * 1000,
        # From RabbitMQ 3.12 on, this takes the place of the server's ``consumer_timeout``.
        "x-consumer-timeout": _UNUSED_FOR * 1000,
    }
    if kind := (queue.queue_arguments or {}).get("x-queue-type"):
        arguments["x-queue-type"] = kind
    return Queue(queue.name + SUFFIX, queue_arguments=arguments)


class HoldingQueues:
    """Has Celery's consumer take messages from the holding queue of each queue that it serves."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        #: The names of the task queues whose holding queues this worker has declared.
        self._served: set[str] = set()
        self._warned_of: set[str] = set()
        consumer.add_task_queue = partial(self._after_adding, consumer.add_task_queue)
        consumer.cancel_task_queue = partial(self._after_cancelling, consumer.cancel_task_queue)

    def of(self, queue: str) -> str | None:
        return queue + SUFFIX if queue in self._served else None

    def task_queue_of(self, name: str) -> str:
        """For a holding queue's name, its task queue's. Any other name is returned as it is."""
        queue = name.removesuffix(SUFFIX)
        return queue if queue in self._served else name

    def add(self) -> None:
        """Call this for each connection, before Celery starts to consume."""
        tasks = self._consumer.task_consumer
        names = {queue.name for queue in tasks.queues}
        for queue in tasks.queues:
            is_wanted = can_have_one(queue) and not queue.name.endswith(SUFFIX)
            if is_wanted and queue.name + SUFFIX not in names:
                self._served.discard(queue.name)
                if self._declare(holding := _beside(queue)):
                    self._served.add(queue.name)
                    holding.no_declare = True
                    tasks.add_queue(holding)

    def _declare(self, holding: Queue) -> bool:
        """On a channel of its own, because a refusal closes the channel."""
        with self._consumer.connection.channel() as channel:
            try:
                holding(channel).queue_declare()
            except PreconditionFailed:
                pass  # It exists with other arguments, as when its task queue has changed its type.
            except ChannelError as error:
                if holding.name not in self._warned_of:
                    self._warned_of.add(holding.name)
                    text = (
                        "RabbitMQ does not let this worker declare the queue %r (%s). Without it, "
                        "a TTL, a length limit or a delivery limit can drop jobs that wait."
                    )
                    report.log(logging.WARNING, "no_holding_queue", text, holding.name, error)
                return False
        return True

    def _after_adding(self, add: Callable[..., None], *args: Any, **options: Any) -> None:
        """``celery control add_consumer``."""
        add(*args, **options)
        self.add()
        self._consumer.task_consumer.consume()

    def _after_cancelling(self, cancel: Callable[[str], None], queue: str) -> None:
        """``celery control cancel_consumer``. Waiting jobs still leave by the holding queue."""
        cancel(queue)
        tasks = self._consumer.task_consumer
        names = {each.name for each in tasks.queues}
        for name in self._served - names:
            tasks.cancel_by_queue(name + SUFFIX)
