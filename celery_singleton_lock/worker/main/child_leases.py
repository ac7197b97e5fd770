"""The main process renews and releases the leases of its prefork children, forked or spawned.

A child cannot renew its leases while it is in C code that holds the GIL, and cannot release them
once it has been killed. Each child lists its leases in a ``SharedLeaseTable``, which this reads. A
child still renews its own leases as well, and only the child learns that it has lost one.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ...locking import heartbeat, interrupt, lease
from ...locking.lease_table import Entry, SharedLeaseTable
from ...runtime import threads
from ...store import Message, Store, Unavailable, cancelling

#: Seconds between reads of the children's tables.
_TICK = 0.1
#: Seconds between requests that ask whether a child's job was cancelled.
_CHECK_CANCELS_EVERY = 0.5


def _is_dead(pid: int) -> bool:
    """Also true of a zombie, since Celery reaps no child while it is reconnecting to the broker."""
    if hasattr(os, "waitid"):  # macOS has it from Python 3.13.
        with suppress(ChildProcessError):  # It was reaped, or its parent is a fork server.
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):  # The latter: another user has that pid now.
        return True
    return False


class ChildLeaseRenewer:
    """A thread of a prefork parent that renews the leases of live children, and releases those of
    dead ones. The leases of ``hold()`` count too. It also asks Redis whether a child's job was
    cancelled, and signals that child. It lasts as long as the worker."""

    def __init__(self, store: Store, until: Callable[[], bool]) -> None:
        self._store, self._background = store, store.for_background()
        #: Keyed by the child's billiard ``Process``, whose ``pid`` is None until it has started.
        self._tables: dict[Any, SharedLeaseTable] = {}
        #: By token, when each lease was first seen or last renewed from here.
        self._renewed_at: dict[str, float] = {}
        self._check_epoch_at = self._check_cancels_at = 0.0
        threads.repeat(self._renew_and_release, until, name="children", then=self._background.close)

    def add_child(self, process: Any) -> SharedLeaseTable:
        """Is called before the child starts, and returns the table in which it is to list its
        leases. ``release_dead`` forgets the table once the child is dead."""
        table = self._tables[process] = SharedLeaseTable.create()
        return table

    def entries_of(self, pid: int | None) -> list[Entry]:
        """The leases that the child with this process id holds now. The list is also empty in the
        instant in which the child rewrites its table."""
        tables = self._tables.copy().items()
        return [entry for child, table in tables if child.pid == pid for entry in table.read()]

    def release_dead(self, store: Store | None = None) -> None:
        """Frees the locks of every dead child, and tells Redis that its jobs have died. This is
        what frees them after a hard time limit or a terminate. It does nothing to their messages.

        The thread calls it at each tick, ``Watcher`` when the pool has lost a job, and both
        bootsteps at a shutdown. A caller that must not wait for a connection passes its own
        ``store``.
        """
        for child, table in self._tables.copy().items():
            if child.pid and _is_dead(child.pid):
                for holder, message in table.read():
                    release_call = partial(Store.release, holder=holder)
                    if message:
                        release_call = partial(
                            Store.finish, holder=holder, message=message, outcome="died"
                        )
                    lease.release(store or self._store, release_call)
                self._tables.pop(child, None)

    def _signal_cancelled_jobs(self, store: Store) -> None:
        """Asks Redis about all children's jobs at once, so that each child need not poll. A child
        that is signalled asks for itself, since it may have begun another job meanwhile. The signal
        itself stops nothing. A lease of ``hold()`` has no message, and is not asked about."""
        tables = self._tables.copy().items()
        jobs = [
            (child.pid, cancelling.about_running(holder, message))
            for child, table in tables
            for holder, message in table.read()
            if isinstance(message, Message)
        ]
        for index in cancelling.find_cancelled(store, [question for _, question in jobs]):
            with suppress(ProcessLookupError):
                interrupt.signal_child(jobs[index][0])

    def _renew_and_release(self) -> float:
        """One pass of the thread, which returns the seconds until the next. It releases for dead
        children. While any child has a lease, it also checks the epoch, looks for cancels and
        renews, each at its own interval. It ignores a renewal's reply, so it stops no job that has
        lost its lock."""
        store, now = self._background, monotonic()
        self.release_dead(store)
        holders = [holder for table in self._tables.copy().values() for holder, _ in table.read()]
        seen = self._renewed_at = {h.token: self._renewed_at.get(h.token, now) for h in holders}
        due = [
            h for h in holders if now - seen[h.token] >= store.settings.heartbeat_interval(h.ttl)
        ]
        with suppress(Unavailable):
            if holders and now >= self._check_epoch_at:
                self._check_epoch_at = now + heartbeat.CHECK_EPOCH_EVERY
                store.check_epoch()
            if holders and now >= self._check_cancels_at:
                self._check_cancels_at = now + _CHECK_CANCELS_EVERY
                self._signal_cancelled_jobs(store)
            if due:
                # If Redis has forgotten these locks, the parent does not restore them (hence None).
                # Only the child knows whether their body has ended meanwhile.
                store.renew([(holder, None) for holder in due])
                seen |= {holder.token: now for holder in due}
        return _TICK
