"""What happens to a waiter before its turn: it is revoked, it expires, the broker's limit on
holding its message passes, or the time comes at which it was told to ask Redis again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from ...config.headers import stamp_names
from ...store import Store, Unavailable
from ..brokers import Broker
from ..patches.worker_state import WorkerState
from .mover import Mover
from .phase import Phase
from .schedule import WaiterTimers
from .waiter import Waiter
from .waiter_table import WaiterTable


class Deadlines:
    """Keeps waiters' timers, and removes the waiters that are revoked, expired or held for too
    long. ``Line`` calls it under the waiters' mutex. It ends no waiter for a cancel or for
    ``lock_wait``: such a waiter asks Redis, and deliver.lua decides."""

    def __init__(
        self, store: Store, broker: Broker, celery: WorkerState, waiters: WaiterTable, mover: Mover
    ) -> None:
        self._store, self._broker, self._celery = store, broker, celery
        self._waiting, self._mover = waiters.waiting, mover
        self._timers = WaiterTimers(
            waiters.waiting, lambda each: (each.ask_at, self._leaves_at(each))
        )
        self._has_new_revoke = False

    def set_leave_timer(self, waiter: Waiter) -> None:
        """Sets the timer for the waiter's expiry or the broker's limit, whichever comes first. The
        broker's limit is the time for which RabbitMQ's class lets a message be held. ``check`` acts
        on the timer, at a tick."""
        self._timers.set(waiter, self._leaves_at(waiter))

    def ask_again_in(self, waiter: Waiter, seconds: float) -> None:
        """Replaces any earlier time. With ``math.inf``, the waiter asks only when it is woken. The
        time is looked at only by ``check``, at each tick of the loop, so it can be that much
        late."""
        waiter.ask_at = monotonic() + seconds if seconds < math.inf else math.inf
        self._timers.set(waiter, waiter.ask_at)

    def note_revoke(self) -> None:
        """Makes the next ``check`` look at every waiter, since a revoke command has come."""
        self._has_new_revoke = True

    def check(self) -> list[Waiter]:
        """Removes the waiters that may not stay, and returns those that are to ask Redis again.
        ``Line.tick`` calls it. Only waiters whose timers have passed are looked at, unless a revoke
        has come."""
        now, due, leaving = monotonic(), list[Waiter](), dict[Waiter, None]()
        for waiter in self._timers.pop_due(now):
            if (leaves_at := self._leaves_at(waiter)) <= now:
                leaving[waiter] = None
                continue
            self._timers.set(waiter, leaves_at)  # The broker may have extended its limit.
            if waiter.ask_at <= now:
                due.append(waiter)
        if self._has_new_revoke:
            self._has_new_revoke = False
            leaving |= dict.fromkeys(filter(self.is_revoked_or_expired, self._waiting.values()))
        self._remove(sorted(leaving, key=Waiter.order), now)
        return due

    def is_revoked_or_expired(self, waiter: Waiter) -> bool:
        """Unlike Celery's ``Request.revoked()``, this needs no request and changes nothing. It is
        also true of a possible copy, which ``SingletonRequest.revoked`` spares."""
        stamps = waiter.stamps and stamp_names(self._celery.revoked_stamps())
        return (
            any(stamp in stamps for stamp in waiter.stamps)
            or self._celery.is_revoked(waiter.task_id)
            or waiter.expires_at <= monotonic()
        )

    def discard_if_revoked(self, waiter: Waiter) -> bool:
        """Lets Celery end a revoked or expired waiter: it stores ``REVOKED``, and acknowledges.
        True means that the waiter is gone. It returns false, and does nothing, for any other
        waiter, and also for a revoked or expired one that has no body or may be a copy."""
        if not (waiter.request and waiter.request.revoked()):
            return False
        # After Celery's acknowledgement this move does nothing. It takes the waiter out of its line
        # if a task's own ``Request.revoked`` has returned true without acknowledging.
        self._mover.move(Phase.UNFINISHED, waiter)
        return True

    def _leaves_at(self, waiter: Waiter) -> float:
        """When the waiter's ``expires`` or the broker's limit on holding it passes, by
        ``time.monotonic()``. It is infinite if there is neither. ``lock_wait`` has no part in
        it."""
        return min(self._held_until(waiter), waiter.expires_at)

    def _held_until(self, waiter: Waiter) -> float:
        """When the message has to be given back, by ``time.monotonic()``. It is infinite except on
        RabbitMQ, and a later call can give a later time."""
        return self._broker.may_hold_until(waiter.message, waiter.arrived_at, is_running=False)

    def _remove(self, waiters: Sequence[Waiter], now: float) -> None:
        """Ends the waiters that are revoked or expired, and gives back those that have been held
        for as long as the broker allows. A revoked or expired one without a body is given back too,
        as Celery needs the request to end it. One that may be a copy stays in line."""
        returning = []
        for waiter in waiters:
            if self.discard_if_revoked(waiter):
                continue
            if not waiter.request or now >= self._held_until(waiter):
                returning.append(waiter)
            else:
                # It may be the copy of a job that has started, whose outcome ``REVOKED`` would
                # overwrite. So it stays in line, and Celery checks it again on its way to the pool.
                waiter.expires_at = math.inf
                self.set_leave_timer(waiter)
        if returning:
            self._mover.move(Phase.GIVEN_BACK, *returning)
        # RabbitMQ drops an expired message as it is requeued, and then no worker would ever end its
        # claim or its placeholder. So those are withdrawn here.
        for waiter in returning:
            if not waiter.request and self.is_revoked_or_expired(waiter):
                with suppress(Unavailable):
                    self._store.finish(None, waiter.holder_and_message()[1], "withdrawn")
