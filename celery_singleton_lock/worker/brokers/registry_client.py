"""How the registry reaches a Redis broker: its keys, its scripts, and the log of its failures."""

from __future__ import annotations

import copy
import json
import logging
import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal

from redis import Redis

from ...runtime import report, threads
from ...store.scripts import ScriptRunner, script

#: Messages in one script, which blocks Redis for some 10 µs each.
BATCH = 5000
#: Seconds before a failure that goes on is logged again.
_LOG_EVERY = 30

#: Where a message goes as it leaves ``unacked``.
Place = Literal["nowhere", "front", "back"]


class RegistryClient:
    """Runs the registry's scripts through one of kombu's pools, which alone knows how to reach the
    server: under Sentinel, it looks for the master."""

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

    @classmethod
    def with_own_pool(cls, channel: Any, timeout: float) -> RegistryClient:
        """A client with the channel's settings that outlasts the channel. It connects on use."""
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        settings = copy.copy(channel)
        vars(settings).update(timeouts, health_check_interval=0)  # A check would add a PING.
        if given := getattr(channel, "sentinel_kwargs", None):  # These replace the timeouts above.
            settings.sentinel_kwargs = timeouts | given
        return cls(channel, settings._get_pool())

    def disconnect(self) -> None:
        pool = self._redis.connection_pool
        pool.disconnect()
        for sentinel in pool.sentinel_manager.sentinels if hasattr(pool, "service_name") else ():
            sentinel.connection_pool.disconnect()

    def key(self, name: str) -> str:
        """What Redis calls the key that kombu knows by this name."""
        return self._prefix + name

    def run(self, name: str, holder: str, *args: Any, lists: Sequence[str] = ()) -> Any:
        """Runs a script of ``lua/``. ``lists`` are the keys of the lists that it may push to."""
        keys = [*self._shared_keys, self._held_by(holder), *lists]
        return self._scripts.run(name, self._send, len(keys), *keys, holder, *args)

    def _send(self, name: str, by_hash: bool, *words: Any) -> Any:
        command, source_or_hash = script(name, __package__).command(by_hash)
        return self._redis.execute_command(command.decode(), source_or_hash, *words)

    def entries_of(self, holder: str) -> list[str]:
        """In the order of their arrival."""
        return [entry.decode() for entry in self._redis.zrange(self._held_by(holder), 0, -1)]

    def remove(
        self, holder: str, entries: Sequence[str], place: Place = "nowhere", if_dead: bool = False
    ) -> int:
        """Returns how many went back to a queue. The last of ``entries`` is pushed first."""
        batches = [entries[start : start + BATCH] for start in range(0, len(entries), BATCH)]
        moved = 0
        for batch in reversed(batches):
            queues = list({json.loads(entry)[1] for entry in batch})
            moved += self.run("remove", holder, place, int(if_dead), *batch[::-1], lists=queues)
        return moved

    def _held_by(self, holder: str) -> str:
        return f"{self._unacked}.held.{holder}"


class ThreadsClient:
    """The client of one background thread, which follows Celery from connection to connection.

    Only that thread calls ``get`` and ``disconnect``: under gevent and eventlet, a socket belongs
    to the thread that opened it.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._newest: RegistryClient
        self._in_use: RegistryClient | None = None

    def follow(self, channel: Any) -> None:
        self._newest = RegistryClient.with_own_pool(channel, self._timeout)

    def get(self) -> RegistryClient:
        if (newest := self._newest) is not self._in_use:
            self.disconnect()
            self._in_use = newest
        return newest

    def disconnect(self) -> None:
        if self._in_use:
            self._in_use.disconnect()


class FailureLog:
    """Logs each request that fails, but not each retry. Any thread may use it."""

    def __init__(self) -> None:
        self._logged_at: dict[tuple[str, type], float] = {}

    def note(self, purpose: str, error: Exception) -> None:
        """``purpose`` completes the sentence "This worker could not ..."."""
        kind, now = (purpose, type(error)), monotonic()
        if now >= self._logged_at.get(kind, -math.inf) + _LOG_EVERY:
            self._logged_at[kind] = now
            text = "This worker could not %s on the Redis broker (%s: %s)."
            facts = (purpose, type(error).__name__, str(error))
            threads.in_foreground(
                partial(report.log, logging.WARNING, "broker_write_failed", text, *facts)
            )
