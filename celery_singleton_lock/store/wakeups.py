"""The channel on which a waiter hears that a seat is reserved for it."""

from __future__ import annotations

import logging
import time
from typing import Any

import redis

from ..runtime import report
from .server import Server

_PING_EVERY = 5.0


class Wakeups:
    """Never fails: a waiter also looks for itself, so a broken channel only costs time."""

    def __init__(self, server: Server, prefix: str, waiter: str) -> None:
        self._server = server
        self._prefix = prefix
        self._channel = f"{prefix}wake:{waiter}"
        self._connection: Any = None
        self._node = server.node
        self._heard_at, self._pinged = 0.0, False
        self._refused = False
        self.wait(0)

    @property
    def socket(self) -> Any:
        """For an event loop to watch. Each ``wait`` may replace it."""
        return self._connection and self._connection._sock

    def wait(self, timeout: float) -> list[tuple[str, str]]:
        """The tokens that were woken, each with the record that it has news of."""
        woken = []
        try:
            connection = self._listening()
            while connection and connection.can_read(timeout):
                kind, *_, text = connection.read_response(push_request=True)
                self._heard_at, self._pinged, timeout = time.monotonic(), False, 0
                if kind == b"message":
                    token, key = text.decode("utf-8", "surrogatepass").split(" ", 1)
                    woken.append((token, key.removeprefix(self._prefix)))
            if connection:
                return woken
        except redis.exceptions.NoPermissionError:
            self.close()
            self._refused = True
            message = "Redis bars the channels %swake:*, so each hand-off can take a second."
            report.log(logging.WARNING, "no_channel", message, self._prefix)
        except (redis.RedisError, OSError):
            self.close()
        if timeout:
            time.sleep(timeout)
        return woken

    def _listening(self) -> Any:
        server, now = self._server, time.monotonic()
        if self._connection and now - self._heard_at > _PING_EVERY:
            if self._pinged:
                self.close()
            else:
                self._connection.send_command("PING")
                self._heard_at, self._pinged = now, True
        if self._connection and self._node != server.node:
            self.close()
        if not (self._connection or self._refused) and server.node and now >= server.resting_until:
            self._node, self._heard_at, self._pinged = server.node, now, False
            self._connection = server.address.connection(server.node)
            self._connection.send_command("SUBSCRIBE", self._channel)
            self._connection.read_response(push_request=True)
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
            self._connection = None
