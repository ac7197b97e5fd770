"""Connections that are kept at hand, which is much cheaper than redis-py's pool."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import redis

from .connection import Connection
from .server import Server, Unavailable

#: Seconds without any connection being taken, after which those in use count as lost.
LOST_AFTER = 10
#: Seconds between the times that a background pool asks Sentinel for the master.
_LOCATE_EVERY = 0.5


class Pool:
    """Safe to share between threads or greenlets. It takes no lock, so a fork cannot strand one.

    A ``background`` pool belongs to one thread, which has the time to keep trying a server that
    is down and to ask Sentinel often. Others learn what it finds through the ``Server``.
    """

    def __init__(self, server: Server, *, background: bool = False) -> None:
        self.server = server
        self._background = background
        self._taken_at = monotonic()
        #: One entry for each connection that may be opened, with the last used on top. By process
        #: id, because uWSGI forks without Python's hooks.
        self._idle: dict[int, list[Connection | None]] = {}

    def command(self, *words: bytes | str | int) -> Any:
        return self.use(Connection.command, *words)

    def read_epoch(self) -> None:
        """Reads the server's facts anew."""
        self.use(Connection.read_epoch)

    def take(self) -> Connection:
        """Opens a connection for the caller to keep. Only for a pool that one thread uses."""
        self.close()
        connection: Connection = self.use(lambda new: new)
        self._idle[os.getpid()][-1] = None  # `use` has just put it on top.
        return connection

    def close(self) -> None:
        """Closes this process's idle connections. The next request opens a new one."""
        idle, taken = self._idle.get(os.getpid(), []), []
        with suppress(IndexError):  # Each is taken out first, so that no other thread uses it.
            while True:
                taken.append(idle.pop())
        idle.extend([None] * len(taken))
        for connection in filter(None, taken):
            connection.close()

    def use(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of ``Connection`` on an idle one."""
        server, pid = self.server, os.getpid()
        if (idle := self._idle.get(pid)) is None:
            idle = self._idle.setdefault(pid, [None] * server.address.max_connections)
        while True:
            if self._background:
                server.follow_master(_LOCATE_EVERY)
            elif server.retry_at and monotonic() < server.retry_at:
                raise Unavailable(server.failure)
            elif server.address.moves:
                server.follow_master()
            try:
                connection = idle.pop()
                break
            except IndexError:
                # An exception from a signal handler can keep a connection from coming back.
                if monotonic() - self._taken_at > LOST_AFTER:
                    connection = None
                    break
                time.sleep(0.001)
        started = self._taken_at = monotonic()
        sound = None
        try:
            if connection and connection.node == server.node:
                try:
                    result = action(connection, *arguments)
                    sound = connection
                except (redis.TimeoutError, TimeoutError):
                    raise
                except (redis.RedisError, OSError):
                    # It may be closed, lead to a former master, or have lost its scripts. A new
                    # one gets a try, as every script is safe to run twice.
                    connection.close()
            if not sound:
                connection = Connection(server)
                connection.read_epoch()
                result = action(connection, *arguments)
                sound = connection
        except (redis.RedisError, OSError) as error:
            raise server.failed(error, monotonic() - started) from None
        finally:
            if connection and not sound:  # It may have a reply on its way.
                connection.close()
            idle.append(sound)
        server.retry_at = 0
        return result
