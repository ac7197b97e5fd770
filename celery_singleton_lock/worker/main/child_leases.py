"""The main process looks after the leases of its prefork children, forked or spawned.

A child in C code that holds the GIL cannot renew them, and a killed one cannot release them.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ...locking import heartbeat, lease
from ...locking.lease_table import Entry, SharedLeaseTable
from ...runtime import threads
from ...store import Store, Unavailable

_TICK = 0.1


def _is_dead(pid: int) -> bool:
    """Also true of a child that is not yet reaped, as none is while the broker is down."""
    if hasattr(os, "waitid"):  # macOS has it from Python 3.13.
        with suppress(ChildProcessError):  # It has been reaped, or is a fork server's child.
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):  # In the second case the id has a new owner.
        return True
    return False


class ChildLeaseRenewer:
    """Renews the leases of live children, and releases those of dead ones."""

    def __init__(self, store: Store, until: Callable[[], bool]) -> None:
        self._store, self._background = store, store.for_background()
        #: By billiard process. Its ``pid`` is None until it has been started.
        self._tables: dict[Any, SharedLeaseTable] = {}
        #: By token, when each lease was first seen or last renewed from here.
        self._renewed_at: dict[str, float] = {}
        self._look_at = 0.0
        threads.repeat(self._tend, until, name="children", then=self._background.close)

    def add_child(self, process: Any) -> SharedLeaseTable:
        """Returns the table in which that process is to list its leases."""
        table = self._tables[process] = SharedLeaseTable.create()
        return table

    def entries_of(self, pid: int | None) -> list[Entry]:
        tables = self._tables.copy().items()
        return [entry for child, table in tables if child.pid == pid for entry in table.read()]

    def release_dead(self, store: Store | None = None) -> None:
        for child, table in self._tables.copy().items():
            if child.pid and _is_dead(child.pid):
                for holder, message in table.read():
                    let_go = partial(Store.release, holder=holder)
                    if message:
                        let_go = partial(
                            Store.finish, holder=holder, message=message, outcome="died"
                        )
                    lease.release(store or self._store, let_go)
                self._tables.pop(child, None)

    def _tend(self) -> float:
        store, now = self._background, monotonic()
        self.release_dead(store)
        holders = [holder for table in self._tables.copy().values() for holder, _ in table.read()]
        seen = self._renewed_at = {h.token: self._renewed_at.get(h.token, now) for h in holders}
        due = [h for h in holders if now - seen[h.token] >= store.settings.beat_every(h.ttl)]
        with suppress(Unavailable):
            if holders and now >= self._look_at:
                self._look_at = now + heartbeat.CHECK_EPOCH_EVERY
                store.check_epoch()
            if due:
                # It restores nothing: only the child knows whether its body has ended.
                store.renew([(holder, None) for holder in due])
                seen |= {holder.token: now for holder in due}
        return _TICK
