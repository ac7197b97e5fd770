"""Keeps the messages of the jobs that the pool has accepted.

Such a message stays unacknowledged until its job is over, even without ``acks_late``, so that the
broker delivers it again if this worker dies. Plain Celery would have acknowledged it, so it must
take no prefetch slot, and must not run into the broker's limits on unacknowledged messages.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import TYPE_CHECKING

from ...runtime import threads
from ...store import Store, Unavailable
from ..brokers import Broker
from .phase import Phase
from .republish import republish

if TYPE_CHECKING:
    from .request import SingletonRequest

#: On the plain path, a message without ``acks_late`` is acknowledged this many seconds after the
#: pool has accepted it. By then its job has its locks, or has come back from the pool to wait.
_PLAIN_PATH_ACK_AFTER = 1.0
#: Seconds before a running job's message is copied again, if the broker did not take the copy.
_COPY_AGAIN_AFTER = 5.0


class RunningJobs:
    """The requests in the phase ``RUNNING``. It lasts as long as the worker, since jobs run on
    while the connection to the broker is made anew. Any thread may call it."""

    def __init__(self, store: Store, broker: Broker, *, prefetches: bool) -> None:
        """``prefetches`` says whether the worker fetches more messages than it has pool slots."""
        self._store, self._broker, self._prefetches = store, broker, prefetches
        self._requests: dict[str, SingletonRequest] = {}
        #: By token, the names of the running messages that have a copy on the broker.
        self._copied: dict[str, str] = {}
        #: By token, the earliest time for the next try at a copy. It is infinite during a try.
        self._copy_at: dict[str, float] = {}
        self._has_blocking_thread = False
        #: Set by ``SingletonStep.shutdown``, and not at a lost connection. It ends the thread of
        #: ``_renew_blocks``, and the one that ticks during the drain.
        self.is_closed = False

    def add(self, request: SingletonRequest) -> None:
        """``Mover`` calls this when the pool has accepted the request, which may yet come back to
        wait."""
        self._requests[request.token] = request
        # A worker that prefetches has other messages at hand, so it leaves this to the next tick.
        # A short job is over by then, and has cost the broker nothing.
        if not self._prefetches:
            self._free_prefetch_slot(request)

    def remove(self, request: SingletonRequest, *, is_over: bool) -> None:
        """``Mover`` calls this when a request leaves the phase ``RUNNING``, also to wait.
        ``is_over`` says that its message is being acknowledged. If the message has a copy on the
        broker, Redis is told to drop that copy if so, and else to stop blocking it."""
        self._requests.pop(request.token, None)
        self._copy_at.pop(request.token, None)
        if not (name := self._copied.pop(request.token, None)):
            return
        with suppress(Unavailable):
            if is_over:
                # The pool says this too, but if Redis is down, its retries end with its process.
                self._store.drop_copies(name)
            else:
                self._store.block_copies({request.token: name}, lasts=0)  # This lifts the block.
        self._broker.end_copied_job(request.message, is_over=is_over)

    def requests(self) -> list[SingletonRequest]:
        """Some of these may still be asking for their locks."""
        return list(self._requests.values())

    def tick(self) -> None:
        """Frees the prefetch slots of jobs without ``acks_late``. On the plain path it acknowledges
        their messages after ``_PLAIN_PATH_ACK_AFTER``, while they run. On RabbitMQ it replaces with
        a copy any running job's message that has been held for too long."""
        now, broker = monotonic(), self._broker
        for request in self.requests():
            self._free_prefetch_slot(request)
            age, message = time() - (request.time_start or math.inf), request.message
            if not broker.holds and age > _PLAIN_PATH_ACK_AFTER and not request.task.acks_late:
                broker.acknowledge(message)
            elif now > broker.may_hold_until(message, request.received_at, is_running=True):
                self._replace_with_copy(request)

    def block_redeliveries(self) -> None:
        """Call it when the connection is lost. RabbitMQ has then requeued the messages of jobs that
        are still running here, and those copies must not run or store an outcome meanwhile. On the
        Redis broker the messages stay held, so nothing is blocked."""
        running = self.requests()
        self._block_copies([r for r in running if r.was_held and not self._broker.has(r.message)])

    def _free_prefetch_slot(self, request: SingletonRequest) -> None:
        """Lets the worker fetch another message, as Celery's early acknowledgement would have. The
        message stays held, and a second call does nothing."""
        if not request.task.acks_late:  # With ``acks_late`` it takes one in plain Celery too.
            self._broker.free_prefetch_slot(request.message)

    def _replace_with_copy(self, request: SingletonRequest) -> None:
        """For a job that runs for longer than the broker lets a message be held. The copy waits in
        line on some worker. It is dropped when the job ends, and runs if this worker dies."""

        def try_again_later() -> None:
            """Is called if the copy was not confirmed. The original stays held, and copies stay
            blocked."""
            if request.phase is Phase.RUNNING:
                self._copy_at[request.token] = monotonic() + _COPY_AGAIN_AFTER

        if request.phase is Phase.RUNNING and monotonic() >= self._copy_at.get(request.token, 0):
            self._copy_at[request.token] = math.inf
            self._block_copies([request])
            republish(self._broker, request, on_failure=try_again_later)

    def _block_copies(self, requests: list[SingletonRequest]) -> None:
        """Tells Redis that this worker will give these messages their outcomes, so that copies of
        them wait. That lasts for one lease, and a thread renews it until the jobs have ended."""
        deliveries = filter(None, (request.delivery() for request in requests))
        new = {delivery.holder.token: delivery.message.call for delivery in deliveries}
        self._copied.update(new)
        with suppress(Unavailable):
            self._store.block_copies(new, self._store.settings.ttl)
        if new and not self._has_blocking_thread:
            self._has_blocking_thread, store = True, self._store.for_background()
            step = partial(self._renew_blocks, store)
            threads.repeat(step, lambda: self.is_closed, name="copies", then=store.close)

    def _renew_blocks(self, store: Store) -> float:
        """One pass of the thread: it makes the copies of running jobs' messages wait for another
        lease, and returns the seconds until the next pass. It renews no lock."""
        # A job can end in a pool's thread just as the loop copies its message, and leave an entry.
        running = {t: name for t, name in self._copied.copy().items() if t in self._requests}
        with suppress(Unavailable):
            store.block_copies(running, store.settings.ttl)
        return store.settings.ttl / 3
