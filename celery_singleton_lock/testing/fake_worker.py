"""A broker and a worker in memory: it keeps messages, and runs each when its turn has come.

Like a real worker, it puts a message in line, listens for its wake-up, and then hands it to
Celery's tracer. So the scripts alone decide what runs, and when.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from celery import Celery, states
from celery.app.trace import build_tracer
from celery.worker.request import Request
from kombu import Message

from ..config.headers import HEADER
from ..config.values import LONGEST
from ..locking import heartbeat, lease, workflow_steps
from ..merging import variants
from ..runtime import report
from ..store import cancelling, random_name, waiter_name
from ..store.verdicts import Cancelled, Joined, Replaced, Wait
from ..task import SingletonTask
from ..worker import cancelled
from ..worker.delivery import POOL_CONTEXT, Delivery, PoolContext
from ..worker.main import merged
from ..worker.patches.requests import context_of
from ..worker.pool import hooks
from ..worker.pool.attempt import Dropped, MustWait
from .fake_store import FakeStore
from .wiring import rewired

_HOSTNAME = "celery@test"


@dataclass
class _Queued:
    request: Request
    #: When the message next asks for its locks, in microseconds, unless a wake-up comes first.
    ask_at: float
    has_waited: bool = False


class FakeWorker:
    def __init__(self, app: Celery, store: FakeStore) -> None:
        self._app, self._store = app, store
        self._name = waiter_name(_HOSTNAME)
        self._wakeups = store.wakeups(self._name)
        #: The messages that are not over, by token, in the order of their calls.
        self._queued: dict[str, _Queued] = {}
        self._is_busy = False
        # The scripts count in milliseconds, so the clock stops on a whole one.
        self._now = store.stopped_at = (time.time_ns() // 10**6 + 1) * 1000

    @contextmanager
    def serving(self) -> Iterator[None]:
        hooks.install_for_deliveries()  # A real worker does this as it starts.
        with closing(self._wakeups), rewired(self._app, self._receive, lambda: self._now / 1e6):
            yield

    def advance(self, seconds: float) -> None:
        if self._is_busy:
            raise RuntimeError("a job cannot call advance(). To pretend a long run, use running()")
        end, self._is_busy = self._now + round(seconds * 1e6), True
        try:
            self._run_what_is_due()
            while self._now < end:
                asks = (each.ask_at for each in self._queued.values())
                self._move_towards(min([end, *asks, *(at for at, _ in self._store.pause_ends)]))
                self._run_what_is_due()
        finally:
            self._is_busy = False

    def _move_towards(self, moment: float) -> None:
        """Moves the clock towards ``moment``. It first renews the leases that the test itself
        holds, as with ``hold()``, and moves by at most half of the shortest, so that none lapses.
        """
        leases = [each for each in heartbeat.leases() if each.store is self._store]
        if leases:
            heartbeat.renew(self._store, leases)
        limits = (self._now + each.holder.ttl * 1e6 / 2 for each in leases)
        self._now = self._store.stopped_at = int(min([moment, *limits]))

    def _receive(self, message: Message) -> None:
        request, token = Request(message, app=self._app, hostname=_HOSTNAME), random_name()
        counted = variants.counted(message.headers, self._store.settings)
        pool_context = PoolContext(token, counted, self._name, can_return=True)
        request.request_dict["properties"][POOL_CONTEXT] = tuple(pool_context)
        due = round(request.eta.timestamp() * 1e6) if request.eta else self._now
        self._queued[token] = _Queued(request, due)

    def _end_pauses(self) -> None:
        """Advances the line behind each pause whose time is up. Nothing in Redis wakes anyone then:
        a real worker finds out through its next renewal of its tickets.
        """
        pauses = self._store.pause_ends
        if ended := {record: False for at, record in pauses if at <= self._now}:
            pauses[:] = [(at, record) for at, record in pauses if at > self._now]
            self._store.renew_tickets(self._name, ended, LONGEST)

    def _is_cancelled(self, request: Request) -> bool:
        question = cancelling.about_workflow(workflow_steps.ended_with(request))
        if delivery := _delivery_of(request):
            question = cancelling.about_unstarted(delivery.holder, delivery.message)
        return bool(cancelling.find_cancelled(self._store, [question]))

    def _end_cancelled_countdowns(self) -> None:
        """Does what ``CancelChecker`` does in a worker."""
        queued = self._queued.copy().items()
        counting_down = {
            token: each.request
            for token, each in queued
            if each.ask_at > self._now and each.request.eta and not each.has_waited
        }
        if not (counting_down and cancelling.last_cancel(self._store)):
            return
        for token, request in counting_down.items():
            if self._is_cancelled(request):
                del self._queued[token]
                cancelled.end(request.task, context_of(request))
                if delivery := _delivery_of(request):
                    delivery.end(self._store, "discarded")

    def _run_what_is_due(self) -> None:
        while True:
            self._end_pauses()
            self._end_cancelled_countdowns()
            for token, _ in self._wakeups.wait(0):
                if token in self._queued:
                    self._queued[token].ask_at = self._now
                elif token == cancelling.EVERY_TOKEN:
                    for each in self._queued.values():
                        each.ask_at = self._now if each.has_waited else each.ask_at
            due = [token for token, each in self._queued.copy().items() if each.ask_at <= self._now]
            if not due:
                return
            is_over = True
            try:
                is_over = self._deliver(self._queued[due[0]])
            finally:
                if is_over:
                    del self._queued[due[0]]

    def _deliver(self, queued: _Queued) -> bool:
        """Does for one message what a worker's main process and pool would. Returns True if the
        message is over, and False if it has to wait.
        """
        request = queued.request
        if delivery := _delivery_of(request):
            # The caller learnt that the call had joined a run too late to stop this message.
            if into := delivery.header.get("joined"):
                _end_as_joined(request, into)
                return True
            verdict = delivery.ask(ticket_ttl=LONGEST, reserve=True)
            request.request_dict[HEADER] = delivery.header_now()
            if isinstance(verdict, Joined):
                report.merged(request.task, request.id, verdict.id)
                _end_as_joined(request, verdict.id)
                return True
            if isinstance(verdict, Wait):
                if not queued.has_waited:
                    report.waiting(request.task, delivery.holder, verdict)
                queued.has_waited = True
                queued.ask_at = self._now + (verdict.lasts * 1000 or math.inf)
                return False
        elif workflow_steps.ended_with(request) and self._is_cancelled(request):
            cancelled.end(request.task, context_of(request))
            return True
        outcome = copy_context().run(self._trace, request)
        if outcome and isinstance(outcome.retval, MustWait):
            request.request_dict[HEADER], verdict = outcome.retval.args
            queued.ask_at = self._now + verdict.lasts * 1000
            return False
        dropped_for = outcome and isinstance(outcome.retval, Dropped) and outcome.retval.args[0]
        if isinstance(dropped_for, Replaced):
            merged.announce(request.task, context_of(request), None)
        elif isinstance(dropped_for, Cancelled):
            merged.announce(request.task, context_of(request), None, cancelling.REASON)
        if outcome and outcome.state == states.FAILURE and self._app.conf.task_eager_propagates:
            raise outcome.retval
        return True

    def _trace(self, request: Request) -> Any:
        """Runs the request in Celery's tracer. Returns its ``TraceInfo``, which is None for a
        success.
        """
        # The job must not re-enter locks that the test holds. This runs in a copy of the test's
        # context, so the test keeps them.
        for each in lease.entered():
            lease.leave(each)
        tracer = build_tracer(request.name, request.task, hostname=_HOSTNAME, app=self._app)
        return tracer(request.id, request.args, request.kwargs, vars(context_of(request))).info


def _end_as_joined(request: Request, into: str) -> None:
    merged.store(request.task, context_of(request), into)
    merged.announce(request.task, context_of(request), into)


def _delivery_of(request: Request) -> Delivery | None:
    """Reads the request as the main process would. None if it goes to the pool without a ticket."""
    if not (isinstance(request.task, SingletonTask) and request.task.singleton_options.takes_locks):
        return None
    try:
        delivery = Delivery(request.task, context_of(request), in_pool=False)
    except Exception:  # The pool meets the same error, and fails the task.
        return None
    return delivery if delivery.can_line_up else None
