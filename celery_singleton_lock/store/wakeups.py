"""A ``TicketRenewer``'s subscription. On the channel with its name, scripts publish a wake-up when
one of its tickets should ask again. A worker also subscribes to the idle channel of each queue for
which it has a free pool slot, so that other workers can count the idle ones."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from typing import Any

import redis

from ..patches.redis_py import socket_of
from ..runtime import report
from . import keys
from .server import Server

#: A connection that has been silent for the first number of seconds is pinged. It is dropped if no
#: answer comes within the second.
_PING_EVERY = 20.0
_PONG_WITHIN = 5.0


class Wakeups:
    """No method raises for a failure of Redis. Renewing tickets also shows whose turn has
    come, so a broken subscription only makes hand-offs slower.

    Only ``subscribe`` connects, so one thread can call that while Celery's loop calls the rest.
    """

    def __init__(self, server: Server, prefix: str, waiter: str) -> None:
        self._server = server
        self._prefix = prefix
        self._wake_channel = server.key(keys.wake_channel(waiter))
        #: The idle channels that the connection is subscribed to.
        self._idle_channels: set[bytes] = set()
        self._connection: Any = None
        self._node = server.node
        self._heard_at, self._pinged = 0.0, False
        self._is_refused = self._is_closed = False

    @property
    def socket(self) -> Any:
        """The socket for an event loop to watch, or None. Each new connection has a new one."""
        connection = self._connection
        return connection and socket_of(connection)

    def subscribe(self) -> None:
        """Connects, unless it is connected or closed, or Redis is down or bars the channel."""
        server, node = self._server, self._server.node
        if self._connection or self._is_refused or self._is_closed:
            return
        if not node or time.monotonic() < server.retry_at:
            return
        connection = server.address.connection(node)
        try:
            connection.send_command("SUBSCRIBE", self._wake_channel)
            connection.read_response(push_request=True)
            self._node, self._idle_channels = node, set()
            self._heard_at, self._pinged = time.monotonic(), False
            self._connection = connection
        except (redis.RedisError, OSError) as error:
            self._drop_after(error, connection)
        if self._is_closed:  # Another thread called `close` while this one was connecting.
            self._drop(connection)

    def announce_idle(self, queues: Collection[str]) -> None:
        """Shows other workers that this one could start a job of these queues, and of no others, at
        once. A new connection starts without idle channels, so call this regularly."""
        if not (connection := self._connection):
            return
        database = int(connection.db or 0)
        channels = {self._server.key(keys.idle_channel(queue, database)) for queue in queues}
        before, self._idle_channels = self._idle_channels, channels
        try:
            if added := channels - before:
                connection.send_command("SUBSCRIBE", *added)
            if removed := before - channels:
                connection.send_command("UNSUBSCRIBE", *removed)
        except (redis.RedisError, OSError):
            # Another greenlet may be reading the connection, so do not close it here. Without a
            # node, the next `receive` takes it for a former master's and drops it.
            self._node = None

    def wait(self, timeout: float) -> list[tuple[str, str]]:
        """Like ``receive``, but it connects first if it must. Not for Celery's loop."""
        self.subscribe()
        return self.receive(timeout)

    def receive(self, timeout: float) -> list[tuple[str, str]]:
        """The tokens that were woken, each with the record at which that happened. It waits up to
        ``timeout`` seconds for the first, and sleeps that long if there is no connection."""
        woken: list[tuple[str, str]] = []
        if connection := self._connection:
            try:
                self._check(connection)
                while connection.can_read(timeout):
                    kind, *rest = connection.read_response(push_request=True)
                    self._heard_at, self._pinged, timeout = time.monotonic(), False, 0
                    if kind == b"message" and rest[0] == self._wake_channel:
                        token, _, key = rest[1].decode("utf-8", "surrogatepass").partition(" ")
                        woken.append((token, key.removeprefix(self._prefix)))
                return woken
            except (redis.RedisError, OSError) as error:
                self._drop_after(error, connection)
        if timeout:
            time.sleep(timeout)
        return woken

    def close(self) -> None:
        self._is_closed = True
        if connection := self._connection:
            self._drop(connection)

    def _check(self, connection: Any) -> None:
        """Raises if the connection leads to a former master or has not answered its ping. Pings it
        if it has been silent for long."""
        silence = time.monotonic() - self._heard_at
        if self._node != self._server.node or (self._pinged and silence > _PONG_WITHIN):
            raise redis.ConnectionError
        if silence > _PING_EVERY:
            connection.send_command("PING")
            self._heard_at, self._pinged = time.monotonic(), True

    def _drop_after(self, error: Exception, connection: Any) -> None:
        """Drops a connection that has failed. If an ACL bars the channel, no other is opened."""
        if isinstance(error, redis.exceptions.NoPermissionError):
            self._is_refused = True
            message = "Redis bars the channels %s*, so each hand-off can take a second."
            report.log(logging.WARNING, "no_channel", message, self._prefix)
        self._drop(connection)

    def _drop(self, connection: Any) -> None:
        connection.disconnect()
        self._connection = None
