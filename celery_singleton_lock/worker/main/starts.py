"""Jobs whose turn has come, on their way to a pool slot. While they lack one their locks are idle,
so they go to another worker if one has nothing to do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Any

from ...store import Store, Unavailable
from .loop import Loop
from .pipeline import Pipeline
from .ticket import Ticket

#: A job's turn can come a moment before the pool says that the last holder's slot is free.
_GRACE = 0.02
#: Seconds between looks for an idle worker, while none is found.
_LOOK_EVERY = 0.1
#: A worker keeps at least this many jobs whose turn has come. That is more than one line reserves
#: permits for at a time (MOST_RESERVED in _lines.lua), so the jobs of one lock start from here.
_LEAST_KEPT = 128


def broker_namespace(consumer: Any) -> str:
    """What tells a worker's queues from those of the same name in another app on its broker: the
    virtual host or database, and the key prefix. It is empty where both are the default."""
    address = consumer.conninfo
    virtual_host = str(address.virtual_host or "").strip("/")
    prefix = address.transport_options.get("global_keyprefix") or ""
    return prefix if virtual_host in ("", "0") else f"{virtual_host}/{prefix}"


class Starts:
    def __init__(
        self,
        store: Store,
        pipeline: Pipeline,
        loop: Loop,
        mutex: AbstractContextManager[Any],
        give_back: Callable[[Sequence[Ticket]], None],
        namespace: str,
    ) -> None:
        self._store, self._pipeline, self._loop = store, pipeline, loop
        self._mutex, self._give_back, self._namespace = mutex, give_back, namespace
        #: By token: those that the pool does not have yet, and those that it has.
        self._ready: dict[str, Ticket] = {}
        self._handed: dict[str, Ticket] = {}
        #: Since when each has had its turn, if the broker can take it to another worker.
        self._movable: dict[str, float] = {}
        #: By task name, when its ``rate_limit`` allows the next start.
        self._next_start: dict[str, float] = {}
        self._is_looking = self._is_idle = False
        #: When it last withdrew its offer of a slot.
        self._busy_since = 0.0

    def add(self, ticket: Ticket, *, is_movable: bool) -> None:
        self._ready[ticket.token] = ticket
        if is_movable:
            self._movable[ticket.token] = monotonic()

    def remove(self, token: str) -> Ticket | None:
        self._movable.pop(token, None)
        return self._handed.pop(token, None) or self._ready.pop(token, None)

    def is_flooded(self) -> bool:
        """Whether it has far more to do than it would ever have fetched."""
        prefetch, jobs = self._pipeline.prefetch_count(), len(self._ready) + len(self._handed)
        return prefetch > 0 and jobs >= max(2 * prefetch, _LEAST_KEPT)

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
        if self._is_idle and not is_idle:
            self._busy_since = monotonic()
        self._is_idle = is_idle
        queues = self._pipeline.queues() if is_idle else ()
        self._loop.wakeups.offer_slots([self._namespace + queue for queue in queues])

    def idle_workers(self, queue: str) -> int:
        """How many other workers could start a job of this queue at once."""
        # An offer is withdrawn on another connection, so Redis may count this one for a moment yet.
        counts_itself = self._is_idle or monotonic() < self._busy_since + _GRACE
        return max(self._store.idle_workers(self._namespace + queue) - counts_itself, 0)

    def _next(self, *, anyway: bool = False) -> Ticket | None:
        with self._mutex:
            pipeline = self._pipeline
            if self._loop.closed or pipeline.is_stopping():
                return None
            has_slot = anyway or pipeline.free_slots() > 0
            found, without_body = None, []
            for ticket in self._ready.values() if has_slot or pipeline.can_recall else ():
                if not ticket.request:
                    without_body.append(ticket)
                elif self._rate_allows(ticket.request.type):
                    found = ticket
                    break
            if found:
                self._handed[found.token] = self._ready.pop(found.token)
            if has_slot and without_body:  # They start when they have been through the broker.
                self.take_back(without_body)
                self._give_back(without_body)
            return found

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
        with suppress(Unavailable):
            for ticket in self.waiting():
                if self._movable.get(ticket.token, float("inf")) <= ripe:
                    queue = ticket.raw.singleton_queue
                    if queue not in idle:
                        idle[queue] = self.idle_workers(queue)
                    if idle[queue]:
                        idle[queue] -= 1
                        leaving.append(ticket)
        self._offer(False)
        if leaving:
            self.take_back(leaving)
            self._give_back(leaving)
        return bool(leaving)
