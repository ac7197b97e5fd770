"""AMQP heartbeats for the times when Celery's loop sends none. After a few missed heartbeats
RabbitMQ drops the connection, and requeues the messages of the jobs that are still running."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from ....runtime import threads
from ...patches import kombu_amqp


class Heartbeats:
    """``mutex`` guards the connection. ``errors`` are what a broken connection raises."""

    def __init__(
        self, mutex: AbstractContextManager[Any], errors: tuple[type[Exception], ...]
    ) -> None:
        self._mutex, self._errors = mutex, errors
        self._closed = threading.Event()

    def send_one(self, connection: Any) -> None:
        """Sends a heartbeat while a solo job blocks the loop, unless heartbeats are off. Nobody
        reads the broker's meanwhile, so one is counted as received. The caller holds the mutex."""
        with suppress(*self._errors):
            if connection and connection.heartbeat:
                connection.send_heartbeat()
                kombu_amqp.assume_heartbeat_received(connection)

    def send_until_closed(self, connection: Any) -> None:
        """For a shutdown, in which the pool drains after Celery's loop has ended. A thread sends
        them until this object's ``close``, or until the connection breaks."""
        if connection.heartbeat:
            threads.start(partial(self._keep_sending, connection), "broker heartbeat")

    def close(self) -> None:
        """Ends the thread of ``send_until_closed``, if there is one. The connection stays open."""
        self._closed.set()

    def _keep_sending(self, connection: Any) -> None:
        """That thread's body. It sends two heartbeats in each negotiated interval, and reads
        none."""
        with suppress(*self._errors):
            while not self._closed.wait(connection.heartbeat / 2):
                with self._mutex:
                    connection.send_heartbeat()
