"""How the registry reaches a Redis broker: its keys, its scripts, and the log of its failures."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal

from redis import Redis

from ....runtime import report, threads
from ....store.scripts import ScriptRunner, script
from ...patches import kombu_redis

#: The most messages that one run of a script handles. Each message blocks Redis for about 10 µs. It
#: is also how many acknowledgements a ``Registry`` remembers for a failover.
BATCH = 5000
#: Seconds before a failure that goes on is logged again.
_LOG_EVERY = 30

#: Where in its queue a message is put as it leaves ``unacked``. "nowhere" deletes it.
Place = Literal["nowhere", "front", "back"]


class RegistryClient:
    """Runs the registry's scripts through a connection pool that kombu has made. Only such a pool
    has all of the broker's settings, and under Sentinel it finds the master."""

    def __init__(self, channel: Any, pool: Any) -> None:
        self._redis: Any = Redis(connection_pool=pool)
        self._prefix: str = channel.global_keyprefix
        self._unacked = self.key(channel.unacked_key)
        self._shared_keys = [
            self._unacked,
            self.key(channel.unacked_index_key),
            f"{self._unacked}.holders",
            f"{self._unacked}.latest",
        ]
        self.visibility_timeout = float(channel.visibility_timeout)
        self._scripts = ScriptRunner(resend=True)

    def disconnect(self) -> None:
        """Closes the pool's connections, also those to Sentinels. The next request reconnects."""
        pool = self._redis.connection_pool
        pool.disconnect()
        for sentinel in pool.sentinel_manager.sentinels if hasattr(pool, "service_name") else ():
            sentinel.connection_pool.disconnect()

    def key(self, name: str) -> str:
        """What Redis calls the key that kombu knows by this name."""
        return self._prefix + name

    def run(
        self, name: str, worker: str, *args: Any, lists: Sequence[str] = (), connection: Any = None
    ) -> Any:
        """Runs a script of the ``lua/`` beside this file on the entries of ``worker``. ``lists``
        become KEYS[6] and on: the lists that it may push to and any other key of its own, which
        Redis wants declared. ``connection`` is an idle one of kombu's, to use in place of one from
        the pool."""
        keys = [*self._shared_keys, self._held_by(worker), *lists]
        return self._scripts.run(name, self._send, connection, len(keys), *keys, worker, *args)

    def _send(self, name: str, by_hash: bool, connection: Any, *words: Any) -> Any:
        """Sends one EVALSHA or EVAL for the ``ScriptRunner``, which chooses between them, and sends
        the source if the server lacks the script."""
        command, source_or_hash = script(name, __package__).command(by_hash)
        # Only the pool's client carries out the transport option ``retry_on_timeout``.
        if connection and not connection.retry_on_timeout:
            connection.send_command(command, source_or_hash, *words)
            return connection.read_response()
        return self._redis.execute_command(command.decode(), source_or_hash, *words)

    def delete(self, key: str) -> None:
        """``Registry.push_back`` deletes its key by this. The name must have its prefix already."""
        self._redis.delete(key)

    def entries_of(self, worker: str) -> list[str]:
        """The worker's entries, in the order in which their messages arrived."""
        return [entry.decode() for entry in self._redis.zrange(self._held_by(worker), 0, -1)]

    def remove(
        self, worker: str, entries: Sequence[str], place: Place = "nowhere", if_dead: bool = False
    ) -> int:
        """Removes the worker's entries, pushes their messages to ``place`` in their queues, and
        returns how many were pushed. The last is pushed first, which keeps their order at the
        front. With ``if_dead``, nothing happens unless the worker's lease has lapsed. An entry that
        is gone is skipped, so this is safe to repeat."""
        batches = [entries[start : start + BATCH] for start in range(0, len(entries), BATCH)]
        moved = 0
        for batch in reversed(batches):
            queues = list({json.loads(entry)[1] for entry in batch})
            moved += self.run("remove", worker, place, int(if_dead), *batch[::-1], lists=queues)
        return moved

    def _held_by(self, worker: str) -> str:
        """The key of this worker's entries, which is KEYS[5] of each script. A worker that recovers
        a dead one passes that one's name."""
        return f"{self._unacked}.held.{worker}"


class BackgroundClient:
    """Gives one background thread a client with its own pool, for the server that Celery has
    connected to last. The pool is not closed with kombu's channel, so writes can go on.

    Only that thread calls ``get`` and ``disconnect``: under gevent and eventlet, a socket belongs
    to the thread that opened it.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._newest: RegistryClient
        self._in_use: RegistryClient | None = None

    def use_settings_of(self, channel: Any) -> None:
        """Has the next ``get`` switch to this channel's server. It opens no connection."""
        self._newest = RegistryClient(channel, kombu_redis.new_pool(channel, self._timeout))

    def get(self) -> RegistryClient:
        """The client for the newest settings. When those have changed, it first closes the
        connections of the one before."""
        if (newest := self._newest) is not self._in_use:
            self.disconnect()
            self._in_use = newest
        return newest

    def disconnect(self) -> None:
        """Closes the connections of the client that ``get`` returned last. It can reconnect."""
        if self._in_use:
            self._in_use.disconnect()


class FailureLog:
    """Logs failed requests as warnings, at most once in ``_LOG_EVERY`` for each purpose and class
    of error. Any thread may use it."""

    def __init__(self) -> None:
        self._logged_at: dict[tuple[str, type], float] = {}

    def note(self, purpose: str, error: Exception) -> None:
        """``purpose`` completes the sentence "This worker could not ..."."""
        kind, now = (purpose, type(error)), monotonic()
        if now >= self._logged_at.get(kind, -math.inf) + _LOG_EVERY:
            self._logged_at[kind] = now
            text = "This worker could not %s on the Redis broker (%s: %s)."
            facts = (purpose, type(error).__name__, str(error))
            threads.call_outside_real_thread(
                partial(report.log, logging.WARNING, "broker_write_failed", text, *facts)
            )
