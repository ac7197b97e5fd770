"""Jobs whose turn has come, on their way to a pool slot. While they lack one their locks are idle,
so they go to another worker if one has nothing to do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Any

from ..store import Store, Unavailable
from .loop import Loop
from .pipeline import Pipeline
from .ticket import Ticket

#: A job's turn can come a moment before the pool says that the last holder's slot is free.
_GRACE = 0.02
#: Seconds between looks for an idle worker, while none is found.
_LOOK_EVERY = 0.1


class Starts:
    def __init__(
        self,
        store: Store,
        pipeline: Pipeline,
        loop: Loop,
        mutex: AbstractContextManager[Any],
        give_back: Callable[[Sequence[Ticket]], None],
    ) -> None:
        self._store, self._pipeline, self._loop = store, pipeline, loop
        self._mutex, self._give_back = mutex, give_back
        #: By token: those that the pool does not have yet, and those that it has.
        self._ready: dict[str, Ticket] = {}
        self._handed: dict[str, Ticket] = {}
        #: Since when each has had its turn, if the broker can take it to another worker.
        self._movable: dict[str, float] = {}
        #: By task name, when its ``rate_limit`` allows the next start.
        self._next_start: dict[str, float] = {}
        self._is_looking = self._is_idle = False

    def add(self, ticket: Ticket, *, is_movable: bool) -> None:
        self._ready[ticket.token] = ticket
        if is_movable:
            self._movable[ticket.token] = monotonic()

    def remove(self, token: str) -> Ticket | None:
        self._movable.pop(token, None)
        return self._handed.pop(token, None) or self._ready.pop(token, None)

    def is_flooded(self) -> bool:
        """Whether it has far more to do than it would ever have fetched."""
        return 0 < 2 * self._pipeline.prefetch_count() <= len(self._ready) + len(self._handed)

    def advance(self) -> None:
        """Starts what can start. Call it without the mutex: the solo pool runs the job in here."""
        while self._ready and (ticket := self._next()):
            self._pipeline.hand_over(ticket.request)
        with self._mutex:
            free = self._pipeline.free_slots()
            if (self._ready or (self._handed and free < 0)) and not self._is_looking:
                self._is_looking = True
                self._loop.after(_GRACE, self._look)
            if free > 0 and not self._is_idle:
                self._offer(True)

    def update_offer(self) -> None:
        """A busy worker is idle for a moment after each job, so this is left to the next tick."""
        with self._mutex:
            self._offer(self._pipeline.free_slots() > 0)

    def _offer(self, is_idle: bool) -> None:
        self._is_idle = is_idle
        self._loop.wakeups.offer_slots(self._pipeline.queues() if is_idle else ())

    def _next(self, *, anyway: bool = False) -> Ticket | None:
        with self._mutex:
            pipeline = self._pipeline
            if self._loop.closed or pipeline.is_stopping():
                return None
            has_slot = anyway or pipeline.free_slots() > 0
            for ticket in list(self._ready.values()) if has_slot or pipeline.can_recall else ():
                if not ticket.request:  # It starts when it has been through the broker.
                    if has_slot:
                        self.take_back([ticket])
                        self._give_back([ticket])
                elif self._rate_allows(ticket.request.type):
                    self._handed[ticket.token] = self._ready.pop(ticket.token)
                    return ticket
            return None

    def _rate_allows(self, task_name: str) -> bool:
        """Celery limits the rate at which jobs join the line. This limits that of their starts."""
        if not (rate := self._pipeline.rate_limit(task_name)):
            return True
        now = monotonic()
        if now < self._next_start.get(task_name, 0):
            return False
        self._next_start[task_name] = now + 1 / rate
        self._loop.after(1 / rate, self.advance)
        return True

    def waiting(self) -> list[Ticket]:
        """Those that have no slot."""
        tokens = (getattr(request, "token", "") for request in self._pipeline.queued())
        return [*filter(None, map(self._handed.get, tokens)), *self._ready.values()]

    def take_back(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            if ticket.token in self._handed:
                self._pipeline.recall(ticket.request)
            self.remove(ticket.token)

    def _look(self) -> None:
        pause = _LOOK_EVERY
        try:
            with self._mutex:
                if self._pipeline.free_slots() <= 0 and self._share():
                    pause = _GRACE
            # Other jobs would take every slot that comes free, so these must queue among them.
            while self._others_wait() and (ticket := self._next(anyway=True)):
                self._pipeline.hand_over(ticket.request)
            self.advance()
        finally:
            self._is_looking = bool(self.waiting())
            if self._is_looking:
                self._loop.after(pause, self._look)

    def _others_wait(self) -> bool:
        own = sum(not self._pipeline.is_running(each.request) for each in self._handed.values())
        return bool(self._ready) and self._pipeline.free_slots() + own < 0

    def _share(self) -> bool:
        """Gives back one job for each worker that is idle. Returns whether there was any."""
        ripe, idle, leaving = monotonic() - _GRACE, dict[str, int](), []
        self._offer(False)
        with suppress(Unavailable):
            for ticket in self.waiting():
                if self._movable.get(ticket.token, float("inf")) <= ripe:
                    queue = ticket.raw.singleton_queue
                    if queue not in idle:
                        idle[queue] = self._store.idle_workers(queue)
                    if idle[queue]:
                        idle[queue] -= 1
                        leaving.append(ticket)
        if leaving:
            self.take_back(leaving)
            self._give_back(leaving)
        return bool(leaving)
