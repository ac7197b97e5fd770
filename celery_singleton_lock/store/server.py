"""What a process knows of its Redis server: which epoch it is in, and whether it answers."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import redis

from ..config.settings import Settings
from ..runtime import report, threads
from . import keys
from .address import Address, Node
from .scripts import script

#: Redis's own eviction policies. Those of other servers may evict any key, by limits of their own.
_ORDERS = ("lru", "lrm", "lfu", "random", "ttl")
_EVICT_KEYS_WITH_TTL = {f"volatile-{order}" for order in _ORDERS}
_EVICT_ANY_KEY = {f"allkeys-{order}" for order in _ORDERS if order != "ttl"}
#: After a failure, callers leave the server alone for this many times what the failure took, so
#: that an outage costs them a fifth of their time at most; but for no more than this many seconds.
_REST_TIMES, _LONGEST_REST = 4, 10
_WARN_EVERY = 10


class Unavailable(Exception):
    """Redis did not answer, or refused. The script may or may not have run."""


class BadKey(Unavailable):
    """Redis works, but a key that this request needs cannot be read."""


def info_of(connection: Any, *section: str) -> dict[str, str]:
    """``INFO``, or nothing where the server bars it."""
    connection.send_command("INFO", *section)
    try:
        lines = connection.read_response().decode().splitlines()
    except redis.ResponseError:
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


class Server:
    def __init__(self, settings: Settings) -> None:
        self.address = Address(settings)
        self._prefix = settings.prefix
        self.epoch_key = self.key(keys.EPOCH)
        self.epoch = b""
        #: The part of that which names it.
        self.born = ""
        self.node: Node | None = None
        self.info: dict[str, str] = {}
        self.failure = ""
        #: Until then, those who cannot afford to wait do not try.
        self.retry_at = 0.0
        self._warned_at: dict[str, float] = {}
        self._locate_every = settings.ttl / 3
        #: When Sentinel was last asked for the master, and for how long it is not to be again.
        self._located_at, self._sentinel_rest = monotonic(), 0.0

    def key(self, name: str) -> bytes:
        return (self._prefix + name).encode("utf-8", "surrogatepass")

    def read_epoch(self, connection: Any) -> None:
        """Learns the epoch through this connection, starting a new one if Redis has forgotten."""
        self.info = info_of(connection)
        policy = self.info.get("maxmemory_policy", "")
        ttl_is_harmless = policy == "noeviction" or policy in _EVICT_ANY_KEY
        expiry = policy and ("ttl" if ttl_is_harmless else "sweep")
        known = self.epoch
        arguments = (self.epoch_key, known, self.info.get("run_id", ""), expiry)
        connection.send_command("EVAL", script("epoch").source, 1, *arguments)
        self.epoch = connection.read_response()
        self.born = self.epoch.split()[0].decode()
        if known and known.split()[0] != self.epoch.split()[0]:
            same = known.split(b" ")[3] == self.epoch.split(b" ")[3]
            self._warn(
                "forgot",
                "Redis at %s has forgotten its locks since this process last used it (%s). For one "
                "lease from then, running holders restore theirs and no other is granted.",
                "it was flushed" if same else "it restarted or failed over",
            )

    def follow_master(self, every: float | None = None) -> None:
        """Asks Sentinel for the master, unless it was asked within that many seconds.

        After a planned failover the old master goes on taking writes for a while. The default
        interval ends its use well within the grace period, in which the new one grants nothing.
        """
        started = monotonic()
        pause = every or max(self._locate_every, self._sentinel_rest)
        if self.address.moves and started > self._located_at + pause:
            self._located_at = started  # So that other threads do not all ask as well.
            with suppress(redis.RedisError):
                self.node = self.address.locate()
            self._located_at = monotonic()
            self._sentinel_rest = _REST_TIMES * (self._located_at - started)

    def evicts_locks(self) -> str | None:
        """The eviction policy, unless it is known to leave locks alone."""
        policy = self.info.get("maxmemory_policy", "")
        never_full = policy in _EVICT_ANY_KEY and self.info.get("maxmemory") == "0"
        safe = policy == "noeviction" or policy in _EVICT_KEYS_WITH_TTL or never_full
        return policy if policy and not safe else None

    def failed(self, error: Exception, spent: float) -> Unavailable:
        # A refused connection is cheap to try again. A timeout is not.
        self.retry_at = monotonic() + min(_REST_TIMES * spent, _LONGEST_REST)
        self.failure = f"{type(error).__name__}: {error}"
        if self._is_news("unavailable"):
            self._warn(
                "unavailable",
                "Redis at %s cannot be used (%s). Calls are still published, "
                "and jobs wait until it is back.",
                self.failure,
            )
        return Unavailable(self.failure)

    def bad_key(self, kinds: Sequence[str]) -> BadKey:
        """Only a key's kind is told, as its name can hold a task's arguments."""
        for kind in filter(self._is_news, kinds):
            self._warn(
                "bad_key",
                "Redis at %s has a key of the kind %r that cannot be read. Only the jobs that need "
                "it wait. `celery singleton list` names it: delete it, and they go on.",
                kind,
                kind=kind,
            )
        return BadKey(f"a key of the kind {kinds[0]!r} cannot be read")

    def _is_news(self, subject: str) -> bool:
        if monotonic() < self._warned_at.get(subject, -math.inf) + _WARN_EVERY:
            return False
        self._warned_at[subject] = monotonic()
        return True

    def _warn(self, action: str, message: str, cause: str, **fields: object) -> None:
        where = self.address.describe(self.node)
        threads.in_foreground(
            lambda: report.log(logging.WARNING, action, message, where, cause, **fields)
        )
