"""Returns a backlog to the broker when thousands of waiters get their turn at once.

That happens when a pause or an outage of Redis ends. The jobs would all queue for this worker's
pool. At the back of their queue on the broker they keep their order, and every worker fetches
them as fast as its own pool allows.
"""

from __future__ import annotations

from ...store import keys
from ..brokers import Broker
from ..patches.worker_state import WorkerState
from .mover import Mover
from .phase import Phase
from .waiter import Waiter
from .waiter_table import WaiterTable

#: With this many waiters due to ask Redis, one whose body was dropped starts a backlog: it goes to
#: the back of its queue, and not to the front. The due waiters after it then go there too.
_MANY_DUE = 25
#: A worker keeps at least this many jobs whose turn has come. That is more than one line reserves
#: permits for at a time (MOST_RESERVED in _lines.lua), so one lock's jobs never count as a backlog.
_LEAST_KEPT = 128


class Backlog:
    """Collects the waiters that are to go to the back of their queue, and gives them back in
    batches. ``Line`` calls it under the waiters' mutex.

    Once one waiter has gone to the back of its queue, those behind it must go too, or they would
    start before it. ``_is_returning`` and ``_ended_pauses`` say which those are.
    """

    def __init__(
        self, broker: Broker, celery: WorkerState, waiters: WaiterTable, mover: Mover
    ) -> None:
        self._broker, self._celery, self._waiters, self._mover = broker, celery, waiters, mover
        #: The waiters that the next ``flush`` gives back.
        self._batch: list[Waiter] = []
        #: True from when a waiter goes to the back of its queue until no waiter is due. Meanwhile
        #: ``take`` takes every waiter that may go there, of any task or lock.
        self._is_returning = False
        #: The records of tasks whose pause has ended, and whose waiters are going to the broker.
        self._ended_pauses: set[str] = set()

    def take_without_asking(self, waiter: Waiter, woken_at: str | None) -> bool:
        """Takes a waiter that was woken by the end of its task's pause, if those before it in that
        line have gone to the broker. It then need not ask Redis for its locks first. As with
        ``take``, the caller must ``flush``."""
        if woken_at in self._ended_pauses and self._can_go_to_the_back(waiter):
            self._batch.append(waiter)
            return True
        return False

    def take(self, waiter: Waiter, waited_at: str | None, due: int) -> bool:
        """Takes a waiter whose turn has come, if it is part of a backlog. ``waited_at`` is the
        record in whose line it was, and ``due`` is how many more waiters are about to ask Redis. A
        waiter that is taken stays ``WAITING`` until the next ``flush``, and the caller must not
        make it ready."""
        # One without a body goes to the broker in any case. At the front of the queue, each batch
        # of them would overtake the batch before it.
        is_one_of_many_without_body = not waiter.request and due >= _MANY_DUE
        is_backlog = self._is_returning or is_one_of_many_without_body or self._is_pool_overloaded()
        if not (is_backlog and self._can_go_to_the_back(waiter)):
            return False
        self._is_returning = True
        if waited_at == keys.whole_task(waiter.task):
            self._ended_pauses.add(waited_at)
        self._batch.append(waiter)
        return True

    def note_pause(self, record: str) -> None:
        """A waiter has found this record paused again. Waiters that are woken there must then ask
        Redis, so ``take_without_asking`` no longer takes them."""
        self._ended_pauses.discard(record)

    def flush(self, *, is_last: bool) -> bool:
        """Gives back the waiters that were taken since the last call, to the back of their queues.
        ``is_last`` says that no more waiters are due. It returns whether there were any: Redis then
        wakes the next in their lines, so ``Line._ask_due`` sets the timer for another slice."""
        self._is_returning &= not is_last
        batch, self._batch = self._batch, []
        if batch:
            self._mover.move(Phase.GIVEN_BACK, *batch, requeue="back")
        return bool(batch)

    def _is_pool_overloaded(self) -> bool:
        """Whether the ready, queued and running jobs that came through a line are at least
        ``_LEAST_KEPT``, and twice the prefetch count. Never true of a worker with no prefetch
        limit."""
        jobs = len(self._waiters.ready) + len(self._waiters.submitted)
        return jobs >= _LEAST_KEPT and 0 < 2 * self._celery.prefetch_count() <= jobs

    def _can_go_to_the_back(self, waiter: Waiter) -> bool:
        """False under "wait", where a message that is away for longer than a lease loses its turn.
        Also false for a message that the broker does not hold, such as a broadcast on Redis. The
        policy is not looked at for a waiter without a body, which has to go to the broker
        anyway."""
        keeps_order = waiter.delivery and waiter.delivery.message.policy.keeps_order
        return self._broker.has(waiter.message) and not keeps_order
