"""How workers learn which of them have a free pool slot. While a worker has one, it subscribes to
a Redis channel for each of its queues. The others count that channel's subscribers."""

from __future__ import annotations

from time import monotonic
from typing import Any

from ...store import Store, Wakeups
from ..patches.worker_state import WorkerState

#: Seconds for which Redis may still count this worker after it has unsubscribed, because it
#: unsubscribes on one connection and counts on another.
_UNSUBSCRIBE_TAKES = 0.02


class IdleWorkers:
    """Announces whether this worker has a free pool slot, and counts the other workers that have.
    It uses the locks' Redis, whatever the broker is. Call it under the waiters' mutex."""

    def __init__(self, store: Store, wakeups: Wakeups, consumer: Any) -> None:
        self._store, self._wakeups, self._celery = store, wakeups, WorkerState(consumer)
        self._namespace = _broker_namespace(consumer)
        #: What this worker last told Redis of itself.
        self.is_this_one_idle = False
        self._unsubscribed_at = 0.0

    def announce(self, *, is_idle: bool) -> None:
        """Subscribes to the idle channel of each of this worker's queues, or unsubscribes from all.
        Nothing is published: other workers count the subscribers."""
        if self.is_this_one_idle and not is_idle:
            self._unsubscribed_at = monotonic()
        self.is_this_one_idle = is_idle
        queues = self._celery.queues() if is_idle else ()
        self._wakeups.announce_idle([self._namespace + queue for queue in queues])

    def count(self, queue: str) -> int:
        """How many other workers consume this queue and have at least one free pool slot. It asks
        Redis, and may raise ``Unavailable``. A worker that has just become busy may count until its
        next tick."""
        is_counted = (
            self.is_this_one_idle or monotonic() < self._unsubscribed_at + _UNSUBSCRIBE_TAKES
        )
        return max(self._store.idle_workers(self._namespace + queue) - is_counted, 0)


def _broker_namespace(consumer: Any) -> str:
    """What tells a worker's queues from those of the same name in another app on its broker: the
    virtual host or database, and the key prefix. It is empty where both are the default."""
    address = consumer.conninfo
    virtual_host = str(address.virtual_host or "").strip("/")
    prefix = address.transport_options.get("global_keyprefix") or ""
    return prefix if virtual_host in ("", "0") else f"{virtual_host}/{prefix}"
