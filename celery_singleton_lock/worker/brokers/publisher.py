"""Publishes copies of messages in the background, so that Celery's loop never waits for that."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ...runtime import report, threads
from ..patches import kombu_pubsub
from .copies import MessageCopy

#: Seconds to wait for each answer of the broker.
TIMEOUT = 5
#: After a failure, the seconds between tries to find out whether the broker has recovered.
_TRY_AGAIN = 2
#: The most copies that are sent before their callers are told the outcomes.
_BATCH = 500

#: Is told whether the broker has confirmed the copy.
OnOutcome = Callable[[bool], None]


class Publisher:
    """Publishes copies, and reports for each whether the broker has confirmed it. A copy that has
    failed is not tried again here. But if a connection that was already open breaks, the
    unconfirmed copies get one more try on a new one, so a copy can arrive twice.

    It has a connection of its own, since those in Celery's pool do not ask for confirmation. Its
    thread, which is a greenlet under gevent and eventlet, starts with the first copy.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        #: Whether to connect to ``broker_read_url``, which may be another server than the one
        #: that tasks are sent to. ``RabbitBroker`` sets it once it has a holding queue, since it
        #: declares those on that server. A change applies from the next batch on.
        self.uses_read_url = False
        #: What ``uses_read_url`` was when the connection was made.
        self._is_on_read_url = False
        self._connection: Any = None
        self._unsent: deque[tuple[MessageCopy, OnOutcome]] = deque()
        self._changed = threading.Condition()
        self._has_started = self._closed = False
        #: For ``wait``: how many copies have had no outcome yet, and when the last batch ended.
        self._unfinished, self._progress_at = 0, 0.0
        #: False from a failure until the broker is seen to take messages again. Meanwhile every
        #: copy fails at once, unsent. A broker in an alarm would otherwise read the copies from the
        #: socket when the alarm ends, long after their callers were told that they had failed.
        #: ``RabbitBroker`` reads this too, and holds its messages for longer meanwhile.
        self.is_working = True
        #: While it is not working, when to find out next whether the broker has recovered.
        self._try_at = 0.0

    def publish(self, copy: MessageCopy, then: OnOutcome) -> None:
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
        """Returns once every copy has had its outcome. It gives up, with no error, if the thread
        finishes no batch for ``TIMEOUT`` and one more second."""
        with self._changed:
            while self._unfinished and (left := self._progress_at + TIMEOUT + 1 - monotonic()) > 0:
                self._changed.wait(left)

    def close(self) -> None:
        """Ends the thread after its present batch. Copies that are still unsent then may get no
        outcome, so call ``wait`` first."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        """The thread's body, until ``close``. It sends the copies in batches, and reports each
        one's outcome. While ``is_working`` is false, it fails them unsent, and asks
        ``_has_recovered`` every ``_TRY_AGAIN`` seconds."""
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

    def _send(self, copies: Sequence[MessageCopy]) -> set[int]:
        """Publishes the copies, and returns the positions in ``copies`` of those that the broker
        has confirmed. It logs the others."""
        confirmed, cause = set[int](), "it refused them"
        if self._is_on_read_url != self.uses_read_url:
            self._disconnect()
        while left := [position for position in range(len(copies)) if position not in confirmed]:
            was_connected = self._connection is not None
            try:
                self._connection = self._connection or self._connect()
                for each in self._publish_all([copies[position] for position in left]):
                    confirmed.add(left[each])
            except Exception as error:  # Each transport has errors of its own.
                self._disconnect()
                if was_connected and not isinstance(error, TimeoutError):
                    continue  # The connection may have died while idle, so a new one gets a try.
                self.is_working, cause = False, type(error).__name__
                self._try_at = monotonic() + _TRY_AGAIN
            break
        if failures := len(copies) - len(confirmed):
            text = "The broker has not taken %d copies of messages (%s). The originals are kept."
            report.log(logging.WARNING, "not_published", text, failures, cause)
        return confirmed

    def _connect(self, *, confirm_each: bool = True) -> Any:
        """Opens a connection, going on to the broker's next URL if any. With ``confirm_each``, a
        publish over AMQP waits until the broker has confirmed it."""
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), TIMEOUT)
        options = {**timeouts, **self._app.conf.broker_transport_options}
        options["confirm_publish"] = confirm_each
        app, self._is_on_read_url = self._app, self.uses_read_url
        make = app.connection_for_read if self._is_on_read_url else app.connection_for_write
        connection = make(transport_options=options)
        return connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)

    def _disconnect(self) -> None:
        """Drops the connection without a closing handshake, which a broker in an alarm would not
        answer. The next batch opens a new one."""
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):
                connection.collect(socket_timeout=TIMEOUT)

    def _publish_all(self, copies: Sequence[MessageCopy]) -> Iterator[int]:
        """Publishes the copies one by one, and yields the position of each that the broker has
        taken. An error ends the batch, and ``_send`` deals with it."""
        if self._connection.transport.driver_type == "gcpubsub":
            client = self._connection.default_channel.publisher
            kombu_pubsub.await_each_publish.install(client, TIMEOUT)
        for position, copy in enumerate(copies):
            copy.publish(self._connection, TIMEOUT)
            yield position

    def _has_recovered(self) -> bool:
        """Whether the broker takes messages again after a failure. Most brokers can only be asked
        by publishing, so this says yes, and the next copy finds out."""
        return True
