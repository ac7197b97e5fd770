"""A pool of open connections. Taking one is a list's ``pop``, much cheaper than in redis-py's."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import redis

from ..runtime import threads
from .connection import Connection
from .server import Server, Unavailable

#: If the pool is empty and no connection has been taken for this many seconds, those that are out
#: are presumed never to come back, and a new one may be opened.
LOST_AFTER = 10
#: Seconds between the times that a background pool asks Sentinel for the master.
_LOCATE_EVERY = 0.5


class Pool:
    """Safe to share between threads or greenlets. It takes no lock, so a fork cannot strand one.
    Under gevent and eventlet, each real thread has connections of its own.

    An ordinary pool fails at once for a while after Redis has failed. A ``background`` pool belongs
    to one background thread, which has the time to try every request and to ask Sentinel often.
    What it learns reaches the other pools through their shared ``Server``.
    """

    def __init__(self, server: Server, *, background: bool = False) -> None:
        self.server = server
        self._background = background
        self._taken_at = monotonic()
        #: A stack with one entry for each connection that may be taken: an open connection, or None
        #: for one that has yet to be opened. A forked process must not use its parent's sockets.
        self._idle: Callable[[], list[Connection | None]] = threads.per_hub(
            lambda: [None] * server.address.max_connections
        )

    def command(self, *words: bytes | str | int) -> Any:
        return self.use(Connection.command, *words)

    def read_epoch(self) -> None:
        """Reads the server's epoch and ``INFO`` again, into ``server``."""
        self.use(Connection.read_epoch)

    def take(self) -> Connection:
        """Opens a connection for the caller to keep. Only for a pool that one thread uses."""
        self.close()
        connection: Connection = self.use(lambda new: new)
        self._idle()[-1] = None  # `use` has just put the connection back on top of the stack.
        return connection

    def close(self) -> None:
        """Closes the idle connections that the caller could use. Its next request opens one."""
        idle, taken = self._idle(), []
        with suppress(IndexError):  # Each is taken out first, so that no other thread uses it.
            while True:
                taken.append(idle.pop())
        idle.extend([None] * len(taken))
        for connection in filter(None, taken):
            connection.close()

    def use(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Calls ``action``, a method of ``Connection``, on an idle connection. If all are in use,
        it waits for one. Any failure of Redis is raised as ``Unavailable``."""
        server, idle = self.server, self._idle()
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
        reusable = None
        try:
            if connection and connection.node == server.node:
                try:
                    result = action(connection, *arguments)
                    reusable = connection
                except (redis.TimeoutError, TimeoutError):
                    raise
                except (redis.RedisError, OSError):
                    # The connection may be closed, lead to a former master, or have lost its
                    # scripts. Try once more on a new one, as every script is safe to run twice.
                    connection.close()
            if not reusable:
                connection = Connection(server)
                connection.read_epoch()
                result = action(connection, *arguments)
                reusable = connection
        except (redis.RedisError, OSError) as error:
            raise server.failed(error, monotonic() - started) from None
        finally:
            if connection and not reusable:  # The next request must not read a late reply.
                connection.close()
            idle.append(reusable)
        server.retry_at = 0
        return result
