"""Keeps this process's leases alive, with two threads.

The heartbeat thread renews them in Redis. The watch thread does no I/O and only compares the clock
with their deadlines, so that a holder learns in time that its lease is lost, however long a
connection hangs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Protocol
from weakref import WeakKeyDictionary

from ..runtime import threads
from ..store import Holder, Restorable, Store, Unavailable
from .lease_table import LeaseWriter
from .release_retries import Release, ReleaseRetries

#: Seconds between the steps of each thread, while the process has leases and while it has none.
_TICK, _IDLE_TICK = 0.05, 0.1
#: Seconds between the checks of whether Redis has forgotten its locks, in a process that holds any.
#: An empty server grants nothing for 3 s, which is time for one check that times out and another.
CHECK_EPOCH_EVERY = 0.5
#: Seconds from a renewal that failed to the next try. For a short lease the pause is shorter, so
#: that the second number of tries fits into one lease.
_TRY_AGAIN, _LEAST_TRIES = 0.25, 20
#: If the watch thread has not run for this many seconds, the process was frozen: stopped by a
#: signal, or in C code that held the GIL.
_FROZEN_AFTER = 4 * _IDLE_TICK
#: A frozen child's leases may have been renewed by its parent. So after a freeze, the watch gives
#: the heartbeat this many seconds to ask Redis, before it declares an overdue lease lost.
_WAIT_AFTER_FREEZE = 0.5

_table_entry = attrgetter("holder", "note")


class Renewable(Protocol):
    """What the heartbeat needs of a lease. ``lease.Grant`` provides and explains each member."""

    store: Store
    holder: Holder
    note: object
    epoch: str
    started: float
    renew_at: float
    give_up_at: float
    release_call: Release | None

    def is_due(self, now: float) -> bool: ...
    def restorable(self) -> Restorable | None: ...
    def renewed(self, asked_at: float, epoch: str) -> None: ...
    def lose(self, reason: str) -> None: ...


def renew(store: Store, leases: Sequence[Renewable]) -> None:
    """Renews these leases in one round trip, and tells each one the outcome."""
    asked_at, why = monotonic(), "one of its keys cannot be read"
    try:
        epoch, lost, failed = store.renew([(each.holder, each.restorable()) for each in leases])
    except Unavailable as error:
        epoch, lost, failed, why = "", set(), {each.holder.token for each in leases}, str(error)
    for lease in leases:
        if lease.holder.token in failed:
            lease.renew_at = monotonic() + min(_TRY_AGAIN, lease.holder.ttl / _LEAST_TRIES)
            if asked_at >= lease.give_up_at:
                lease.lose(f"Redis could not renew the lease ({why})")
        elif lease.holder.token in lost:
            lease.lose("the lease has lapsed, or was released by force")
        else:
            if lease.release_call and lease.epoch != epoch:
                # The holder released the lease while this request was on its way. In a new epoch
                # the request restores missing permits, so they must be released once more.
                retry_later(lease.store, lease.release_call)
            lease.renewed(asked_at, epoch)


class OwnStores:
    """A background thread's own connection to each store. Under gevent, a socket cannot be used
    outside the real thread that opened it, so the thread cannot borrow the stores' connections."""

    def __init__(self) -> None:
        self._stores: WeakKeyDictionary[Store, Store] = WeakKeyDictionary()

    def of(self, store: Store) -> Store:
        return self._stores.get(store) or self._stores.setdefault(store, store.for_background())

    def close(self) -> None:
        for store in list(self._stores.values()):
            store.close()


