"""Publishes copies of messages in the background, so that Celery's loop never waits for that."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

from ...runtime import report, threads
from .copies import Copy

#: Seconds to wait for each answer of the broker.
_TIMEOUT = 5
#: Seconds between tries at a broker that has stopped taking messages.
_TRY_AGAIN = 2
#: Seconds after which a connection that has had no answer is replaced, as its link may be dead.
_LONGEST_SILENCE = 30
#: This many copies are sent before their confirmations are awaited.
_BATCH = 500

#: Is told whether the broker has confirmed the copy.
OnOutcome = Callable[[bool], None]


class Publisher:
    """Has a connection of its own, since those in Celery's pool do not ask for confirmation.

    Its thread, which is a greenlet under gevent and eventlet, starts with the first copy.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        self._connection: Any = None
        self._unsent: deque[tuple[Copy, OnOutcome]] = deque()
        self._changed = threading.Condition()
        self._has_started = self._closed = False
        #: How many copies have had no outcome yet, and when the last one had its outcome.
        self._unfinished, self._progress_at = 0, 0.0
        #: False from a failure until the broker is seen to take messages again. Meanwhile every
        #: copy fails at once, and none is left in a socket to arrive when it is no longer wanted.
        self.is_working = True
        #: While it is not working, when to find out next whether the broker has recovered.
        self._try_at = 0.0

    def publish(self, copy: Copy, then: OnOutcome) -> None:
        """``then`` is called in the publisher's thread. Copies are sent in the order given."""
        with self._changed:
            if not self._unfinished:
                self._progress_at = monotonic()
            self._unfinished += 1
            self._unsent.append((copy, then))
            self._changed.notify_all()
            if not self._has_started:
                self._has_started = True
                threads.start(self._run, "publisher")

    def wait(self) -> None:
        """Returns once each copy has had its outcome, or none has for longer than a timeout."""
        with self._changed:
            while self._unfinished and (left := self._progress_at + _TIMEOUT + 1 - monotonic()) > 0:
                self._changed.wait(left)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                if not (self._unsent or self._closed):
                    self._changed.wait(None if self.is_working else self._try_at - monotonic())
                batch = [self._unsent.popleft() for _ in range(min(len(self._unsent), _BATCH))]
            confirmed = self._send([copy for copy, _ in batch]) if self.is_working else set()
            for position, (_, then) in enumerate(batch):
                threads.log_errors(partial(then, position in confirmed))
            with self._changed:
                self._unfinished, self._progress_at = self._unfinished - len(batch), monotonic()
                self._changed.notify_all()
            if not (self.is_working or self._closed) and monotonic() >= self._try_at:
                self.is_working = self._has_recovered()
                self._try_at = monotonic() + _TRY_AGAIN
        self._disconnect()

    def _send(self, copies: Sequence[Copy]) -> set[int]:
        """The positions of those that the broker has confirmed."""
        confirmed, cause = set[int](), "it refused them"
        while left := [position for position in range(len(copies)) if position not in confirmed]:
            was_connected = self._connection is not None
            try:
                self._connection = self._connection or self._connect()
                for each in self._confirmations([copies[position] for position in left]):
                    confirmed.add(left[each])
            except Exception as error:  # Each transport has errors of its own.
                self._disconnect()
                if was_connected and not isinstance(error, TimeoutError):
                    continue  # The connection may have died unnoticed while it was idle.
                self.is_working, cause = False, type(error).__name__
                self._try_at = monotonic() + _TRY_AGAIN
            break
        if failures := len(copies) - len(confirmed):
            text = "The broker has not taken %d copies of messages (%s). The originals are kept."
            report.log(logging.WARNING, "not_published", text, failures, cause)
        return confirmed

    def _connect(self, *, confirm_each: bool = True) -> Any:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT)
        options = {**timeouts, **self._app.conf.broker_transport_options}
        options["confirm_publish"] = confirm_each
        connection = self._app.connection_for_write(transport_options=options)
        return connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):
                connection.collect(socket_timeout=_TIMEOUT)

    def _confirmations(self, copies: Sequence[Copy]) -> Iterator[int]:
        """Publishes the copies, and yields the position of each that the broker has taken."""
        if self._connection.transport.driver_type == "gcpubsub":
            _await_each_publish(self._connection.default_channel.publisher)
        for position, copy in enumerate(copies):
            copy.publish(self._connection, _TIMEOUT)
            yield position

    def _has_recovered(self) -> bool:
        """Only the next copy can tell."""
        return True


def _await_each_publish(client: Any) -> None:
    """Google's client only buffers a message, and kombu discards the future that tells its fate."""
    publish = partial(type(client).publish, client)
    client.publish = lambda *args, **options: publish(*args, **options).result(_TIMEOUT)


class AmqpPublisher(Publisher):
    """Sends a whole batch before it waits, as RabbitMQ confirms a message once it is on disk."""

    def _connect(self, *, confirm_each: bool = False) -> Any:
        connection = super()._connect(confirm_each=confirm_each)
        channel = connection.default_channel
        channel.confirm_select()
        self._numbers = count(1)
        #: By the number that AMQP gives it, each publish that the broker has yet to answer.
        self._unanswered: dict[int, int] = {}
        self._taken: deque[int] = deque()
        self._missing_queues: set[str] = set()
        channel.events["basic_ack"].add(partial(self._answered, True))
        channel.events["basic_nack"].add(partial(self._answered, False))
        channel.events["basic_return"].add(self._returned)
        return connection

    def _answered(self, is_taken: bool, number: int, and_all_before: bool) -> None:
        numbers = [n for n in self._unanswered if n <= number] if and_all_before else [number]
        positions = [self._unanswered.pop(each) for each in numbers]
        self._taken.extend(positions if is_taken else ())

    def _returned(self, error: Exception, exchange: str, queue: str, message: Any) -> None:
        """RabbitMQ returns a message for a queue that does not exist, and then confirms it."""
        self._missing_queues.add(queue)

    def _confirmations(self, copies: Sequence[Copy]) -> Iterator[int]:
        self._missing_queues.clear()
        for position, copy in enumerate(copies):
            self._unanswered[next(self._numbers)] = position
            copy.publish(self._connection, _TIMEOUT)
        while self._taken or self._unanswered:
            if not self._taken:
                self._connection.drain_events(timeout=_TIMEOUT)
            elif copies[position := self._taken.popleft()].queue not in self._missing_queues:
                yield position

    def _has_recovered(self) -> bool:
        """Asks with a message for no queue. In an alarm the answer comes when that ends, so one
        connection waits for it, where many would pile up on the server."""
        try:
            if not self._connection:
                self._connection = self._connect()
                self._unanswered[next(self._numbers)] = 0
                self._asked_at = monotonic()
                Copy("", b"", "text/plain", None, None, {}, {}).publish(self._connection, _TIMEOUT)
            while self._unanswered:
                self._connection.drain_events(timeout=0.1)
        except Exception as error:
            is_waiting = isinstance(error, TimeoutError) and self._connection
            if not is_waiting or monotonic() > self._asked_at + _LONGEST_SILENCE:
                self._disconnect()
            return False
        self._taken.clear()
        return True
