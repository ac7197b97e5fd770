"""The store for Celery's loop, which all of a worker's tasks depend on.

The loop never connects and never retries. It uses one connection that a thread has opened for it,
and waits only briefly for each reply. After any failure it has no connection, so its requests fail
at once, until that thread has reached Redis again.
"""

from __future__ import annotations

import threading
import time
from collections import deque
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
_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 2.0
#: Seconds between the thread's looks for work, and between its tries to connect.
_LOOK_EVERY, _CONNECT_EVERY = 0.05, 0.25
#: The most seconds for which a worker's start waits for its connection, and its end for its writes.
_MOST_TO_SETTLE = 10.0


class _LoopPool(Pool):
    """Lends out the one connection that it was given. Threads and greenlets take turns at it."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.connection: Connection | None = None
        #: Writes that have yet to reach Redis, oldest first. No request may pass them.
        self.unsent: deque[Callable[[Store], None]] = deque()
        self._mutex = threading.Lock()
        self._reply_within = _SHORTEST_WAIT

    def is_ready(self) -> bool:
        return self.connection is not None and not self.unsent

    def use(self, action: Callable[..., Any], *arguments: Any) -> Any:
        # A signal handler may have interrupted a request, and would wait for the mutex for ever.
        if not (self.is_ready() and self._mutex.acquire(timeout=self._reply_within)):
            raise Unavailable(self.server.failure or "not connected")
        connection, started, has_answered = self.connection, monotonic(), False
        try:
            if not connection or connection.node != self.server.node:
                raise Unavailable("not connected to the master")
            connection.reply_within = self._reply_within
            result = action(connection, *arguments)
            has_answered = True
            self._expect(max(2 * (monotonic() - started), self._reply_within / 2))
            return result
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.TimeoutError):
                self._expect(2 * self._reply_within)
            elif _is_refusal(error):  # The thread will connect without trouble, and log nothing.
                raise self.server.failed(error, 0) from None
            raise Unavailable(type(error).__name__) from None
        finally:
            if connection and not has_answered:  # It may have a reply on its way.
                self.close()
            self._mutex.release()

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def _expect(self, seconds: float) -> None:
        self._reply_within = min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT)


def _is_refusal(error: Exception) -> bool:
    lost_its_scripts = isinstance(error, redis.exceptions.NoScriptError)
    return isinstance(error, redis.ResponseError) and not lost_its_scripts


def _now_or_later(
    write: Callable[Concatenate[Store, P], None],
) -> Callable[Concatenate[LoopStore, P], None]:
    """The same method, but the thread sends what the loop could not. Each is safe to send twice."""

    def method(store: LoopStore, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            write(store, *args, **kwargs)
        except BadKey:
            raise
        except Unavailable:
            store.pool.unsent.append(lambda other: write(other, *args, **kwargs))

    return method


class LoopStore(Store):
    """A request whose answer is needed raises ``Unavailable`` whenever it is not ``ready``. The
    others are kept, and are sent in their order before the loop gets its next connection."""

    pool: _LoopPool

    def __init__(self, store: Store) -> None:
        super().__init__(store.settings, _LoopPool(store.server))
        self._background = Store.for_background(store)
        self._wakeups: Wakeups | None = None
        self._thread: threading.Thread | None = None
        self._connect_at, self._is_closed = 0.0, False

    give_back = _now_or_later(Store.give_back)
    leave_lines = _now_or_later(Store.leave_lines)
    revoke = _now_or_later(Store.revoke)
    mark_closing = _now_or_later(Store.mark_closing)
    finish = _now_or_later(Store.finish)
    block_copies = _now_or_later(Store.block_copies)
    delete_markers = _now_or_later(Store.delete_markers)

    def start(self) -> None:
        self._thread = threads.start(self._serve, "connector")
        self.settle()

    def close(self) -> None:
        """Ends the thread and its connections."""
        if self._thread and not self._is_closed:
            self.settle()
            self._is_closed = True
            self._thread.join(2 * _CONNECT_EVERY)  # It may be stuck on a silent server.

    def is_ready(self) -> bool:
        return self.pool.is_ready()

    def settle(self) -> None:
        """Waits until it is ready, or Redis is known to be down. Not for a loop that is serving."""
        deadline = monotonic() + _MOST_TO_SETTLE
        while not (self.is_ready() or self.server.retry_at) and monotonic() < deadline:
            time.sleep(0.01)

    def wakeups(self, waiter: str) -> Wakeups:
        """The thread keeps the newest subscribed, so the loop only has to ``receive``."""
        self._wakeups = Wakeups(self.server, self.settings.prefix, waiter)
        return self._wakeups

    # In the thread. Under gevent and eventlet it is a greenlet, because a socket cannot be used
    # outside the real thread that opened it.

    def _serve(self) -> None:
        while not self._is_closed:
            threads.log_errors(self._restore)
            time.sleep(_LOOK_EVERY)
        self.pool.close()

    def _restore(self) -> None:
        self.server.follow_master()
        if not self.is_ready() and monotonic() >= self._connect_at:
            self._connect_at = monotonic() + _CONNECT_EVERY
            with suppress(Unavailable):
                self._send_unsent()
                if not self.pool.connection:
                    connection = self._background.pool.take()
                    self._subscribe()  # First, so that the loop's tickets miss no wake-up.
                    self.pool.connection = connection
            self._background.close()
        self._subscribe()

    def _subscribe(self) -> None:
        if self._wakeups:
            self._wakeups.subscribe()

    def _send_unsent(self) -> None:
        unsent = self.pool.unsent
        while unsent:
            write = unsent.popleft()
            try:
                write(self._background)
            except BadKey:
                pass  # It has been logged, and must not hold up the rest.
            except Unavailable:
                unsent.appendleft(write)
                raise
