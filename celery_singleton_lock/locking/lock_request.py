"""The rules of waiting for locks where there is no message: in ``hold()`` and in a direct call.

Blocked threads and coroutines follow the same rules, and differ only in how they sleep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from celery import current_task

from ..errors import LockUnavailable
from ..runtime import report
from ..store import Holder, Store, Unavailable, keys
from ..store.verdicts import Granted, Wait
from . import lease, workflow_steps
from .lease import Grant, Lease, Owner

if TYPE_CHECKING:
    from celery import Task

#: The most seconds between renewals of a request's ticket, and so the cost of a lost wake-up.
RENEW_EVERY = 0.5

#: False inside ``without_waiting()``.
may_wait: ContextVar[bool] = ContextVar("singleton_may_wait", default=True)


class LockRequest:
    """One holder's request for its locks, from the first try until the grant or the deadline.

    Create it in the thread or coroutine that wants the locks, because it reads that one's context.
    Any one thread at a time may then call ``ask``.
    """

    #: Redis's last answer, or None if the last try got no answer.
    verdict: Wait | None = None

    def __init__(
        self,
        store: Store,
        holder: Holder,
        owner: Owner,
        wait: float | None,
        task: Task | None,
        within: Sequence[Lease],
    ) -> None:
        """``within`` are the owner's leases that already cover the rest of its locks."""
        if current_task:
            holder = workflow_steps.as_workflow_step(
                holder, workflow_steps.spanning_jobs_of(current_task.request)
            )
        self.store, self.holder, self._task = store, holder, task
        self._wait = store.usual_wait(holder) if wait is None else wait
        self._started = self._ask_at = monotonic()
        self._deadline = self._started + self._wait
        #: True for a plain ``with hold()`` in a coroutine, whose wait stops the whole event loop.
        self._blocks_event_loop = bool(owner.coroutine and not owner.awaits)
        #: Whether the owner occupies something that those ahead of it in line may need: a pool
        #: slot, an event loop or another lock. To avoid that deadlock, Redis lets such a request
        #: take a permit that was reserved for another and has stayed unused.
        self._is_nested = bool(current_task or self._blocks_event_loop or lease.already_held(owner))
        self._grant = partial(
            Grant, task=task, within=within, ends_with_task=bool(current_task), owner=owner
        )

    def ask(self, join_renewer: Callable[[], str]) -> Grant | None:
        """Asks Redis for the locks. Returns None if the caller should wait and then ask again, and
        raises ``LockUnavailable`` once its time is up.

        The first try does not line up, so that free locks need no subscription. If that try fails,
        ``join_renewer`` must add this request to a ``TicketRenewer`` and return its name.
        """
        while True:
            # The signal that stops an enclosing body raises nothing while this library's code is on
            # the stack. Raise its error here, or a replaced job would wait until the deadline.
            for outer in lease.entered():
                if isinstance(outer, Grant) and outer.stopped_by and outer.interrupt:
                    outer.interrupt = None
                    raise outer.stopped_by
            asked_at = monotonic()
            answer = self._try_once(asked_at)
            if isinstance(answer, Grant):
                return answer
            # An answer counts as of its request, since this thread may have been held up after it.
            answered_at = asked_at if self.verdict else monotonic()
            if answered_at >= self._deadline or not may_wait.get():
                who, waited = self.holder.task or "hold()", monotonic() - self._started
                raise LockUnavailable(f"{who} waited {waited:.1f} s: {answer}")
            if self.holder.waiter or not self.verdict:
                return None
            report.waiting(self._task, self.holder, self.verdict)
            self.holder.waiter = join_renewer()  # Subscribe before lining up, to miss no wake-up.

    def pause(self) -> float:
        """Seconds until the caller must ask again even if it is not woken."""
        return max(0, min(self._deadline, self._ask_at) - monotonic())

    def blocking_record(self) -> str | None:
        """The record in whose line the last verdict put it: a lock's, or its paused task's."""
        if self.verdict and self.verdict.lock:
            return self.holder.records[self.verdict.lock - 1]
        return keys.whole_task(self.holder.task) if self.verdict and self.holder.task else None

    def must_poll(self) -> bool:
        """Whether it should ask again after each renewal, because no wake-up may come.

        That is so if Redis did not answer. It is also so if the request may be in a deadlock, which
        Redis breaks only when it is asked: the request is nested, or it and another ticket may each
        have a permit reserved that the other waits for.
        """
        verdict = self.verdict  # The renewer's thread calls this, while ``ask`` may clear it.
        return not verdict or self._is_nested or verdict.may_deadlock

    def withdraw(self) -> None:
        """Gives up its ticket, and any permit that Redis has reserved or granted for it."""
        lease.release(self.store, partial(Store.release, holder=self.holder), self.holder.token)

    def _try_once(self, asked_at: float) -> Grant | str:
        """The grant, or else the reason to give in ``LockUnavailable``."""
        store, holder = self.store, self.holder
        self._ask_at = math.inf
        try:
            ticket_ttl = holder.ttl if holder.waiter else 0
            verdict = store.acquire(holder, ticket_ttl=ticket_ttl, nested=self._is_nested)
        except Unavailable as error:
            self.verdict = None
            return f"Redis cannot be used ({error})"
        if isinstance(verdict, Granted):
            return self._grant(store, holder, verdict, asked_at)
        self.verdict = verdict
        if verdict.lasts:
            self._ask_at = monotonic() + verdict.lasts / 1000
        if verdict.cause == "fresh":  # An empty server's short pause does not count against `wait`.
            self._deadline = max(self._deadline, self._ask_at + self._wait + 0.001)
        return self._reason(verdict)

    def _reason(self, verdict: Wait) -> str:
        """Puts the verdict into words. It also ends the wait if that could never succeed."""
        spec, record = (
            self.holder.permit_specs[verdict.lock - 1],
            self.holder.records[verdict.lock - 1],
        )
        if self._blocks_event_loop and spec.limit == 1 and lease.held_by_this_thread(record):
            self._deadline = self._started
            return (
                f"another coroutine has {spec.label}, and waiting would block it. "
                "Write `async with hold(...)`"
            )
        if verdict.cause == "forgot":
            return "Redis forgot its locks a moment ago, and grants none for one lease"
        if verdict.cause == "fresh":
            return "Redis was empty a moment ago, and grants no lock yet"
        if verdict.cause == "paused":
            return f"{spec.label if verdict.lock else 'its task'} is paused"
        if verdict.cause == "rate":
            return f"the rate of {spec.label} allows no start yet"
        return f"{spec.label} is taken"
