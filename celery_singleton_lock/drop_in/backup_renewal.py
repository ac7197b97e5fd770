"""Renews the leases that their usual thread has not renewed in time.

That thread uses the backend's client. It stops while a body does not yield under gevent or
eventlet, and while the client waits on a connection that has gone silent. So this code runs in a
real thread, and opens a connection of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

if TYPE_CHECKING:
    from .key_lease import KeyLease


def renew_overdue(leases: Iterable[KeyLease]) -> None:
    by_pool = defaultdict(list)
    for lease in leases:
        # Sentinel and Cluster find their servers through the client's own sockets, which under
        # gevent and eventlet a real thread must not use. A Cluster client has no single pool.
        pool = getattr(lease.client, "connection_pool", None)
        if pool and not isinstance(pool, redis.SentinelConnectionPool) and lease.is_overdue():
            by_pool[pool].append(lease)
    for pool, overdue in by_pool.items():
        with suppress(redis.RedisError):
            _renew_on_new_connection(pool, overdue)


def _renew_on_new_connection(pool: Any, leases: list[KeyLease]) -> None:
    own: dict[str, Any] = {"retry": Retry(NoBackoff(), 0)}
    own["socket_timeout"] = own["socket_connect_timeout"] = leases[0].seconds / 4
    connection, sent_at = pool.connection_class(**pool.connection_kwargs | own), monotonic()
    try:
        commands = [("EVAL", *lease.renewal()) for lease in leases]
        connection.send_packed_command(connection.pack_commands(commands))
        for lease in leases:
            lease.note_renewal(sent_at, is_held=bool(connection.read_response()))
    finally:
        connection.disconnect()
