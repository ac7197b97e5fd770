"""How long a worker may hold a message before RabbitMQ's limits endanger it.

Two limits count. A message that is requeued, as at a worker's death, keeps its age and is dropped
if that is past a TTL. And RabbitMQ closes a channel that leaves a message unacknowledged for longer
than its ``consumer_timeout``. A client can read neither the server's setting nor a policy's.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from kombu import Queue

from ...patches.kombu_messages import KombuMessage
from .holding_queues import RETURN_AFTER, declared_ttl

#: Seconds for which a message from a task queue is held before it moves to the holding queue. A
#: policy may give the task queue a TTL, but rarely one shorter than this. While no copy can be
#: published, ``RabbitBroker.may_hold_until`` also extends every hold by this much at a time.
FIRST_HOLD = 5.0
#: The hold of a job that is running. Its copy stays on the broker until the job has ended, and
#: only a marker in Redis keeps that from running. So short jobs are spared it.
FIRST_HOLD_IF_RUNNING = 15.0
#: Seconds for which a message is held if it came from a holding queue, or cannot move to one. Two
#: such holds fit into the holding queue's TTL, as a requeued message is held a second time before
#: it is copied. It is also below the default ``consumer_timeout``, which has been 15 or 30 minutes.
_LONGEST_HOLD = RETURN_AFTER / 3
#: Where a TTL or a timeout is known, a hold lasts for at most this fraction of it.
_FRACTION_OF_A_LIMIT = 1 / 3
#: The limit, in seconds, that is assumed for a message sent with ``expires``. Its TTL may end at
#: any moment, and a job that has started in time must still come back if its worker dies. So such
#: a message is copied at once, and the copy has no TTL.
_ABOUT_TO_EXPIRE = 0.1
#: Finds the timeout in the reason that RabbitMQ gives when ``consumer_timeout`` closes a channel.
_TIMED_OUT = re.compile(r"timed out\W+Timeout (?:value )?used: (\d+) ms")


@dataclass(slots=True)
class Hold:
    """What the worker knows of a held message, also once the message's body has been dropped."""

    is_from_holding_queue: bool
    #: Whether RabbitMQ had delivered this very message before. One from a holding queue may then be
    #: near the end of that queue's TTL, so it must keep its body to go back as a new copy.
    was_requeued: bool
    #: Whether it is a copy that was put in the task queue because its task asked for a requeue. It
    #: is not moved again soon, so that further requeues count toward that queue's delivery limit.
    is_requeued_by_task: bool
    #: The shortest TTL or acknowledgement timeout that the message is known to have, in seconds.
    known_limit: float | None
    #: Whether it has ever freed its prefetch slot, unlike a message that was only fetched ahead. A
    #: running job's message can have done so too. At a shutdown, one that has not is requeued and
    #: not copied.
    has_freed_slot: bool = False
    #: Whether giving it back must requeue it, which keeps its position, and not publish a copy.
    #: Only ``RabbitBroker.send_to_back`` sets it.
    keeps_its_position: bool = False


def known_limit_of(message: KombuMessage, queue: Queue | None) -> float | None:
    """The value for ``Hold.known_limit``. ``queue`` is the app's declaration of the task queue."""
    if message.properties.get("expiration"):
        return _ABOUT_TO_EXPIRE
    if not queue:
        return None
    timeout = (queue.queue_arguments or {}).get("x-consumer-timeout", 0) / 1000
    return min(filter(None, (declared_ttl(queue), timeout)), default=None)


class HoldTimes:
    """The lengths of one worker's holds, which shrink once it has met ``consumer_timeout``."""

    def __init__(self) -> None:
        self._longest = _LONGEST_HOLD

    def seconds_for(self, hold: Hold, has_holding_queue: bool, is_running: bool) -> float:
        """How long after its arrival the message may stay held. Then a waiter's is given back, and
        a running job's is replaced with a copy: see ``Broker.may_hold_until``."""
        if hold.is_from_holding_queue:
            return self._longest
        can_move = has_holding_queue and not hold.is_requeued_by_task
        first = FIRST_HOLD_IF_RUNNING if is_running else FIRST_HOLD
        seconds = min(first, self._longest) if can_move else self._longest
        if hold.known_limit:
            return min(seconds, hold.known_limit * _FRACTION_OF_A_LIMIT)
        return seconds

    def learn_timeout_from(self, reason: str) -> bool:
        """Reads why RabbitMQ has closed a channel. If that was its ``consumer_timeout``, this makes
        later holds fit into the timeout, and returns True. ``RabbitBroker._channel_closed`` then
        has Celery reconnect, where it would otherwise exit."""
        if timeout := _TIMED_OUT.search(reason):
            self._longest = min(self._longest, int(timeout[1]) / 1000 * _FRACTION_OF_A_LIMIT)
        return bool(timeout)
