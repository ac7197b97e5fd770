"""The one function that changes a delivery's phase, with all the side effects of that."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from ...config.headers import HEADER
from ...locking import lease
from ...runtime import report, threads
from ...store import Store
from .phase import ENDS, IGNORED_MOVES, MOVES, Phase
from .waiter import Waiter

if TYPE_CHECKING:
    from ..brokers import Broker
    from ..patches.consumer import PoolSubmitter
    from ..patches.worker_state import WorkerState
    from .markers import MarkerCleanup
    from .request import SingletonRequest
    from .running_jobs import RunningJobs
    from .waiter_table import WaiterTable

#: Where in its queue a message that is given back goes. With "later" the broker is not told yet,
#: because the connection is closing and must stop fetching first. See ``Line.close``. On RabbitMQ,
#: "front" and "back" usually mean the holding queue: see ``_goes_back_as_a_copy`` there.
Requeue = Literal["front", "back", "later"]


class Mover:
    """Moves deliveries from phase to phase. Each connection to the broker has its own, since the
    waiters end with the connection. Running jobs outlast it, and are moved by the next."""

    def __init__(
        self,
        store: Store,
        broker: Broker,
        celery: WorkerState,
        pool: PoolSubmitter,
        waiters: WaiterTable,
        running: RunningJobs,
        markers: MarkerCleanup,
    ) -> None:
        self._store, self._broker, self._celery, self._pool = store, broker, celery, pool
        self._waiters, self._running, self._markers = waiters, running, markers

    def move(
        self, to: Phase, *deliveries: SingletonRequest | Waiter, requeue: Requeue = "front"
    ) -> bool:
        """Moves deliveries to a phase, and updates every table, Celery, Redis and the broker.

        A delivery is given as its request, or as its ``Waiter``, which is all that is left of one
        whose body was dropped. After a move to ``IN_POOL`` the caller sends the request to the
        pool, with no mutex held, because the solo pool runs the whole job in that call.

        It returns false if it moved none, as happens for ``IGNORED_MOVES``. It never raises: a move
        that ``MOVES`` lacks is logged as a bug and then made, so that no message is left behind.
        """
        has_moved = False
        for delivery in deliveries:
            # Nothing is called between this test and the assignment, so of two threads that
            # acknowledge one request, only one gets past it.
            if ((before := delivery.phase), to) in IGNORED_MOVES:
                continue
            delivery.phase, has_moved = to, True
            if to not in MOVES[before]:
                text = "A delivery has moved from the phase %r to %r, which should not follow it"
                report.log(logging.ERROR, "bug", text, before.value, to.value)
            try:
                self._apply_side_effects(delivery, before, to)
            except Exception as error:
                report.bug(error)
        if to is Phase.GIVEN_BACK:
            threads.log_errors(partial(self._give_back, deliveries, requeue))
        return has_moved

    def _apply_side_effects(
        self, delivery: SingletonRequest | Waiter, before: Phase, to: Phase
    ) -> None:
        """Does what one delivery's move implies, in this order: it tells Redis of an end that the
        pool has not reported, updates the tables of waiters and of running jobs, updates Celery's
        sets of requests, and acknowledges. It does not give back, which ``move`` does for all
        deliveries at once. Nor does it submit, reject or republish, which the callers of ``move``
        do."""
        waiter: Waiter | None
        if isinstance(delivery, Waiter):
            request, waiter = delivery.request, delivery
        else:
            request, waiter = delivery, self._waiters.find(delivery.token, before)

        # Redis must know that a message is over before the broker or the next in line can act.
        if request and to in ENDS and not request.is_end_recorded:
            threads.log_errors(partial(self._tell_redis_of_end, request))
        if waiter:
            self._waiters.refile(waiter, before, to)
            if to is Phase.READY:
                self._broker.take_prefetch_slot(delivery.message)
        if not request:
            return

        if before is Phase.RUNNING:
            self._running.remove(request, is_over=to is Phase.ACKNOWLEDGED)
        elif before is Phase.IN_POOL and to is Phase.GIVEN_BACK:
            self._pool.take_out(request)

        if to is Phase.RUNNING:
            self._running.add(request)
        elif to is Phase.ACKNOWLEDGED:
            # Celery itself forgets a request that ends in the pool.
            if before in (Phase.RECEIVED, Phase.WAITING):
                self._celery.forget(request)
            self._markers.acknowledge(request)
        elif to is Phase.WAITING:
            self._celery.unreserve(request)
        elif to is Phase.RECEIVED:
            self._celery.reserve(request)
        elif to in (Phase.MUST_WAIT, Phase.GIVEN_BACK, Phase.REPUBLISHED):
            self._celery.forget(request)

    def _tell_redis_of_end(self, request: SingletonRequest) -> None:
        """Runs finish.lua for a message that is over where the pool could not say so. Its run then
        leaves no outcome to follow. If the job never reached the pool, this also frees its ticket
        and reserved permits. After a hard time limit, a terminate or a child's death it frees no
        lock: the pool does, or ``ChildLeaseRenewer.release_dead``."""
        if saved := request.saved_holder_and_message:
            # The body may still be running. With no holder, the script leaves its permits alone.
            finish = partial(Store.finish, holder=None, message=saved[1], outcome="discarded")
            lease.release(self._store, finish)
        elif delivery := request.delivery():
            lease.release(self._store, partial(delivery.end, outcome="discarded"))

    def _give_back(self, deliveries: Sequence[SingletonRequest | Waiter], requeue: Requeue) -> None:
        """First save_turns.lua takes each ``Waiter`` out of its line, and keeps its ticket number
        for the next worker, and its reserved permits for two seconds. A delivery that is passed as
        a request is not in that script. Then the broker gets the messages in the given order, even
        if Redis is down, unless ``requeue`` is "later"."""
        waiters = [each for each in deliveries if isinstance(each, Waiter)]
        # This header is for RabbitMQ, where a message can go back as a copy. The Redis broker
        # requeues the message as it was stored, so there only the marker has the ticket number.
        for waiter in waiters:
            if header := waiter.header_for_next_delivery():
                waiter.message.headers[HEADER] = header
        leaving = [waiter.holder_and_message() for waiter in waiters]
        self._store.save_turns(self._waiters.process_name, leaving)
        if requeue == "front":
            self._broker.give_back([each.message for each in deliveries])
        elif requeue == "back":
            self._broker.send_to_back([each.message for each in deliveries])
