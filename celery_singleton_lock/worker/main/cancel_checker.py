"""Ends the cancelled messages for which deliver.lua would run too late, or never.

- A message that is counting down asks for its locks only when it is due. Until then its caller,
  its chain and its chord would wait, and so would the locks of a job whose workflow it is part of.
- A step of a spanned workflow that takes no lock runs no script. So it is checked before the pool.

A thread asks Redis and writes to the result backend, so that Celery's loop waits for neither. It
starts with the first such message, and ends with the connection to the broker.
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

#: Seconds between checks of the messages that are counting down, and the most that one check takes.
#: After a cancel each has to be checked again, which must not take up the worker or Redis.
_CHECK_EVERY, _MOST_AT_ONCE = 0.4, 400
#: A message that is due within this many seconds is left to end in the usual way.
_SOON = 0.5


def _question(request: Request) -> cancelling.Question:
    if isinstance(request, SingletonRequest) and (delivery := request.delivery()):
        return cancelling.about_unstarted(delivery.holder, delivery.message)
    return cancelling.about_workflow(workflow_steps.ended_with(request))


class CancelChecker:
    """Serves one connection to the broker. ``intercept`` and ``close`` run on Celery's loop."""

    def __init__(
        self, store: Store, consumer: Any, broker: Broker, pool: PoolSubmitter, loop: Loop
    ) -> None:
        self._store, self._consumer, self._broker = store, consumer, broker
        self._celery, self._pool, self._loop = WorkerState(consumer), pool, loop
        #: The requests that are counting down, and those of them that have yet to be checked.
        self._counting_down: dict[Request, None] = {}
        self._unchecked: dict[Request, None] = {}
        #: The steps that are due and have yet to be checked, and the requests that are to be ended.
        self._due_steps, self._to_end = deque[Request](), deque[Request]()
        #: What ``cancelling.last_cancel`` gave when ``_unchecked`` was last filled.
        self._last_cancel: int | None = None
        self._check_at = 0.0
        self._sleep, self._has_thread = threads.WakeableSleep(), False
        signals.task_received.connect(self._on_received)

    def close(self) -> None:
        """The broker delivers again whatever this has not acknowledged or sent to the pool."""
        signals.task_received.disconnect(self._on_received)
        self._counting_down.clear()
        self._sleep.wake()

    def _on_received(self, sender: Any, request: Request, **_: Any) -> None:
        if not request.eta or sender is not self._consumer:
            return
        if isinstance(request, SingletonRequest) or workflow_steps.ended_with(request):
            self._counting_down[request] = self._unchecked[request] = None
            self._ensure_thread()

    def intercept(self, request: Request) -> bool:
        """Sees a request that is due, and has a countdown or stamps. Returns true if the caller
        must not send it on, because it was ended during its countdown or is being checked."""
        self._counting_down.pop(request, None)
        if getattr(request, "singleton_ended_early", False):
            self._consumer.qos.increment_eventually()  # See ``_stop_countdown``.
            self._celery.forget(request)
            return True
        if isinstance(request, SingletonRequest) or not workflow_steps.ended_with(request):
            return False
        if self._loop.closed:  # The worker is stopping or reconnecting, and the thread has ended.
            if is_cancelled := bool(self._cancelled_steps([request])):
                self._celery.forget(request)
                self._acknowledge(request, cancelled.end(request.task, context_of(request)))
            return is_cancelled
        self._due_steps.append(request)
        self._ensure_thread()
        self._sleep.wake()
        return True

    def _ensure_thread(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            threads.repeat(self._work, lambda: self._loop.closed, name="cancels", may_be_green=True)

    def _on_loop(self, step: Any, *arguments: Any) -> None:
        self._loop.soon(lambda: self._loop.closed or step(*arguments))

    # In the thread

    def _work(self) -> float:
        """Steps that are due come first in each turn, since they are waiting to run."""
        if steps := [self._due_steps.popleft() for _ in range(len(self._due_steps))]:
            found = threads.log_errors(partial(self._cancelled_steps, steps)) or ()
            for step in steps:
                self._loop.soon(partial(self._release_step, step, step in found))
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
        """Finds none if Redis is down, since an ordinary task must not wait for it."""
        try:
            return self._cancelled_among(steps)
        except Unavailable:
            return set()

    def _cancelled_among(self, requests: list[Request]) -> set[Request]:
        found = cancelling.find_cancelled(self._store, [_question(each) for each in requests])
        return {requests[index] for index in found}

    def _check_countdowns(self) -> None:
        """Checks each message once after it has arrived, and once after each cancel. While there is
        no cancel, that takes one small request, however many messages are counting down."""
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

    def _release_step(self, request: Request, is_cancelled: bool) -> None:
        if is_cancelled or self._loop.closed:
            self._celery.forget(request)
            self._end(request)
        else:
            self._pool.submit(request)

    def _stop_countdown(self, request: Request) -> None:
        """Takes a cancelled request from its countdown, unless it is due or back on the broker."""
        is_given_back = getattr(request, "was_held", False) and not self._broker.has(
            request.message
        )
        is_due_soon = request.eta.timestamp() < time.time() + _SOON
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
        self._to_end.append(request)
        self._sleep.wake()

    def _acknowledge(self, request: Request, event: dict[str, Any] | None) -> None:
        if event:
            request.send_event("task-revoked", **event)
        request.acknowledge()
