"""The channels that a waiter listens on: its own, where it hears that a seat is reserved for it,
and those by which others can tell that it is idle."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from typing import Any

import redis

from ..runtime import report
from . import keys
from .server import Server

#: A silent connection is tried this often, in seconds, and dropped if the last try had no answer.
_PING_EVERY = 20.0
_PONG_WITHIN = 5.0


class Wakeups:
    """Never fails: a waiter also looks for itself, so a broken channel only costs time."""

    def __init__(self, server: Server, prefix: str, waiter: str) -> None:
        self._server = server
        self._prefix = prefix
        self._own = server.key(keys.wake_channel(waiter))
        self._idle: set[bytes] = set()
        self._connection: Any = None
        self._node = server.node
        self._heard_at, self._pinged = 0.0, False
        self._refused = False
        self.wait(0)

    @property
    def socket(self) -> Any:
        """For an event loop to watch. Each ``wait`` may replace it."""
        return self._connection and self._connection._sock

    def offer_slots(self, queues: Collection[str]) -> None:
        """Shows that this process could start a job of these queues at once."""
        before, self._idle = self._idle, {self._server.key(keys.idle_channel(q)) for q in queues}
        changes = (("SUBSCRIBE", self._idle - before), ("UNSUBSCRIBE", before - self._idle))
        try:
            for command, channels in changes:
                if channels and (connection := self._connection):
                    connection.send_command(command, *channels)
        except (redis.RedisError, OSError):
            self._node = None  # The next `wait` replaces the connection.

    def wait(self, timeout: float) -> list[tuple[str, str]]:
        """The tokens that were woken, each with the record that it has news of."""
        woken = []
        try:
            connection = self._listening()
            while connection and connection.can_read(timeout):
                kind, *rest = connection.read_response(push_request=True)
                self._heard_at, self._pinged, timeout = time.monotonic(), False, 0
                if kind == b"message" and rest[0] == self._own:
                    token, _, key = rest[1].decode("utf-8", "surrogatepass").partition(" ")
                    woken.append((token, key.removeprefix(self._prefix)))
            if connection:
                return woken
        except redis.exceptions.NoPermissionError:
            self.close()
            self._refused = True
            message = "Redis bars the channels %s*, so each hand-off can take a second."
            report.log(logging.WARNING, "no_channel", message, self._prefix)
        except (redis.RedisError, OSError):
            self.close()
        if timeout:
            time.sleep(timeout)
        return woken

    def _listening(self) -> Any:
        server, now = self._server, time.monotonic()
        if self._connection and self._node != server.node:
            self.close()
        if self._connection and self._pinged and now - self._heard_at > _PONG_WITHIN:
            self.close()
        if self._connection and now - self._heard_at > _PING_EVERY:
            self._connection.send_command("PING")
            self._heard_at, self._pinged = now, True
        if not (self._connection or self._refused) and server.node and now >= server.resting_until:
            self._node, self._heard_at, self._pinged = server.node, now, False
            self._connection = server.address.connection(server.node)
            self._connection.send_command("SUBSCRIBE", self._own, *self._idle)
            self._connection.read_response(push_request=True)
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
            self._connection = None
