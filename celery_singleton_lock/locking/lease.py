"""Leases: the ``Lease`` that a body sees, and the ``Grant`` behind it, which Redis has granted."""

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
from .release_retries import Release

if TYPE_CHECKING:
    from celery import Task

    from ..config.locks import PermitSpec

#: A holder gives up once this fraction of its lease has passed without a renewal. Its body then has
#: the rest of the lease to stop, before Redis can grant the locks to anyone else.
_GIVE_UP_AFTER = 0.8

#: The leases of the bodies and ``hold()`` blocks that the running code is inside, outermost first.
_entered: ContextVar[tuple[Lease, ...]] = ContextVar("singleton_leases", default=())


class Owner(NamedTuple):
    """The thread and the coroutine that took a lease, which decides who may re-enter its locks."""

    #: The process, and the thread or greenlet in it.
    thread: tuple[int, int]
    #: The asyncio task, if any. The reference is weak so that an abandoned task can be garbage
    #: collected, which exits its ``async with`` block and so releases the lock.
    coroutine: weakref.ref[asyncio.Task[Any]] | None
    #: Whether the lease was taken by ``async with``, and not by a plain ``with`` or a direct call.
    awaits: bool

    @classmethod
    def here(cls, *, awaits: bool = False) -> Owner:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        return cls((os.getpid(), get_ident()), weakref.ref(task) if task else None, awaits)

    def may_reenter(self, lease: Lease) -> bool:
        """Whether this owner may re-enter the lease's locks.

        A coroutine may re-enter a lock that its thread took outside the event loop. A lock that one
        coroutine took is closed to the others of its thread if either of the two uses
        ``async with``. In every other case, it is enough to be in the same thread.
        """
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
        #: The enclosing leases whose locks this one re-enters. It is lost if any of them is.
        self._within = within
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
                self.cancel_interruption()
            raise

    def cancel_interruption(self) -> None:
        """Called when ``check`` has raised in the body. The body is then not interrupted as well,
        because that second exception would land in its cleanup code."""
        for lease in self._within:
            lease.cancel_interruption()

    def verify(self, *, may_block: bool) -> None:
        """Raises ``LockLost`` or ``JobReplaced`` if the body should stop. With ``may_block``, it
        asks Redis about a lease whose renewal is overdue, and otherwise takes that for lost."""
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
    """Whether the calling thread or greenlet took the lease."""
    return lease.owner.thread == (os.getpid(), get_ident())


def grants() -> list[Grant]:
    """Every lease that this process's heartbeat is renewing."""
    return [each for each in heartbeat.leases() if isinstance(each, Grant)]


def held_by_this_thread(record: str) -> bool:
    """Whether the calling thread, or any coroutine that runs in it, holds that lock."""
    return any(record in each.holder.records for each in grants() if is_mine(each))


def already_held(owner: Owner) -> dict[tuple[str | None, str], tuple[PermitSpec, Grant]]:
    """The locks that the owner may re-enter, keyed by their task and name, each with its lease.

    Being in the context is not enough, since a context can be copied to another thread or
    coroutine, and a copy can outlive the release.
    """
    own = [each for each in _entered.get() if isinstance(each, Grant) and owner.may_reenter(each)]
    return {
        (n.task, n.name): (n, g) for g in own if not g.release_call for n in g.holder.permit_specs
    }


