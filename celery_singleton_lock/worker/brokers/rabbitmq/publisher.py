"""Publishes copies of messages to RabbitMQ, with publisher confirms."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

from .. import publisher
from ..copies import MessageCopy

#: Seconds for which ``_has_recovered`` waits for an answer on one connection. It then opens a new
#: one, since a dead network link is as silent as a broker in an alarm.
_LONGEST_SILENCE = 30


class AmqpPublisher(publisher.Publisher):
    """Sends a whole batch before it waits for any confirmation. RabbitMQ confirms a message only
    once it is on disk, so waiting for each in turn would be slow."""

    def _connect(self, *, confirm_each: bool = False) -> Any:
        """Opens a connection with publisher confirms, on which a publish does not wait for its own.
        The counts below start again with it."""
        connection = super()._connect(confirm_each=confirm_each)
        channel = connection.default_channel
        channel.confirm_select()
        #: AMQP numbers a channel's publishes from 1, and answers each by its number.
        self._numbers = count(1)
        #: For each number that the broker has yet to answer, the copy's position in its batch.
        self._unanswered: dict[int, int] = {}
        #: The positions of the confirmed copies that ``_publish_all`` has yet to yield.
        self._confirmed: deque[int] = deque()
        self._missing_queues: set[str] = set()
        channel.events["basic_ack"].add(partial(self._answered, True))
        channel.events["basic_nack"].add(partial(self._answered, False))
        channel.events["basic_return"].add(self._returned)
        return connection

    def _answered(self, is_confirmed: bool, number: int, and_all_before: bool) -> None:
        """Py-amqp calls this when the broker confirms or refuses one or more publishes."""
        numbers = [n for n in self._unanswered if n <= number] if and_all_before else [number]
        positions = [self._unanswered.pop(each) for each in numbers]
        self._confirmed.extend(positions if is_confirmed else ())

    def _returned(self, error: Exception, exchange: str, queue: str, message: Any) -> None:
        """RabbitMQ returns a copy whose queue does not exist, and then confirms it all the same.
        That confirmation must not count. A return has no publish number, so none counts for that
        queue in the rest of the batch."""
        self._missing_queues.add(queue)

    def _publish_all(self, copies: Sequence[MessageCopy]) -> Iterator[int]:
        """Publishes all the copies, and then yields the position of each as RabbitMQ confirms it.
        One that is refused, or whose queue is missing, is left out. It raises ``TimeoutError`` if
        RabbitMQ is silent for ``TIMEOUT``, as in an alarm."""
        self._missing_queues.clear()
        for position, copy in enumerate(copies):
            self._unanswered[next(self._numbers)] = position
            copy.publish(self._connection, publisher.TIMEOUT)
        while self._confirmed or self._unanswered:
            if not self._confirmed:
                self._connection.drain_events(timeout=publisher.TIMEOUT)
            elif copies[position := self._confirmed.popleft()].queue not in self._missing_queues:
                yield position

    def _has_recovered(self) -> bool:
        """Publishes an empty message that reaches no queue, and says whether RabbitMQ has answered.

        In a memory or disk alarm the answer comes when the alarm ends. So later calls look for it
        on the same connection: the server would keep each abandoned one open until then.
        """
        try:
            if not self._connection:
                self._connection = self._connect()
                self._unanswered[next(self._numbers)] = 0
                self._probed_at = monotonic()
                probe = MessageCopy("", b"", "text/plain", None, None, {}, {})
                probe.publish(self._connection, publisher.TIMEOUT)
            while self._unanswered:
                self._connection.drain_events(timeout=0.1)
        except Exception as error:
            is_waiting = isinstance(error, TimeoutError) and self._connection
            if not is_waiting or monotonic() > self._probed_at + _LONGEST_SILENCE:
                self._disconnect()
            return False
        self._confirmed.clear()
        return True
