"""Holding locks: what a body sees of it, and the life of one grant."""

from __future__ import annotations

import asyncio
import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from celery.utils.threads import get_ident

from ..errors import JobReplaced, LockLost
from ..runtime import report, threads, tracing
from ..store import Holder, Restorable, Store, Unavailable
from ..store.verdicts import Granted
from . import heartbeat

if TYPE_CHECKING:
    from celery import Task

    from ..config.locks import Need

#: A holder that could not renew for this part of its lease gives up, before anyone else can start.
_GIVE_UP_AFTER = 0.8

_entered: ContextVar[tuple[Lease, ...]] = ContextVar("singleton_leases", default=())


class Owner(NamedTuple):
    """Who has taken a lease."""

    #: The process, and the thread or greenlet in it.
    thread: tuple[int, int]
    #: The asyncio task. One that is collected while it holds a lock leaves its block by that.
    coroutine: weakref.ref[asyncio.Task[Any]] | None
    #: Whether by ``async with``.
    awaits: bool

    @classmethod
    def here(cls, *, awaits: bool = False) -> Owner:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        return cls((os.getpid(), get_ident()), weakref.ref(task) if task else None, awaits)

    def has(self, lease: Lease) -> bool:
        """What a thread takes outside its event loop, all its coroutines have. Among coroutines,
        ``async with`` neither shares a lock nor inherits one."""
        other = lease.owner
        if other.coroutine and (self.awaits or other.awaits):
            return (self.thread, self.coroutine) == (other.thread, other.coroutine)
        return self.thread == other.thread


class Lease:
    """The locks that a body or a ``with hold(...)`` block runs under."""

    def __init__(
        self,
        fence: int | None = None,
        task: Task | None = None,
        within: Sequence[Lease] = (),
        owner: Owner | None = None,
    ) -> None:
        #: Grows with every grant. Write with it, and have the database refuse a lower one.
        self.fence: int = fence or time.time_ns() // 1000
        self._task = task
        self._within = within  # The enclosing leases whose locks it enters again.
        self.owner = owner or Owner.here()

    @property
    def held(self) -> bool:
        """Whether the locks are still this holder's."""
        try:
            self.verify(may_block=not self.owner.awaits)
        except (LockLost, JobReplaced):
            return False
        return True

    def check(self) -> None:
        """Raises ``LockLost`` unless the locks are still this holder's."""
        try:
            self.verify(may_block=not self.owner.awaits)
        except (LockLost, JobReplaced):
            if is_mine(self):
                self.note_told()
            raise

    def note_told(self) -> None:
        """The body has had its exception. An interruption would now land in its cleanup."""
        for lease in self._within:
            lease.note_told()

    def verify(self, *, may_block: bool) -> None:
        for lease in self._within:
            lease.verify(may_block=may_block)


def enter(lease: Lease) -> None:
    _entered.set((*_entered.get(), lease))


def leave(lease: Lease) -> None:
    _entered.set(tuple(other for other in _entered.get() if other is not lease))


def lease_of(task: Task) -> Lease | None:
    """The task's innermost lease in this context."""
    return next((lease for lease in reversed(_entered.get()) if lease._task is task), None)


def entered() -> tuple[Lease, ...]:
    return _entered.get()


def is_mine(lease: Lease) -> bool:
    return lease.owner.thread == (os.getpid(), get_ident())


def grants() -> list[Grant]:
    """Every lease that this process's heartbeat is renewing."""
    return [each for each in heartbeat.leases() if isinstance(each, Grant)]


def held_by_this_thread(record: str) -> bool:
    """In any of its contexts."""
    return any(record in each.holder.records for each in heartbeat.leases() if is_mine(each))


def already_held(owner: Owner) -> dict[tuple[str | None, str], tuple[Need, Grant]]:
    """By task and name. A context can be copied to another thread or coroutine."""
    grants = [each for each in _entered.get() if isinstance(each, Grant) and owner.has(each)]
    return {(n.task, n.name): (n, g) for g in grants if not g.let_go for n in g.holder.needs}