class Grant(Lease):
    """A lease that Redis has granted. The heartbeat renews it until it is released or lost."""

    #: Why the lease is over, once it has been lost or released.
    ended: str | None = None
    #: The ``JobReplaced`` to raise in the body. The locks stay held until the body has stopped.
    stopped_by: BaseException | None = None
    #: Whether a body that loses its locks is interrupted.
    interrupts = True
    #: The call that freed its permits, once it has been released. The heartbeat may repeat it.
    release_call: Release | None = None
    #: Starts interrupting the body. Set only while the body runs and has not been interrupted yet.
    interrupt: Callable[[], None] | None = None
    #: Why and when (in nanoseconds) it was lost, until ``trace_loss`` adds that to the trace.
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
        """Starts renewing the lease. ``asked_at`` is when the request for it was sent.

        With ``ends_with_task``, the lease is released at the end of the current task at the latest.
        ``run`` has the fields of a job's run, which are written back with the job's permit if Redis
        forgets it. ``note`` is the job's message, for other threads and a prefork parent to read.
        """
        super().__init__(int(granted.fence), task, within, owner)
        self.store, self.holder, self.started = store, holder, asked_at
        self.ends_with_task, self.run, self.note = ends_with_task, run, note
        self.renewed(asked_at, granted.epoch)
        heartbeat.add(self)
        report.acquired(task, holder, (self.fence - int(granted.ticket or self.fence)) / 1e6)

    def renewed(self, asked_at: float, epoch: str) -> None:
        """Sets when to renew next, and when to give up if that fails. Both count from when the
        request was sent, so the holder never thinks that its lease lasts longer than Redis does."""
        self.epoch = self._last_seen_epoch = epoch
        self.renew_at = asked_at + self.store.settings.heartbeat_interval(self.holder.ttl)
        self.give_up_at = asked_at + self.holder.ttl * _GIVE_UP_AFTER

    def is_due(self, now: float) -> bool:
        """Whether to renew now: at ``renew_at``, and once as soon as the process has seen a new
        epoch, since the permits must be restored within the grace period."""
        before, self._last_seen_epoch = self._last_seen_epoch, self.store.server.epoch_id
        return now >= self.renew_at or before != self._last_seen_epoch

    def restorable(self) -> Restorable | None:
        """What Redis needs to restore the permits if it has forgotten them. None if too late."""
        now = monotonic()
        if now >= self.give_up_at:  # Another holder may have come and gone.
            return None
        return Restorable(self.epoch, self.fence, now - self.started, self.run)

    def verify(self, *, may_block: bool) -> None:
        if not self.ended and monotonic() >= self.give_up_at:
            if not may_block:
                raise LockLost("the lease was not renewed in time")
            # This process may have been frozen while its prefork parent renewed the lease, so ask.
            heartbeat.renew(self.store, [self])
        if self.ended:
            raise LockLost(self.ended)
        if self.stopped_by:
            raise self.stopped_by
        super().verify(may_block=may_block)

    def cancel_interruption(self) -> None:
        if self.interruption():
            self.interrupt = None
        super().cancel_interruption()

    def interruption(self) -> BaseException | None:
        """The exception with which to interrupt the body, or None if it may go on."""
        return LockLost(self.ended) if self.ended and self.interrupts else self.stopped_by

    def stop(self, error: BaseException) -> None:
        """Tells the body to stop, without giving up its locks. Any thread may call this."""
        self.stopped_by = error
        if interrupt := self.interrupt:
            interrupt()

    def lose(self, reason: str) -> None:
        """Ends the lease as lost, interrupts its body and reports it. Any thread may call this."""
        if not self.ended:
            self._loss = reason, time.time_ns()
        self.ended = self.ended or reason
        if heartbeat.drop(self.holder.token):  # True for only one of the threads that notice.
            if self.interrupts and (interrupt := self.interrupt):
                interrupt()
            # Report from a new thread. The network is likely down, so a log handler or a signal's
            # receiver may block, and the caller may be the thread that watches all other leases.
            report_loss = partial(
                report.lost, self._task, self.holder, monotonic() - self.started, reason
            )
            threads.call_outside_real_thread(
                partial(threads.start, report_loss, "lock-lost", daemon=None)
            )

    def trace_loss(self) -> None:
        """Adds the loss, if any, to the current span. Call it in the holder's own thread, because
        the thread that noticed the loss has no span."""
        if loss := self._loss:
            self._loss = None
            tracing.lost(self.holder, *loss)

    def release(self, release_call: Release | None = None) -> None:
        """Ends the lease and frees its permits. A job passes as ``release_call`` the call that ends
        its run in Redis, which frees the permits too."""
        self.ended = self.ended or "the lock was released"
        self.release_call = release_call or partial(Store.release, holder=self.holder)
        release(self.store, self.release_call, self.holder.token)
        self.trace_loss()
        report.released(self._task, self.holder, monotonic() - self.started)


def release(store: Store, release_call: Release, token: str = "") -> None:
    """Stops renewing the token's lease, if it has one, and calls ``release_call`` with the store.
    If that fails, the heartbeat's thread repeats it until Redis answers."""
    try:
        heartbeat.drop(token)
        release_call(store)
    except BaseException as error:  # Also a soft time limit, which can be raised on any line.
        heartbeat.drop(token)  # The exception may have come before the first `drop`.
        heartbeat.retry_later(store, release_call)
        if not isinstance(error, Unavailable):
            raise
    heartbeat.update_table()
