"""Keeps this process's leases alive.

One thread talks to Redis. A second only watches the clock, so that a holder is told in time
however long a connection hangs.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..runtime import threads
from ..store import BadKey, Store, Unavailable
from .lease_table import LeaseWriter

if TYPE_CHECKING:
    from .lease import Grant

_TICK = 0.05
_IDLE_TICK = 0.1
#: How often a process with locks looks whether Redis has forgotten them. An empty server grants
#: nothing for 3 s, which leaves time for one look that times out, and another.
CHECK_EPOCH_EVERY = 0.5
#: The pause after a request that failed. It is shorter where a lease would have too few tries.
_TRY_AGAIN, _LEAST_TRIES = 0.25, 20
#: A watch that has not run for this long was paused, with its process.
_PAUSED = 4 * _IDLE_TICK
#: A watch that was itself paused gives the heartbeat this long to ask whether the parent covered.
_AFTER_A_PAUSE = 0.5

Debt = Callable[[Store], None]


def renew(store: Store, leases: Sequence[Grant]) -> None:
    """One round trip for all of them."""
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
            if lease.let_go and lease.epoch != epoch:  # It was restored just after its release.
                retry_later(lease.store, lease.let_go)
            lease.renewed(asked_at, epoch)


class OwnStores:
    """One thread's connections. Under gevent, no other thread could use them."""

    def __init__(self) -> None:
        self._stores: WeakKeyDictionary[Store, Store] = WeakKeyDictionary()

    def of(self, store: Store) -> Store:
        return self._stores.get(store) or self._stores.setdefault(store, store.for_background())

    def close(self) -> None:
        for store in list(self._stores.values()):
            store.close()


class _Heart:
    def __init__(self) -> None:
        self.leases: dict[str, Grant] = {}
        self.debts: deque[tuple[Store, float, Debt]] = deque()
        #: In a prefork child, where its parent reads its leases.
        self.table: LeaseWriter | None = None
        self._shown: list[Grant] = []
        self._pay_at = self._look_at = self._awake_since = self._watched_at = 0.0
        self._beater = threads.OnDemandThread(
            self._run_beat, lambda: bool(self.leases or self.debts)
        )
        self._watcher = threads.OnDemandThread(self._run_watch, lambda: bool(self.leases))

    def start(self) -> None:
        self._watcher.ensure_running()
        self._beater.ensure_running()

    def _run_beat(self, until: Callable[[], bool]) -> None:
        own = OwnStores()
        threads.repeat(partial(self._beat, own), until, name="heartbeat", then=own.close)

    def _run_watch(self, until: Callable[[], bool]) -> None:
        threads.repeat(self._watch, until, name="lease-watch")

    def held(self) -> list[Grant]:
        """Safe while other threads keep and drop leases."""
        return list(self.leases.copy().values())

    def show(self) -> None:
        """It goes round again if another thread has changed the leases meanwhile."""
        while self.table and (leases := self.held()) != self._shown:
            self.table.write([(lease.holder, lease.note) for lease in leases])
            self._shown = leases

    def _beat(self, own: OwnStores) -> float:
        now, leases = monotonic(), self.held()
        if now >= self._look_at and not self.table:  # A parent looks out for all its children.
            for store in {each.store for each in leases if now - each.started > _TICK}:
                self._look_at = now + CHECK_EPOCH_EVERY
                with suppress(Unavailable):
                    own.of(store).check_epoch()
        for store in {lease.store for lease in leases if lease.is_due(now)}:
            renew(own.of(store), [lease for lease in leases if lease.store is store])
        if self.debts and now >= self._pay_at:
            self._pay(own)
        return _TICK if leases else _IDLE_TICK

    def _pay(self, own: OwnStores) -> None:
        """For one tick at most, as leases may be due."""
        started, down = monotonic(), set()
        for _ in range(len(self.debts)):
            try:
                store, until, debt = owed = self.debts.popleft()
            except IndexError:  # The thread that this one replaces has taken the last.
                return
            try:
                if store in down:
                    raise Unavailable
                debt(own.of(store))
            except Unavailable as error:
                self._pay_at = monotonic() + _TRY_AGAIN
                if started < until:
                    self.debts.append(owed)
                if not isinstance(error, BadKey):
                    down.add(store)
            if monotonic() > started + _TICK:
                return

    def _watch(self) -> float:
        now = monotonic()
        if now - self._watched_at > _PAUSED:
            self._awake_since = now
        self._watched_at = now
        for lease in self.held():
            max_hold = lease.holder.max_hold
            if max_hold and now >= lease.started + max_hold:
                lease.lose(f"it ran longer than max_hold ({max_hold:g} s)")
            elif now >= lease.give_up_at and now - self._awake_since > _AFTER_A_PAUSE:
                lease.lose(f"Redis did not renew the lease in time ({lease.store.server.failure})")
        self.show()
        return _TICK if self.leases else _IDLE_TICK


_heart = threads.per_process(_Heart)


def start() -> None:
    """Starts the threads now. Otherwise the first lease does."""
    _heart().start()


def show_in(table: LeaseWriter) -> None:
    """In a prefork child: from now on its leases are listed there, for its parent."""
    _heart().table = table
    show()


def keep(lease: Grant) -> None:
    heart = _heart()
    heart.leases[lease.holder.token] = lease
    heart.show()
    heart.start()


def leases() -> list[Grant]:
    return _heart().held()


def drop(token: str) -> bool:
    """Stops renewing it. True for the first to ask."""
    return _heart().leases.pop(token, None) is not None


def show() -> None:
    """Tells the parent, if there is one, of leases that were dropped."""
    _heart().show()


def retry_later(store: Store, debt: Debt) -> None:
    """Tries a release again until Redis takes it, or would have forgotten the job anyway."""
    _heart().debts.append((store, monotonic() + store.settings.memory, debt))
    start()