class _Heartbeat:
    """The leases of one process, and their two threads. It takes no lock, because an exception from
    a signal handler, such as a soft time limit, could leave one locked."""

    def __init__(self) -> None:
        #: By token.
        self.leases: dict[str, Renewable] = {}
        self.retries = ReleaseRetries()
        #: In a prefork child: the table in which its parent reads its leases, and what that lists.
        self.table: LeaseWriter | None = None
        self._in_table: dict[str, Renewable] = {}
        self._check_epoch_at = self._unfrozen_at = self._watched_at = 0.0
        self._renew_thread = threads.OnDemandThread(
            self._start_renewing, lambda: bool(self.leases or self.retries.pending)
        )
        self._watch_thread = threads.OnDemandThread(self._start_watching, lambda: bool(self.leases))

    def start(self) -> None:
        self._watch_thread.ensure_running()
        self._renew_thread.ensure_running()

    def _start_renewing(self, until: Callable[[], bool]) -> None:
        own = OwnStores()
        threads.repeat(partial(self._renew_due, own), until, name="heartbeat", then=own.close)

    def _start_watching(self, until: Callable[[], bool]) -> None:
        threads.repeat(self._watch_deadlines, until, name="lease-watch")

    def held(self) -> list[Renewable]:
        """A snapshot, which is safe to take while other threads add and drop leases."""
        return list(self.leases.copy().values())

    def update_table(self) -> None:
        """In a prefork child, writes its leases to the table. It compares again after each write,
        since another thread may have changed the leases, or written an older list, meanwhile."""
        while self.table and (leases := self.leases.copy()) != self._in_table:
            self.table.write(list(map(_table_entry, leases.values())))
            self._in_table = leases

    def _renew_due(self, own: OwnStores) -> float:
        now, leases = monotonic(), self.held()
        # A prefork child leaves this check to its parent, which makes one for all its children.
        if now >= self._check_epoch_at and not self.table:
            for store in {each.store for each in leases if now - each.started > _TICK}:
                self._check_epoch_at = now + CHECK_EPOCH_EVERY
                with suppress(Unavailable):
                    own.of(store).check_epoch()
        # One due lease has all of its store's renewed, so that they come to share a round trip.
        for store in {lease.store for lease in leases if lease.is_due(now)}:
            renew(own.of(store), [lease for lease in leases if lease.store is store])
        self.retries.send(own.of, _TICK)
        return _TICK if leases else _IDLE_TICK

    def _watch_deadlines(self) -> float:
        now = monotonic()
        if now - self._watched_at > _FROZEN_AFTER:
            self._unfrozen_at = now
        self._watched_at = now
        for lease in self.held():
            max_hold = lease.holder.max_hold
            if max_hold and now >= lease.started + max_hold:
                lease.lose(f"it ran longer than max_hold ({max_hold:g} s)")
            elif now >= lease.give_up_at and now - self._unfrozen_at > _WAIT_AFTER_FREEZE:
                lease.lose(f"Redis did not renew the lease in time ({lease.store.server.failure})")
        self.update_table()
        return _TICK if self.leases else _IDLE_TICK


_heartbeat = threads.per_process(_Heartbeat)


def start() -> None:
    """Starts the threads now. Otherwise the first lease does."""
    _heartbeat().start()


def use_table(table: LeaseWriter) -> None:
    """A prefork child calls this as it starts, to list its leases in that table for its parent."""
    _heartbeat().table = table
    update_table()


def add(lease: Renewable) -> None:
    """Renews the lease from now on, until ``drop``."""
    heartbeat = _heartbeat()
    heartbeat.leases[lease.holder.token] = lease
    heartbeat.update_table()
    heartbeat.start()


def leases() -> list[Renewable]:
    """The leases that this process is renewing."""
    return _heartbeat().held()


def drop(token: str) -> bool:
    """Stops renewing the token's lease. If several threads call this, only one gets True.

    A prefork parent still sees the lease until ``update_table``. So if the child is killed before
    it has released the lease, the parent does.
    """
    return _heartbeat().leases.pop(token, None) is not None


def update_table() -> None:
    """In a prefork child, takes the leases that were dropped out of its parent's table."""
    _heartbeat().update_table()


def retry_later(store: Store, release: Release) -> None:
    """Has the heartbeat's thread repeat a write that Redis did not confirm."""
    _heartbeat().retries.add(store, release)
    start()
