"""Gets the waiters whose turn has come into the pool. Until one has a pool slot, its reserved
permits keep other jobs waiting. So it is given back if another worker could start it at once."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic

from ...store import Unavailable
from ..brokers import Broker
from ..patches.consumer import PoolSubmitter
from ..patches.worker_state import WorkerState
from .idle_workers import IdleWorkers
from .loop import Loop
from .mover import Mover
from .phase import Phase
from .waiter import Waiter
from .waiter_table import WaiterTable

#: Seconds for which a ready job waits for a slot here before it may go to another worker. Its
#: wake-up often arrives just before the pool reports that the last holder's slot is free.
_WAIT_FOR_OWN_SLOT = 0.02
#: Seconds between looks for an idle worker, while ready jobs have no slot and none is found.
_CHECK_EVERY = 0.1


class ReadyJobs:
    """Sends the waiters in the phase ``READY`` to the pool, in the order of their turns and within
    Celery's ``rate_limit``. It gives back one that has no body, and one for which only another
    worker has a slot. It never asks Redis for locks."""

    def __init__(
        self,
        broker: Broker,
        celery: WorkerState,
        pool: PoolSubmitter,
        waiters: WaiterTable,
        mover: Mover,
        loop: Loop,
        idle_workers: IdleWorkers,
    ) -> None:
        self._broker, self._celery, self._pool = broker, celery, pool
        self._waiters, self._mover, self._loop = waiters, mover, loop
        self._idle_workers = idle_workers
        #: By task name, when its Celery ``rate_limit`` allows the next start.
        self._next_start: dict[str, float] = {}
        #: Whether a timer is set for ``_find_slots``.
        self._has_timer = False

    def submit(self) -> None:
        """Sends the pool each ready job that it can take. Call it without the waiters' mutex,
        because the solo pool runs the job in here. If any is left without a slot, it sets the timer
        for ``_find_slots``. If a slot is left free, it announces that this worker is idle."""
        waiters = self._waiters
        while waiters.ready and (waiter := self._take_next()):
            self._pool.submit(waiter.request)
        with waiters.mutex:
            free = self._celery.free_slots()
            if (waiters.ready or (waiters.submitted and free < 0)) and not self._has_timer:
                self._has_timer = True
                self._loop.after(_WAIT_FOR_OWN_SLOT, self._find_slots)
            if free > 0 and not self._idle_workers.is_this_one_idle:
                self._idle_workers.announce(is_idle=True)

    def submit_without_slots(self) -> None:
        """Sends the pool every ready job that may start, even if it is full. ``Watcher`` calls this
        before a new job goes straight to the pool, where that would take the next free slot ahead
        of them all. Call it without the waiters' mutex."""
        while waiter := self._take_next(even_without_slot=True):
            self._pool.submit(waiter.request)

    def submit_after_end(self) -> None:
        """Any thread calls this when a job has ended, to have the loop ``submit`` on its next turn.

        That is left out if ``submit`` would do nothing. Without a ready job, it only sets the timer
        for waiters that queue for the pool, or announces that the worker has become idle. Celery
        may still count the job that has ended, so 0 free slots can be about to become 1."""
        if self._celery.free_slots() < 0:
            has_work = bool(self._waiters.submitted)
        else:
            has_work = not self._idle_workers.is_this_one_idle
        if has_work or self._waiters.ready:
            self._loop.soon(self.submit)

    def announce_free_slots(self) -> None:
        """Tells other workers whether this one is idle. ``submit`` says so as soon as it is. That
        it is busy again is said only here, at each tick, or every job would cost Redis two
        commands."""
        with self._waiters.mutex:
            self._idle_workers.announce(is_idle=self._celery.free_slots() > 0)

    def without_slot(self) -> list[Waiter]:
        """The waiters whose turn has come and that can still be given back: first those in the
        queue in front of a prefork pool, then those that have not been sent to the pool. The list
        can include a Redis broadcast, which the broker would not deliver again: see
        ``Broker.has``."""
        tokens = (getattr(request, "token", "") for request in self._pool.queued())
        queued = filter(None, map(self._waiters.submitted.get, tokens))
        return [*queued, *self._waiters.ready.values()]

    def _take_next(self, *, even_without_slot: bool = False) -> Waiter | None:
        """Moves the first ready job that may start to ``IN_POOL``, for the caller to submit. That
        needs a free slot, unless the pool has a queue from which the job can be taken out again. A
        job that its ``rate_limit`` delays is passed over. So is one without a body, which is given
        back if there is a slot. It returns None once a shutdown has begun."""
        with self._waiters.mutex:
            if self._loop.closed or self._celery.is_stopping():
                return None
            has_slot = even_without_slot or self._celery.free_slots() > 0
            found, without_body = None, []
            for waiter in self._waiters.ready.values() if has_slot or self._pool.has_queue else ():
                if not waiter.request:
                    without_body.append(waiter)
                elif self._take_from_rate_limit(waiter.request.type):
                    found = waiter
                    break
            if found:
                self._mover.move(Phase.IN_POOL, found)
            # A waiter without a body can start only once the broker has delivered it again.
            if has_slot and without_body:
                self._mover.move(Phase.GIVEN_BACK, *without_body)
            return found

    def _take_from_rate_limit(self, task_name: str) -> bool:
        """Counts one start against the task's Celery ``rate_limit``, or returns false if it is too
        soon. Celery applies the limit before jobs join a line, and they could leave it in a burst.
        This keeps its own times, and takes nothing from Celery's bucket."""
        if not (rate := self._celery.rate_limit(task_name)):
            return True
        now = monotonic()
        if now < self._next_start.get(task_name, 0):
            return False
        self._next_start[task_name] = now + 1 / rate
        self._loop.after(1 / rate, self.submit)
        return True

    def _find_slots(self) -> None:
        """Runs on a timer for as long as any job whose turn has come has no pool slot. If the pool
        is full, it gives such jobs back for idle workers. It then submits what it can of the
        rest."""
        pause = _CHECK_EVERY
        try:
            with self._waiters.mutex:
                if self._celery.free_slots() <= 0 and self._give_to_idle_workers():
                    pause = _WAIT_FOR_OWN_SLOT
            # Requests that queue inside the pool take every slot as it comes free, and a ready job
            # would never see one. So it joins that queue, though it cannot be taken out again.
            while self._is_behind_other_requests() and (
                waiter := self._take_next(even_without_slot=True)
            ):
                self._pool.submit(waiter.request)
            self.submit()
        finally:
            self._has_timer = bool(self.without_slot())
            if self._has_timer:
                self._loop.after(pause, self._find_slots)

    def _is_behind_other_requests(self) -> bool:
        """Whether there are ready jobs, while requests that came from no line queue for the pool.
        ``_find_slots`` then submits the ready jobs without a free slot, or they would never get
        one."""
        submitted = self._waiters.submitted.values()
        own = sum(not self._celery.is_active(each.request) for each in submitted)
        return bool(self._waiters.ready) and self._celery.free_slots() + own < 0

    def _give_to_idle_workers(self) -> bool:
        """Gives back one job for each other worker that is idle. It returns whether it gave any,
        and ``_find_slots`` then looks again sooner. A job goes to its queue and not to that worker,
        so any worker may get it, even this one. Its permits stay reserved meanwhile, for
        ``KEEP_PERMITS_FOR`` in save_turns.lua."""
        ready_before, idle, leaving = monotonic() - _WAIT_FOR_OWN_SLOT, dict[str, int](), []
        with suppress(Unavailable):
            for waiter in self.without_slot():
                has_waited = self._waiters.ready_since[waiter.token] <= ready_before
                if has_waited and self._broker.has(waiter.message):
                    queue = waiter.message.singleton_queue
                    if queue not in idle:
                        idle[queue] = self._idle_workers.count(queue)
                    if idle[queue]:
                        idle[queue] -= 1
                        leaving.append(waiter)
        self._idle_workers.announce(is_idle=False)
        if leaving:
            self._mover.move(Phase.GIVEN_BACK, *leaving)
        return bool(leaving)
