"""The rules of waiting for locks without a message. Threads and coroutines both follow them."""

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
from ..store import Holder, Store, Unavailable
from ..store.verdicts import Granted, Wait
from . import guests, lease
from .lease import Grant, Lease, Owner

if TYPE_CHECKING:
    from celery import Task

#: Seconds between a waiter's looks at Redis, which keep its place and make up for a lost wake-up.
_LOOK_EVERY = 0.5

may_wait: ContextVar[bool] = ContextVar("singleton_may_wait", default=True)


class Asking:
    """One holder's way to its locks. Its owner makes it, and any one thread at a time may ask."""

    #: The last answer; None if Redis gave none.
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
        if current_task:
            holder = guests.as_guest(holder, guests.hosts_of(current_task.request))
        self.store, self.holder, self._task = store, holder, task
        self._wait = store.usual_wait(holder) if wait is None else wait
        self._started = self._ask_at = monotonic()
        self._deadline = self._started + self._wait
        self._blocks_a_loop = bool(owner.coroutine and not owner.awaits)
        #: Whether it may be in the way of those ahead of it in line.
        self.nested = bool(current_task or self._blocks_a_loop or lease.already_held(owner))
        self.look_every = min(_LOOK_EVERY, holder.ttl / 3)
        self._grant = partial(
            Grant, task=task, within=within, ends_with_task=bool(current_task), owner=owner
        )

    def ask(self, listen: Callable[[], str]) -> Grant | None:
        """None if it has to wait, and ``LockUnavailable`` once it may not.

        ``listen`` is called before it first lines up, and names the waiter that is to be woken.
        """
        while True:
            for outer in lease.entered():  # A signal interrupts no code of this library.
                if isinstance(outer, Grant) and outer.stopped_by and outer.interrupt:
                    outer.interrupt = None
                    raise outer.stopped_by
            answer = self._answer()
            if isinstance(answer, Grant):
                return answer
            if monotonic() >= self._deadline or not may_wait.get():
                who, waited = self.holder.task or "hold()", monotonic() - self._started
                raise LockUnavailable(f"{who} waited {waited:.1f} s: {answer}")
            if self.holder.waiter or not self.verdict:
                return None
            report.waiting(self._task, self.holder, self.verdict)
            self.holder.waiter = listen()  # Before it lines up, so that no wake-up is missed.

    def pause(self) -> float:
        """Seconds until it has to ask again, even if there is no news."""
        return max(0, min(self._deadline, self._ask_at) - monotonic())

    def withdraw(self) -> None:
        """Frees whatever Redis has for it."""
        lease.release(self.store, partial(Store.release, holder=self.holder), self.holder.token)

    def _answer(self) -> Grant | str:
        """The grant, or why there is none."""
        store, holder, asked_at = self.store, self.holder, monotonic()
        self._ask_at = math.inf
        try:
            ticket_ttl = holder.ttl if holder.waiter else 0
            verdict = store.acquire(holder, ticket_ttl=ticket_ttl, nested=self.nested)
        except Unavailable as error:
            self.verdict = None
            return f"Redis cannot be used ({error})"
        if isinstance(verdict, Granted):
            return self._grant(store, holder, verdict, asked_at)
        self.verdict = verdict
        if verdict.lasts:
            self._ask_at = monotonic() + verdict.lasts / 1000
        if verdict.cause == "fresh":  # That happens once, and is not counted as waiting.
            self._deadline = max(self._deadline, self._ask_at + self._wait + 0.001)
        return self._why(verdict)

    def _why(self, verdict: Wait) -> str:
        need, record = self.holder.needs[verdict.lock - 1], self.holder.records[verdict.lock - 1]
        if self._blocks_a_loop and need.limit == 1 and lease.held_by_this_thread(record):
            self._deadline = self._started
            return (
                f"another coroutine has {need.label}, and waiting would block it. "
                "Write `async with hold(...)`"
            )
        if verdict.cause == "forgot":
            return "Redis forgot its locks a moment ago, and grants none for one lease"
        if verdict.cause == "fresh":
            return "Redis was empty a moment ago, and grants no lock yet"
        if verdict.cause == "paused":
            return f"{need.label if verdict.lock else 'its task'} is paused"
        if verdict.cause == "rate":
            return f"the rate of {need.label} allows no start yet"
        return f"{need.label} is taken"
