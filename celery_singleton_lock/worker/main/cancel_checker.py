"""Ends the messages of ``control.cancel`` for which deliver.lua would run too late, or never.

- A message that is counting down asks for its locks only when it is due. Until then its caller, its
  chain and its chord would wait, and so would the locks of a job whose workflow it is part of.
- A *step*, in this module, is a message of an ordinary task that ends with a ``spans_workflow``
  job: it is in that job's workflow, or is its callback or the next in its chain. It runs no script,
  so it is checked before it goes to the pool.

Waiters and running jobs are not checked here. A thread asks Redis and writes to the result backend,
so that Celery's loop waits for neither. It starts with the first such message, and ends with the
connection to the broker.
"""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from celery import signals

from ...locking import workflow_steps
from ...runtime import threads
from ...store import BadKey, Store, Unavailable, cancelling
from .. import cancelled
from ..patches.requests import context_of
from ..patches.worker_state import Request, WorkerState
from .request import SingletonRequest

if TYPE_CHECKING:
    from ..brokers import Broker
    from ..patches.consumer import PoolSubmitter
    from .loop import Loop

#: Seconds between checks of the messages that are counting down, and the most messages that one
#: check asks about. After any cancel all are checked again, which must not take up the worker or
#: Redis.
_CHECK_EVERY, _MOST_AT_ONCE = 0.4, 400
#: A cancelled message that is due within this many seconds is left to its countdown, so as not to
#: race with Celery's timer. It is found cancelled when it is due.
_DUE_SOON = 0.5


def _question(request: Request) -> cancelling.Question:
    """What find_cancelled.lua is to test for this request. An ordinary task's request, or one whose
    arguments make no job, counts as cancelled only if a job whose workflow it belongs to is."""
    if isinstance(request, SingletonRequest) and (delivery := request.delivery()):
        return cancelling.about_unstarted(delivery.holder, delivery.message)
    return cancelling.about_workflow(workflow_steps.ended_with(request))


