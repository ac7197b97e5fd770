"""Keeps this process's leases alive.

One thread talks to Redis. A second only watches the clock, so that a holder is told in time
however long a connection hangs.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..runtime import threads
from ..store import Store, Unavailable

if TYPE_CHECKING:
    from .lease import Grant

_TICK = 0.05
_IDLE_TICK = 0.1


def renew(store: Store, leases: Sequence[Grant]) -> None:
    """One round trip for all of them."""
    asked_at = monotonic()
    try:
        epoch, lost = store.renew([(lease.bid, lease.restorable()) for lease in leases])
        for lease in leases:
            if lease.released and lease.epoch != epoch:  # It was restored just after its release.
                store.release(lease.bid)
    except Unavailable as error:
        for lease in leases:
            lease.renew_at = monotonic() + min(1, lease.bid.ttl / 20)
            if asked_at >= lease.give_up_at:
                lease.lose(f"Redis could not renew the lease ({error})")
        return
    for lease in leases:
        if lease.bid.token in lost:
            lease.lose("the lease has lapsed, or was released by force")
        else:
            lease.renewed(asked_at, epoch)


class _Heart:
    def __init__(self) -> None:
        self.leases: dict[str, Grant] = {}
        self.debts: deque[tuple[Store, float, Callable[[Store], None]]] = deque()
        self.unstarted = [self._beat, self._watch]
        self._stores: WeakKeyDictionary[Store, Store] = WeakKeyDictionary()
        self._pay_at = self._awake_since = self._watched_at = 0.0

    def start(self) -> None:
        while self.unstarted:
            with suppress(IndexError):  # Another thread took the last.
                threads.repeat(self.unstarted.pop())

    def held(self) -> list[Grant]:
        """Safe while other threads keep and drop leases."""
        return list(self.leases.copy().values())

    def _own(self, store: Store) -> Store:
        return self._stores.get(store) or self._stores.setdefault(store, store.apart())

    def _beat(self) -> float:
        now, leases = monotonic(), self.held()
        for store in {lease.store for lease in leases if lease.renew_at <= now}:
            renew(self._own(store), [lease for lease in leases if lease.store is store])
        while self.debts and self._pay_at <= now and monotonic() < now + _TICK:
            store, until, debt = self.debts.popleft()
            try:
                debt(self._own(store))
            except Unavailable:
                self._pay_at = monotonic() + 0.25
                self.debts.appendleft((store, until, debt))
                while self.debts and self.debts[0][1] < now:
                    self.debts.popleft()
        return _TICK if leases else _IDLE_TICK

    def _watch(self) -> float:
        now = monotonic()
        if now - self._watched_at > 4 * _IDLE_TICK:
            self._awake_since = now
        self._watched_at = now
        for lease in self.held():
            max_hold = lease.bid.max_hold
            if max_hold and now >= lease.started + max_hold:
                lease.lose(f"it ran longer than max_hold ({max_hold:g} s)")
            # After a pause, Redis gets a moment to say whether the parent covered for it.
            elif now >= lease.give_up_at and now - self._awake_since > 0.5:
                lease.lose(f"Redis did not renew the lease in time ({lease.store.server.failure})")
        return _TICK if self.leases else _IDLE_TICK


_hearts: dict[int, _Heart] = {}


def _heart() -> _Heart:
    """This process's. A forked one has neither the threads nor the leases of its parent."""
    return _hearts.get(os.getpid()) or _hearts.setdefault(os.getpid(), _Heart())


def start() -> None:
    _heart().start()


def keep(lease: Grant) -> None:
    heart = _heart()
    heart.leases[lease.bid.token] = lease
    heart.start()


def leases() -> list[Grant]:
    return _heart().held()


def drop(token: str) -> bool:
    """Stops renewing it. True for the first to ask."""
    return _heart().leases.pop(token, None) is not None


def owe(store: Store, ttl: float, debt: Callable[[Store], None]) -> None:
    """Tries a release again until Redis takes it, or the lease is over anyway."""
    _heart().debts.append((store, monotonic() + ttl, debt))
    start()
