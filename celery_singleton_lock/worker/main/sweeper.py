"""The hourly sweep. Every worker asks for the turn, and one gets it."""

from __future__ import annotations

import logging
import random
from collections import Counter
from collections.abc import Callable
from functools import partial

from ...runtime import report, threads
from ...store import Store, Unavailable, admin, keys

EVERY = 3600.0
#: Soon enough for workers that never live an hour, and late enough to stay out of a deploy's way.
FIRST_AFTER = 60.0


def start(store: Store, until: Callable[[], bool]) -> None:
    own, first = store.for_background(), [FIRST_AFTER]

    def step() -> float:
        return (first.pop() if first else _turn(own)) + random.random() * FIRST_AFTER

    threads.repeat(step, until, name="sweeper", then=own.close)


def _turn(store: Store) -> float:
    """Returns the seconds until it is worth asking again."""
    try:
        store.pool.read_epoch()  # The eviction policy may have changed, and with it how keys end.
        if (policy := store.server.evicts_locks()) and not store.settings.allow_eviction:
            message = "Redis now has maxmemory-policy %s, and may evict a lock while its job runs."
            _log(logging.ERROR, "eviction", message, policy)
        mine, left = admin.claim_sweep(store, EVERY)
        if mine:
            _sweep(store)
    except Unavailable:
        return FIRST_AFTER
    return min(left, EVERY)


def _sweep(store: Store) -> None:
    fates = Counter[str]()
    for page in admin.sweep(store):
        for name, fate in page:
            fates[fate] += 1
            if fate == "deleted":
                # Where keys carry no TTL, markers end this way as a matter of course.
                level = logging.DEBUG if keys.is_marker(name) else logging.INFO
                _log(level, "swept", "Deleted %r, which had lapsed", keys.redacted(name))
    message = "Swept %d keys: %d deleted, %d repaired"
    _log(logging.INFO, "sweep", message, fates.total(), fates["deleted"], fates["repaired"])


def _log(level: int, action: str, message: str, *args: object) -> None:
    threads.in_foreground(partial(report.log, level, action, message, *args))
