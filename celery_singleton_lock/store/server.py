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

#: Redis's own eviction policies are built from these. A policy with any other name belongs to some
#: other server, and is assumed to evict any key, even if no `maxmemory` is set.
_ORDERS = ("lru", "lrm", "lfu", "random", "ttl")
_EVICT_KEYS_WITH_TTL = {f"volatile-{order}" for order in _ORDERS}
_EVICT_ANY_KEY = {f"allkeys-{order}" for order in _ORDERS if order != "ttl"}
#: After a failure, callers back off for this many times as long as the failed request took, so
#: that an outage costs them a fifth of their time at most. The second number caps that, in seconds.
_BACKOFF_FACTOR, _LONGEST_BACKOFF = 4, 10
#: The least seconds between two warnings on one subject.
_WARN_EVERY = 10


class Unavailable(Exception):
    """Redis did not answer, or refused. The script may or may not have run."""


class BadKey(Unavailable):
    """Redis works, but a key that this request needs cannot be read."""


def info_of(connection: Any, *section: str) -> dict[str, str]:
    """The fields of ``INFO``. Empty if the server refuses that command, as an ACL may."""
    connection.send_command("INFO", *section)
    try:
        lines = connection.read_response().decode().splitlines()
    except redis.ResponseError:
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


class Server:
    """Shared by all pools, threads and subscriptions of one store."""

    def __init__(self, settings: Settings) -> None:
        self.address = Address(settings)
        self._prefix = settings.prefix
        self.epoch_key = self.key(keys.EPOCH)
        #: The epoch as Redis stores it. Each script gets it, and refuses to run if it has changed.
        self.epoch = b""
        #: The first word of ``epoch``, which identifies it: the time at which the epoch began.
        self.epoch_id = ""
        #: The host and port of the master, as last located.
        self.node: Node | None = None
        self.info: dict[str, str] = {}
        #: The last error, for messages.
        self.failure = ""
        #: Until this time, only background threads try Redis. It is 0 once a request has succeeded.
        self.retry_at = 0.0
        self._warned_at: dict[str, float] = {}
        self._locate_every = settings.ttl / 3
        #: When Sentinel was last asked for the master, and the seconds for which callers then back
        #: off, which grow with the time that Sentinel took to answer.
        self._located_at, self._sentinel_backoff = monotonic(), 0.0

    def key(self, name: str) -> bytes:
        return self.keys([name])[0]

    def keys(self, names: Sequence[str]) -> list[bytes]:
        """The keys of these names as Redis has them, with the prefix."""
        return [(self._prefix + name).encode("utf-8", "surrogatepass") for name in names]

    def read_epoch(self, connection: Any) -> None:
        """Learns the epoch through this connection, starting a new one if Redis has forgotten."""
        self.info = info_of(connection)
        policy = self.info.get("maxmemory_policy", "")
        # Under a volatile-* policy, a TTL would let Redis evict a lock. Keys then get no TTL, and
        # the sweep deletes those that have lapsed.
        ttl_is_harmless = policy == "noeviction" or policy in _EVICT_ANY_KEY
        expiry = policy and ("ttl" if ttl_is_harmless else "sweep")
        known = self.epoch
        arguments = (self.epoch_key, known, self.info.get("run_id", ""), expiry)
        connection.send_command("EVAL", script("epoch").source, 1, *arguments)
        self.epoch = connection.read_response()
        self.epoch_id = self.epoch.split()[0].decode()
        if known and known.split()[0] != self.epoch.split()[0]:
            same_run_id = known.split(b" ")[3] == self.epoch.split(b" ")[3]
            self._warn(
                "forgot",
                "Redis at %s has forgotten its locks since this process last used it (%s). For one "
                "lease from then, running holders restore theirs and no other is granted.",
                "it was flushed" if same_run_id else "it restarted or failed over",
            )

    def follow_master(self, every: float | None = None) -> None:
        """Asks Sentinel for the master, unless it was asked within the last ``every`` seconds.

        After a planned failover, the old master goes on taking writes for a while. The default
        interval makes this process leave it well within the grace period, during which the new
        master grants nothing.
        """
        started = monotonic()
        pause = every or max(self._locate_every, self._sentinel_backoff)
        if self.address.moves and started > self._located_at + pause:
            self._located_at = started  # So that other threads do not all ask as well.
            with suppress(redis.RedisError):
                self.node = self.address.locate()
            self._located_at = monotonic()
            self._sentinel_backoff = _BACKOFF_FACTOR * (self._located_at - started)

    def evicts_locks(self) -> str | None:
        """The server's eviction policy if that may evict a lock, or else None."""
        policy = self.info.get("maxmemory_policy", "")
        never_full = policy in _EVICT_ANY_KEY and self.info.get("maxmemory") == "0"
        safe = policy == "noeviction" or policy in _EVICT_KEYS_WITH_TTL or never_full
        return policy if policy and not safe else None

    def failed(self, error: Exception, spent: float) -> Unavailable:
        """Notes a request that failed after ``spent`` seconds, and returns the error to raise. The
        back-off follows ``spent``: a refused connection is cheap to try again, unlike a timeout.
        """
        self.retry_at = monotonic() + min(_BACKOFF_FACTOR * spent, _LONGEST_BACKOFF)
        self.failure = f"{type(error).__name__}: {error}"
        if self._may_warn_of("unavailable"):
            self._warn(
                "unavailable",
                "Redis at %s cannot be used (%s). Calls are still published, "
                "and jobs wait until it is back.",
                self.failure,
            )
        return Unavailable(self.failure)

    def bad_key(self, kinds: Sequence[str]) -> BadKey:
        """Warns of keys that a script could not read, and returns the error to raise. Both give
        only each key's kind, because its name can contain a task's arguments."""
        for kind in filter(self._may_warn_of, kinds):
            self._warn(
                "bad_key",
                "Redis at %s has a key of the kind %r that cannot be read. Only the jobs that need "
                "it wait. `celery singleton list` names it: delete it, and they go on.",
                kind,
                kind=kind,
            )
        return BadKey(f"a key of the kind {kinds[0]!r} cannot be read")

    def _may_warn_of(self, subject: str) -> bool:
        if monotonic() < self._warned_at.get(subject, -math.inf) + _WARN_EVERY:
            return False
        self._warned_at[subject] = monotonic()
        return True

    def _warn(self, action: str, message: str, cause: str, **fields: object) -> None:
        where = self.address.describe(self.node)
        threads.call_outside_real_thread(
            lambda: report.log(logging.WARNING, action, message, where, cause, **fields)
        )
