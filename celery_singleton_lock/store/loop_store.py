"""The store that Celery's loop uses. While that loop waits, none of the worker's tasks can start.

So the loop never connects and never retries. It uses one connection that the connector thread has
opened for it, and waits only briefly for each reply. After any failure it has no connection, so its
requests fail at once, until the connector has reached Redis again.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Concatenate, ParamSpec

import redis

from ..runtime import threads
from .connection import Connection
from .pool import Pool
from .server import BadKey, Server, Unavailable
from .store import Store
from .wakeups import Wakeups

P = ParamSpec("P")

#: The least and the most seconds for which the loop waits for a reply. In between, the limit
#: follows how long replies have lately taken, so that a distant or busy server can still be used.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 2.0
#: Each quick reply shortens the limit by this factor. It falls slowly, because on a busy machine
#: slow replies come now and then, and each that misses the limit costs a new connection.
_DECAY = 0.99
#: Seconds between the connector's checks for work, and between its tries to connect.
_CHECK_EVERY, _CONNECT_EVERY = 0.05, 0.25
#: The most seconds for which a starting worker waits for its connection, and a stopping worker
#: for its queued writes to be sent.
_LONGEST_BLOCK = 10.0


class _LoopPool(Pool):
    """A pool of one connection, which it never opens itself. Threads and greenlets take turns."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.connection: Connection | None = None
        #: Writes that failed on the loop. Until the connector has sent them, every request is
        #: refused, so that Redis sees all of them in the order in which they were made.
        self.unsent = threads.WriteQueue[Callable[[Store], object]]()
        self._mutex = threading.Lock()
        self._reply_within = _SHORTEST_WAIT

    def is_ready(self) -> bool:
        return self.connection is not None and not self.unsent

    def use(self, action: Callable[..., Any], *arguments: Any) -> Any:
        # The mutex has a timeout because the caller may be a signal handler that has interrupted a
        # request in this same thread, and would otherwise wait for itself for ever.
        if not (self.is_ready() and self._mutex.acquire(timeout=self._reply_within)):
            raise Unavailable(self.server.failure or "not connected")
        connection, started, has_answered = self.connection, monotonic(), False
        try:
            if not connection or connection.node != self.server.node:
                raise Unavailable("not connected to the master")
            connection.reply_within = self._reply_within
            result = action(connection, *arguments)
            has_answered = True
            self._set_reply_limit(max(2 * (monotonic() - started), self._reply_within * _DECAY))
            return result
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.TimeoutError):
                self._set_reply_limit(2 * self._reply_within)
            elif _is_refusal(error):
                # The connector will connect without trouble and log nothing, so log it here.
                raise self.server.failed(error, 0) from None
            raise Unavailable(type(error).__name__) from None
        finally:
            if connection and not has_answered:  # The next request must not read a late reply.
                self.close()
            self._mutex.release()

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def _set_reply_limit(self, seconds: float) -> None:
        self._reply_within = min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT)


def _is_refusal(error: Exception) -> bool:
    """Whether Redis answered and refused, as when it is full or read-only. A flushed script cache
    does not count, because a new connection mends that."""
    lost_its_scripts = isinstance(error, redis.exceptions.NoScriptError)
    return isinstance(error, redis.ResponseError) and not lost_its_scripts


def _now_or_later(
    write: Callable[Concatenate[Store, P], object],
) -> Callable[Concatenate[LoopStore, P], None]:
    """Wraps a write of ``Store``: if Redis is unavailable, the write is queued for the connector.
    The failed try may have reached Redis, so the write must be safe to make twice."""

    def method(store: LoopStore, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            write(store, *args, **kwargs)
        except BadKey:
            raise
        except Unavailable:
            store.pool.unsent.add(lambda other: write(other, *args, **kwargs))

    return method


class LoopStore(Store):
    """A request whose answer is needed raises ``Unavailable`` unless ``is_ready()``. The writes
    that are listed below never do: they are queued, and sent in order once Redis is back."""

    pool: _LoopPool

    def __init__(self, store: Store) -> None:
        super().__init__(store.settings, _LoopPool(store.server))
        self._background = Store.for_background(store)
        self._wakeups: Wakeups | None = None
        self._thread: threading.Thread | None = None
        self._connect_at, self._is_closed = 0.0, False

    save_turns = _now_or_later(Store.save_turns)
    leave_lines = _now_or_later(Store.leave_lines)
    revoke = _now_or_later(Store.revoke)
    mark_closing = _now_or_later(Store.mark_closing)  # type: ignore[assignment]
    finish = _now_or_later(Store.finish)
    block_copies = _now_or_later(Store.block_copies)
    drop_copies = _now_or_later(Store.drop_copies)
    delete_markers = _now_or_later(Store.delete_markers)

    def start(self) -> None:
        """Starts the connector, and waits for its first try to connect."""
        self._thread = threads.start(self._run_connector, "connector")
        self.wait_until_ready()

    def close(self) -> None:
        """Waits for the queued writes, and then ends the connector and its connections."""
        if self._thread and not self._is_closed:
            self.wait_until_ready()
            self._is_closed = True
            self._thread.join(2 * _CONNECT_EVERY)  # The thread may be stuck on a silent server.

    def is_ready(self) -> bool:
        return self.pool.is_ready()

    def wait_until_ready(self) -> None:
        """Blocks until the store is ready, or Redis is known to be down. Call it only as a worker
        starts or stops, because it would stall a loop that is handling messages."""
        deadline = monotonic() + _LONGEST_BLOCK
        while not (self.is_ready() or self.server.retry_at) and monotonic() < deadline:
            time.sleep(0.01)

    def wakeups(self, waiter: str) -> Wakeups:
        """Returns a subscription without connecting. The connector keeps the one that was returned
        last subscribed, so the loop only has to call ``receive``."""
        self._wakeups = Wakeups(self.server, self.settings.prefix, waiter)
        return self._wakeups

    # The rest runs in the connector. Under gevent and eventlet that is a greenlet, because a green
    # socket cannot be used outside the real thread that opened it.

    def _run_connector(self) -> None:
        while not self._is_closed:
            threads.log_errors(self._reconnect)
            time.sleep(_CHECK_EVERY)
        self.pool.close()

    def _reconnect(self) -> None:
        """Sends the queued writes, and replaces the loop's connection and subscription if lost."""
        self.server.follow_master()
        if not self.is_ready() and monotonic() >= self._connect_at:
            self._connect_at = monotonic() + _CONNECT_EVERY
            with suppress(Unavailable):
                self.pool.unsent.send_all(self._send, retry_on=Unavailable)
                if not self.pool.connection:
                    connection = self._background.pool.take()
                    self._subscribe()  # Before the loop can line up, so that it misses no wake-up.
                    self.pool.connection = connection
            self._background.close()
        self._subscribe()

    def _subscribe(self) -> None:
        if self._wakeups:
            self._wakeups.subscribe()

    def _send(self, write: Callable[[Store], object]) -> None:
        with suppress(BadKey):  # It has been logged, and must not hold up the later writes.
            write(self._background)