class Grant(Lease):
    """A lease that Redis has granted. The heartbeat renews it until it is released or lost."""

    #: Why it has ended, once it has.
    ended: str | None = None
    #: What is to stop its body, though it keeps its locks until that has.
    stopped_by: BaseException | None = None
    #: Whether a body that loses its locks is interrupted.
    interrupts = True
    #: How it was released, once it has been.
    let_go: heartbeat.Debt | None = None
    #: Set while a body that can be interrupted runs.
    interrupt: Callable[[], None] | None = None
    #: Why and when it was lost, until the span has been told.
    _loss: tuple[str, int] | None = None

    def __init__(
        self,
        store: Store,
        holder: Holder,
        granted: Granted,
        asked_at: float,
        *,
        task: Task | None = None,
        within: Sequence[Lease] = (),
        ends_with_task: bool = False,
        run: dict[str, Any] | None = None,
        note: object = None,
        owner: Owner | None = None,
    ) -> None:
        """``run`` is restored with its first permit. ``note`` is shown to a prefork parent."""
        super().__init__(int(granted.fence), task, within, owner)
        self.store, self.holder, self.started = store, holder, asked_at
        self.ends_with_task, self.run, self.note = ends_with_task, run, note
        self.renewed(asked_at, granted.epoch)
        heartbeat.keep(self)
        report.acquired(task, holder, (self.fence - int(granted.ticket or self.fence)) / 1e6)

    def renewed(self, asked_at: float, epoch: str) -> None:
        """Times count from before the request was sent, so they end before the server's do."""
        self.epoch = self._tried_in = epoch
        self.renew_at = asked_at + self.store.settings.beat_every(self.holder.ttl)
        self.give_up_at = asked_at + self.holder.ttl * _GIVE_UP_AFTER

    def is_due(self, now: float) -> bool:
        """At its time, and at once in a new epoch."""
        before, self._tried_in = self._tried_in, self.store.server.born
        return now >= self.renew_at or before != self._tried_in

    def restorable(self) -> Restorable | None:
        now = monotonic()
        if now >= self.give_up_at:  # Another holder may have come and gone.
            return None
        return Restorable(self.epoch, self.fence, now - self.started, self.run)

    def verify(self, *, may_block: bool) -> None:
        if not self.ended and monotonic() >= self.give_up_at:
            if not may_block:
                raise LockLost("the lease was not renewed in time")
            # This process was paused. Its parent may have kept the lease alive meanwhile.
            heartbeat.renew(self.store, [self])
        if self.ended:
            raise LockLost(self.ended)
        if self.stopped_by:
            raise self.stopped_by
        super().verify(may_block=may_block)

    def note_told(self) -> None:
        if self.interruption():
            self.interrupt = None
        super().note_told()

    def interruption(self) -> BaseException | None:
        """What to raise in its body."""
        return LockLost(self.ended) if self.ended and self.interrupts else self.stopped_by

    def stop(self, error: BaseException) -> None:
        self.stopped_by = error
        if interrupt := self.interrupt:
            interrupt()

    def lose(self, reason: str) -> None:
        if not self.ended:
            self._loss = reason, time.time_ns()
        self.ended = self.ended or reason
        if heartbeat.drop(self.holder.token):  # Several threads can notice. One gets here.
            if self.interrupts and (interrupt := self.interrupt):
                interrupt()
            # The network is likely bad, so a log handler or a receiver may block.
            tell = partial(report.lost, self._task, self.holder, monotonic() - self.started, reason)
            threads.in_foreground(partial(threads.start, tell, "lock-lost", daemon=None))

    def trace_loss(self) -> None:
        """Call it in the holder's own thread, where its span is current and still open."""
        if loss := self._loss:
            self._loss = None
            tracing.lost(self.holder, *loss)

    def release(self, let_go: heartbeat.Debt | None = None) -> None:
        """``let_go`` frees its permits, if more is to be done than only that."""
        self.ended = self.ended or "the lock was released"
        self.let_go = let_go or partial(Store.release, holder=self.holder)
        release(self.store, self.let_go, self.holder.token)
        self.trace_loss()
        report.released(self._task, self.holder, monotonic() - self.started)


def release(store: Store, let_go: heartbeat.Debt, token: str = "") -> None:
    """Stops renewing what the token may have, and lets go: now, or as soon as Redis answers."""
    try:
        heartbeat.drop(token)
        let_go(store)
    except BaseException as error:  # A signal's handler can raise here too.
        heartbeat.drop(token)
        heartbeat.retry_later(store, let_go)
        if not isinstance(error, Unavailable):
            raise
    heartbeat.show()