class CancelChecker:
    """Ends cancelled messages that are counting down, and keeps the ordinary tasks of a cancelled
    ``spans_workflow`` job from the pool. Each connection to the broker has its own. ``intercept``
    and ``close`` run on Celery's loop."""

    def __init__(
        self, store: Store, consumer: Any, broker: Broker, pool: PoolSubmitter, loop: Loop
    ) -> None:
        self._store, self._consumer, self._broker = store, consumer, broker
        self._celery, self._pool, self._loop = WorkerState(consumer), pool, loop
        #: The requests that are counting down, and those for which Redis has yet to be asked, as
        #: ordered sets. The second may still have requests that have fallen due.
        self._counting_down: dict[Request, None] = {}
        self._unchecked: dict[Request, None] = {}
        #: Work for the thread: the ordinary tasks of spanned workflows that are kept from the pool
        #: until it has checked them, and the requests for which it is to store ``REVOKED``.
        self._due_steps, self._to_end = deque[Request](), deque[Request]()
        #: What ``cancelling.last_cancel`` gave when ``_unchecked`` was last filled.
        self._last_cancel: int | None = None
        self._check_at = 0.0
        self._sleep, self._has_thread = threads.WakeableSleep(), False
        signals.task_received.connect(self._on_received)

    def close(self) -> None:
        """Stops noting new countdowns, and wakes the thread, which ends because the loop has been
        closed already. It gives no message back: the broker delivers again whatever this has not
        acknowledged or sent to the pool."""
        signals.task_received.disconnect(self._on_received)
        self._counting_down.clear()
        self._sleep.wake()

    def _on_received(self, sender: Any, request: Request, **_: Any) -> None:
        """The receiver of ``task_received``, which every worker of this process sends. It notes
        this worker's requests that have a countdown, if their task takes locks or they belong to a
        spanned workflow. The thread checks them later."""
        if not request.eta or sender is not self._consumer:
            return
        if isinstance(request, SingletonRequest) or workflow_steps.ended_with(request):
            self._counting_down[request] = self._unchecked[request] = None
            self._ensure_thread()

    def intercept(self, request: Request) -> bool:
        """``Watcher.intercept`` shows this each request that is due, and has a countdown or stamps.
        True means that the caller must not send it on: it was ended during its countdown, or it is
        an ordinary task of a spanned workflow, which the thread checks and then has submitted or
        ended. A ``SingletonRequest`` is not checked here, since deliver.lua does that."""
        self._counting_down.pop(request, None)
        if getattr(request, "singleton_ended_early", False):
            # ``_stop_countdown`` has lowered the prefetch count, and Celery's timer does so next.
            self._consumer.qos.increment_eventually()
            self._celery.forget(request)
            return True
        if isinstance(request, SingletonRequest) or not workflow_steps.ended_with(request):
            return False
        if self._loop.closed:
            # The worker is stopping or reconnecting, and the thread has ended. So this call itself
            # asks Redis, and writes to the result backend.
            if is_cancelled := bool(self._cancelled_steps([request])):
                self._celery.forget(request)
                self._acknowledge(request, cancelled.end(request.task, context_of(request)))
            return is_cancelled
        self._due_steps.append(request)
        self._ensure_thread()
        self._sleep.wake()
        return True

    def _ensure_thread(self) -> None:
        """Starts the one thread of this connection, which is a greenlet under gevent and eventlet.
        It runs until the loop is closed, even with nothing left to check."""
        if not self._has_thread:
            self._has_thread = True
            threads.repeat(self._work, lambda: self._loop.closed, name="cancels", may_be_green=True)

    def _on_loop(self, call: Any, *arguments: Any) -> None:
        """Has Celery's loop make the call. It is dropped if the connection has closed by then, and
        the broker delivers that message again."""
        self._loop.soon(lambda: self._loop.closed or call(*arguments))

    # In the thread

    def _work(self) -> float:
        """One pass of the thread, which does the first of these that applies: it checks all
        workflow steps that wait to run, stores ``REVOKED`` for one cancelled request, sleeps, or
        checks the countdowns. It returns a pause of 0, because its own sleep can be woken."""
        if steps := [self._due_steps.popleft() for _ in range(len(self._due_steps))]:
            found = threads.log_errors(partial(self._cancelled_steps, steps)) or ()
            for step in steps:
                self._loop.soon(partial(self._submit_or_end_step, step, step in found))
        elif self._to_end:
            request = self._to_end.popleft()
            fields = threads.log_errors(partial(cancelled.end, request.task, context_of(request)))
            self._on_loop(self._acknowledge, request, fields)
        elif (pause := self._check_at - time.monotonic()) > 0:
            self._sleep.for_at_most(pause)
        else:
            self._check_at = time.monotonic() + _CHECK_EVERY
            with suppress(Unavailable):
                self._check_countdowns()
        return 0

    def _cancelled_steps(self, steps: list[Request]) -> set[Request]:
        """Which of these ordinary tasks belong to a cancelled workflow. It finds none if Redis is
        down, since an ordinary task must not wait for it. They then run, even if they were
        cancelled."""
        try:
            return self._cancelled_among(steps)
        except Unavailable:
            return set()

    def _cancelled_among(self, requests: list[Request]) -> set[Request]:
        """Asks find_cancelled.lua about all of them in one request, and ends none. It raises
        ``Unavailable`` if Redis is down."""
        found = cancelling.find_cancelled(self._store, [_question(each) for each in requests])
        return {requests[index] for index in found}

    def _check_countdowns(self) -> None:
        """Checks each message once after it has arrived, and once after each cancel of any job, in
        batches. While there is no new cancel or message, that takes one small request, however many
        are counting down. If Redis remembers no cancel at all, no message is checked."""
        if not self._counting_down:
            self._unchecked.clear()
            return
        last_cancel = cancelling.last_cancel(self._store)
        if last_cancel is None:
            self._unchecked.clear()
        elif last_cancel != self._last_cancel and len(self._unchecked) < _MOST_AT_ONCE:
            self._last_cancel = last_cancel
            self._unchecked.update(self._counting_down.copy())
        # A retry may arrive before its first attempt has stored RETRY, which must not be stored
        # over REVOKED. So a message that has only just arrived is left for the next check.
        arrived_by = time.monotonic() - _CHECK_EVERY
        batch = [
            request
            for request in islice(self._unchecked.copy(), _MOST_AT_ONCE)
            if getattr(request, "received_at", 0) <= arrived_by
        ]
        with suppress(BadKey):  # These are then checked when they are due.
            for request in self._cancelled_among([r for r in batch if r in self._counting_down]):
                self._on_loop(self._stop_countdown, request)
        for request in batch:
            self._unchecked.pop(request, None)

    # On Celery's loop

    def _submit_or_end_step(self, request: Request, is_cancelled: bool) -> None:
        """Sends a workflow's ordinary task to the pool once it has been checked, or has the thread
        end it if it was cancelled. If the loop has closed meanwhile, it does neither: the message
        stays unacknowledged, and the broker delivers it again."""
        if self._loop.closed:
            self._celery.forget(request)
        elif is_cancelled:
            self._celery.forget(request)
            self._end(request)
        else:
            self._pool.submit(request)

    def _stop_countdown(self, request: Request) -> None:
        """Has the thread end a cancelled request that is counting down, unless it is due, nearly
        due or back on the broker. Celery's timer for it still fires, and ``intercept`` then drops
        the request."""
        is_given_back = getattr(request, "was_held", False) and not self._broker.has(
            request.message
        )
        is_due_soon = request.eta.timestamp() < time.time() + _DUE_SOON
        if request not in self._counting_down or is_given_back or is_due_soon:
            return
        del self._counting_down[request]
        # Celery has raised the prefetch count by one until the request is due, and its timer cannot
        # be stopped in every pool. So the count is lowered now, and ``intercept`` raises it again
        # just before that timer lowers it.
        request.singleton_ended_early = True
        self._consumer.qos.decrement_eventually()
        self._end(request)

    def _end(self, request: Request) -> None:
        """Queues the request for the thread, which stores ``REVOKED`` and sends ``task_revoked``.
        The loop acknowledges the message only after that."""
        self._to_end.append(request)
        self._sleep.wake()

    def _acknowledge(self, request: Request, event: dict[str, Any] | None) -> None:
        """Sends "task-revoked" with the fields in ``event``, and acknowledges the cancelled
        message. ``event`` is None if ``cancelled.end`` has raised, and the message is acknowledged
        all the same."""
        if event:
            request.send_event("task-revoked", **event)
        request.acknowledge()
