"""The channels that a waiter listens on: its own, where it hears that a permit is reserved for it,
and those by which others can tell that it is idle."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import redis

from ..runtime import report
from . import keys
from .server import Server

#: A silent connection is tried this often, in seconds, and dropped if the last try had no answer.
_PING_EVERY = 20.0
_PONG_WITHIN = 5.0


class Wakeups:
    """Never fails: a waiter also looks for itself, so a broken channel only costs time.

    Only ``subscribe`` connects. One thread may call that while another calls the rest.
    """

    def __init__(self, server: Server, prefix: str, waiter: str) -> None:
        self._server = server
        self._prefix = prefix
        self._own = server.key(keys.wake_channel(waiter))
        #: The idle channels that the connection is subscribed to.
        self._idle: set[bytes] = set()
        self._connection: Any = None
        self._node = server.node
        self._heard_at, self._pinged = 0.0, False
        self._is_refused = self._is_closed = False

    @property
    def socket(self) -> Any:
        """For an event loop to watch. It changes with each new connection."""
        connection = self._connection
        return connection and connection._sock

    def subscribe(self) -> None:
        """Connects, unless it is connected or the server is known to be down."""
        server, node = self._server, self._server.node
        if self._connection or self._is_refused or self._is_closed:
            return
        if not node or time.monotonic() < server.retry_at:
            return
        connection = server.address.connection(node)
        with self._dropping_on_error(connection):
            connection.send_command("SUBSCRIBE", self._own)
            connection.read_response(push_request=True)
            self._node, self._idle = node, set()
            self._heard_at, self._pinged = time.monotonic(), False
            self._connection = connection
        if self._is_closed:  # Another thread closed it meanwhile.
            self._drop(connection)

    def offer_slots(self, queues: Collection[str]) -> None:
        """Shows that this process could start a job of these queues at once. An offer ends with
        its connection, so repeat it."""
        if not (connection := self._connection):
            return
        database = int(connection.db or 0)
        channels = {self._server.key(keys.idle_channel(queue, database)) for queue in queues}
        before, self._idle = self._idle, channels
        try:
            if added := channels - before:
                connection.send_command("SUBSCRIBE", *added)
            if removed := before - channels:
                connection.send_command("UNSUBSCRIBE", *removed)
        except (redis.RedisError, OSError):
            self._node = None  # Another greenlet may be reading, so `receive` drops the connection.

    def wait(self, timeout: float) -> list[tuple[str, str]]:
        """As ``receive``, for a thread that has the time to connect first."""
        self.subscribe()
        return self.receive(timeout)

    def receive(self, timeout: float) -> list[tuple[str, str]]:
        """The tokens that were woken, each with the record that it has news of."""
        woken: list[tuple[str, str]] = []
        if connection := self._connection:
            with self._dropping_on_error(connection):
                self._check(connection)
                while connection.can_read(timeout):
                    kind, *rest = connection.read_response(push_request=True)
                    self._heard_at, self._pinged, timeout = time.monotonic(), False, 0
                    if kind == b"message" and rest[0] == self._own:
                        token, _, key = rest[1].decode("utf-8", "surrogatepass").partition(" ")
                        woken.append((token, key.removeprefix(self._prefix)))
                return woken
        if timeout:
            time.sleep(timeout)
        return woken

    def close(self) -> None:
        self._is_closed = True
        if connection := self._connection:
            self._drop(connection)

    def _check(self, connection: Any) -> None:
        """Raises if the connection is of no more use, and pings one that has been silent."""
        silence = time.monotonic() - self._heard_at
        if self._node != self._server.node or (self._pinged and silence > _PONG_WITHIN):
            raise redis.ConnectionError
        if silence > _PING_EVERY:
            connection.send_command("PING")
            self._heard_at, self._pinged = time.monotonic(), True

    @contextmanager
    def _dropping_on_error(self, connection: Any) -> Iterator[None]:
        try:
            yield
        except redis.exceptions.NoPermissionError:
            self._is_refused = True
            self._drop(connection)
            message = "Redis bars the channels %s*, so each hand-off can take a second."
            report.log(logging.WARNING, "no_channel", message, self._prefix)
        except (redis.RedisError, OSError):
            self._drop(connection)

    def _drop(self, connection: Any) -> None:
        connection.disconnect()
        self._connection = None
