"""Under ``"restart"``, a thread tells running bodies that a newer call has come."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from ..errors import JobReplaced
from ..locking import heartbeat
from ..runtime import threads
from ..store import Message, Store, Unavailable

#: Seconds between looks. One request serves all of a process's jobs.
_EVERY = 0.4

#: The stores that are watched, with the process that does so.
_watched: set[tuple[int, Store]] = set()


def can_restart(message: object) -> bool:
    """A step of a workflow is never replaced, and so never stopped."""
    return isinstance(message, Message) and bool(
        message.policy.restarts and message.rank and not message.is_step
    )


def watch(store: Store) -> None:
    if (os.getpid(), store) not in _watched:
        _watched.add((os.getpid(), store))
        threads.repeat(partial(_look, store, store.apart()))


def _look(store: Store, own: Store) -> float:
    leases = [
        lease
        for lease in heartbeat.leases()
        if lease.store is store and can_restart(lease.note) and not lease.stopped_by
    ]
    with suppress(Unavailable):
        for index in own.outranked([lease.note for lease in leases]):
            leases[index].stop(JobReplaced("a newer call of this job has come"))
    return _EVERY
