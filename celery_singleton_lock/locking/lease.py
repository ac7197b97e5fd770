"""Holding locks: what a body sees of it, and the life of one grant."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.threads import get_ident

from ..errors import LockLost
from ..runtime import report, threads
from ..store import Bid, Outcome, Restorable, Store, Unavailable, Verdict
from . import heartbeat

if TYPE_CHECKING:
    from celery import Task

    from ..config.locks import Need

_entered: ContextVar[tuple[Lease, ...]] = ContextVar("singleton_leases", default=())


class Lease:
    """The locks that a body or a ``with hold(...)`` block runs under."""

    def __init__(
        self, fence: int | None = None, task: Task | None = None, within: Sequence[Lease] = ()
    ) -> None:
        #: Grows with every grant. Write with it, and have the database refuse a lower one.
        self.fence: int = fence or time.time_ns() // 1000
        self._task = task
        self._within = within  # the enclosing leases whose locks it enters again
        self._owner = os.getpid(), get_ident()

    @property
    def held(self) -> bool:
        """Whether the locks are still this holder's."""
        try:
            self.check()
        except LockLost:
            return False
        return True

    def check(self) -> None:
        """Raises ``LockLost`` unless the locks are still this holder's."""
        for lease in self._within:
            lease.check()


def enter(lease: Lease) -> None:
    _entered.set((*_entered.get(), lease))


def leave(lease: Lease) -> None:
    _entered.set(tuple(other for other in _entered.get() if other is not lease))


def lease_of(task: Task) -> Lease:
    """The task's innermost lease. Where nothing locks, one that is never lost."""
    return (
        next((lease for lease in reversed(_entered.get()) if lease._task is task), None) or Lease()
    )


def running_job() -> str | None:
    """The id of the delivered job that this code runs in, if it is a singleton's."""
    for lease in _entered.get():
        if isinstance(lease, Grant) and lease.bid.call:
            return lease.bid.task_id
    return None


def is_mine(lease: Lease) -> bool:
    return lease._owner == (os.getpid(), get_ident())


def held_by_this_thread(need: Need) -> bool:
    """In any of its contexts."""
    mine = (each.bid.needs for each in heartbeat.leases() if is_mine(each))
    return any(held.record == need.record for needs in mine for held in needs)


def already_held() -> dict[str, tuple[Need, Lease]]:
    """What this thread or greenlet holds, by record. A context can be copied to another."""
    grants = (each for each in _entered.get() if isinstance(each, Grant) and is_mine(each))
    return {n.record: (n, each) for each in grants if not each.released for n in each.bid.needs}


class Grant(Lease):
    """A lease that Redis has granted. The heartbeat renews it until it is released or lost."""

    def __init__(
        self,
        store: Store,
        bid: Bid,
        verdict: Verdict,
        asked_at: float,
        within: Sequence[Lease] = (),
    ) -> None:
        super().__init__(int(verdict.fence), bid.task, within)
        self.store, self.bid = store, bid
        self.started = asked_at
        self.sealed = self.released = False
        #: Why it has ended, once it has.
        self.ended: str | None = None
        #: Set while a body that can be interrupted runs.
        self.interrupt: Callable[[], None] | None = None
        self.renewed(asked_at, verdict.epoch)
        heartbeat.keep(self)
        report.acquired(bid, (self.fence - int(verdict.ticket or self.fence)) / 1e6)

    def renewed(self, asked_at: float, epoch: str) -> None:
        """Times count from before the request was sent, so they end before the server's do."""
        self.epoch = epoch
        self.renew_at = asked_at + self.store.settings.beat_every(self.bid.ttl)
        self.give_up_at = asked_at + self.bid.ttl * 0.8

    def restorable(self) -> Restorable | None:
        now = monotonic()
        if now >= self.give_up_at:  # Another holder may have come and gone.
            return None
        return Restorable(self.epoch, self.fence, now - self.started, self.sealed)

    def check(self) -> None:
        if not self.ended and monotonic() >= self.give_up_at:
            # This process was paused. Its parent may have kept the lease alive meanwhile.
            heartbeat.renew(self.store, [self])
        if self.ended:
            raise LockLost(self.ended)
        super().check()

    def lose(self, reason: str) -> None:
        self.ended = self.ended or reason
        if heartbeat.drop(self.bid.token):  # Several threads can notice. One gets here.
            if interrupt := self.interrupt:
                interrupt()
            # The network is likely bad, so a log handler or a receiver may block.
            tell = partial(report.lost, self.bid, monotonic() - self.started, reason)
            threads.in_foreground(lambda: threading.Thread(target=tell).start())

    def seal(self, interval: float) -> None:
        self.sealed = True
        # Failing that, the release will do it. A time limit is for the body, which has ended.
        with suppress(Unavailable, SoftTimeLimitExceeded):
            self.store.mark(self.bid, sealed=True, interval=interval)

    def release(self, outcome: Outcome = "lost", **facts: Any) -> None:
        self.ended, self.released = self.ended or "the lock was released", True
        release(self.store, self.bid, outcome, **facts)
        report.released(self.bid, monotonic() - self.started)


def release(store: Store, bid: Bid, outcome: Outcome = "lost", **facts: Any) -> None:
    """Frees whatever the bid's token has, now or as soon as Redis answers."""
    heartbeat.drop(bid.token)
    try:
        store.release(bid, outcome, **facts)
    except BaseException as error:  # A signal's handler can raise here too.
        heartbeat.owe(store, bid.ttl, lambda later: later.release(bid, outcome, **facts))
        if not isinstance(error, Unavailable):
            raise
