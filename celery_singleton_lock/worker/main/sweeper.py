"""The hourly sweep, which deletes the keys that have lapsed and corrects the TTLs of others. Every
worker asks Redis whether it may sweep, and Redis lets one of them do so in each hour. A worker
whose app has no task that takes locks does not ask."""

from __future__ import annotations

import logging
import random
from collections import Counter
from collections.abc import Callable
from functools import partial

from ...runtime import report, threads
from ...store import Store, Unavailable, admin, keys

EVERY = 3600.0
#: Seconds from a worker's start to its first try. That is soon enough for workers that never live
#: an hour, and late enough to stay out of a deploy's way. Each pause gets up to as much as jitter.
FIRST_AFTER = 60.0


def start(store: Store, until: Callable[[], bool]) -> None:
    """Starts the worker's thread for sweeps, which has its own connection and ends when ``until``
    is true."""
    own, first = store.for_background(), [FIRST_AFTER]

    def step() -> float:
        """Returns the seconds until the next call. The first call does nothing but that."""
        return (first.pop() if first else _sweep_if_due(own)) + random.random() * FIRST_AFTER

    threads.repeat(step, until, name="sweeper", then=own.close)


def _sweep_if_due(store: Store) -> float:
    """Sweeps, unless another worker has within the hour. Returns the seconds until the next try.
    Every worker checks the eviction policy here, whether or not it sweeps."""
    try:
        # The eviction policy may have changed, which decides whether keys are given a TTL.
        store.pool.read_epoch()
        if (policy := store.server.evicts_locks()) and not store.settings.allow_eviction:
            message = "Redis now has maxmemory-policy %s, and may evict a lock while its job runs."
            _log(logging.ERROR, "eviction", message, policy)
        is_claimed, left = admin.claim_sweep(store, EVERY)
        if is_claimed:
            _sweep(store)
    except Unavailable:
        return FIRST_AFTER
    return min(left, EVERY)


def _sweep(store: Store) -> None:
    """Runs sweep.lua over all of the library's keys, also other apps' under the same prefix, and
    logs each deletion and the totals."""
    outcomes = Counter[str]()
    for page in admin.sweep(store):
        for name, outcome in page:
            outcomes[outcome] += 1
            if outcome == "deleted":
                # Where keys get no TTL, a sweep deletes every marker, which is not worth INFO.
                level = logging.DEBUG if keys.is_marker(name) else logging.INFO
                _log(level, "swept", "Deleted %r, which had lapsed", keys.redacted(name))
    message = "Swept %d keys: %d deleted, %d repaired"
    _log(
        logging.INFO, "sweep", message, outcomes.total(), outcomes["deleted"], outcomes["repaired"]
    )


def _log(level: int, action: str, message: str, *args: object) -> None:
    """Under gevent and eventlet, logging's locks are green, and this real thread must not take
    them. So the line is logged from outside it."""
    threads.call_outside_real_thread(partial(report.log, level, action, message, *args))
