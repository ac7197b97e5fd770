"""Decides where each request goes next: when it falls due, and when the pool reports on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeVar, cast

from ...merging import variants
from ...runtime import report, threads
from ...store import BadKey, Unavailable
from ...store.loop_store import LoopStore
from ...store.verdicts import Joined, Wait
from ..brokers import Broker
from ..patches.consumer import PoolSubmitter
from . import dead_letters, exchanges
from .cancel_checker import CancelChecker
from .child_leases import ChildLeaseRenewer
from .line import Line
from .mover import Mover
from .phase import Phase
from .pool_leases import PoolLeases
from .republish import countdown_for, republish
from .request import SingletonRequest

Method = TypeVar("Method", bound=Callable[..., Any])

#: Seconds before a job on the plain path asks for its locks again, if the broker refused its copy.
_ASK_AFTER_FAILED_COPY = 1.0


def logging_errors(method: Method) -> Method:
    """Makes a method log what it would raise, and return None. An exception in the main process
    would end the worker, and the message that caused it would then end the next worker too."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        """Returns the method's value, or None if it has raised."""
        return threads.log_errors(partial(method, *args, **kwargs))

    return cast("Method", call)


class Watcher:
    """Decides each ``SingletonRequest``'s next phase: as it falls due, when the pool sends it back
    to wait, and when Celery ends it. It polls nothing: requests call it, from any thread. It lasts
    as long as the worker, and none of its public methods raises."""

    #: The latest connection's. It stays after that has closed, for the jobs that are still running.
    mover: Mover
    #: The latest connection's too. It stays for the countdowns that end before the next connection.
    cancel_checker: CancelChecker

    def __init__(
        self,
        consumer: Any,
        store: LoopStore,
        broker: Broker,
        pool: PoolSubmitter,
        children: ChildLeaseRenewer | None,
    ) -> None:
        self._consumer, self._broker, self._pool = consumer, broker, pool
        self._children = children
        #: The store that never makes Celery's loop wait for a connection.
        self.store = store
        self.leases = PoolLeases(children)
        #: None while there is no connection to the broker, and once a shutdown has begun.
        self.line: Line | None = None

    # A request falls due

    def intercept(self, request: Any) -> bool:
        """Sees each request of the worker, of any task, on its way to the pool. It returns true if
        the caller must not send it on: it waits, has ended, is back on the broker or is being
        published again, the line has submitted it already, or ``CancelChecker`` has taken it. After
        an error here it goes on, since the pool asks for its locks in any case."""
        is_timed_or_stamped = getattr(request, "eta", None) or getattr(request, "stamps", None)
        if is_timed_or_stamped and self._is_taken_by_cancel_checker(request):
            return True
        if not isinstance(request, SingletonRequest):
            return False
        if self._keep_from_pool(request):
            return True
        self.mover.move(Phase.IN_POOL, request)
        return False

    @logging_errors
    def _is_taken_by_cancel_checker(self, request: Any) -> bool:
        """True if the request was cancelled during its countdown, or is an ordinary task of a
        spanned workflow. ``CancelChecker`` submits the latter itself, unless it was cancelled."""
        return self.cancel_checker.intercept(request)

    @logging_errors
    def _keep_from_pool(self, request: SingletonRequest) -> bool:
        """Returns true if the request is dealt with here: its message is back on the broker, its
        caller has joined another run, ``Line.admit`` has taken it, or Redis is down on the plain
        path. Otherwise the caller sends it to the pool. It also renames a message that came through
        a dead-letter exchange or into several queues."""
        if self._is_back_on_broker(request):
            self.mover.move(Phase.GIVEN_BACK, request)
            return True
        exchanges.rename_after_its_queue(request, self._consumer)
        dead_letters.rename_if_rejected_before(request)
        sent, options = request.header, request.task.singleton_options
        if "joined" in sent:  # Its call joined another run, too late to stop Celery's publish.
            request.announce_verdict(Joined(sent["joined"]))
            request.acknowledge()
            return True
        if (request.counted_headers or variants.has_seen_headers()) and (
            delivery := request.delivery()
        ):
            variants.warn_of_differences(
                delivery.message, request.counted_headers, self.store.settings
            )
        # Most jobs find their locks free, so they save a round trip by asking only in the pool. A
        # message asks here first if it has named locks or must keep its order, if it may be a copy,
        # if it already has a ticket number, or if its call has chosen another policy. During an
        # outage every message joins the line, and on the plain path none does.
        takes_ticket_on_arrival = (
            options.takes_ticket_on_arrival
            or request.may_be_a_copy
            or "ticket" in sent
            or "policy" in sent
        )
        line = self.line
        waits_for_redis = line is not None and line.is_waiting_for_redis()
        if line and (takes_ticket_on_arrival or waits_for_redis) and self._broker.holds:
            return line.admit(request)
        request.may_be_a_copy = False
        if waits_for_redis:
            self.must_wait(request, Wait(cause="outage"))
        elif line and line.waiters.ready:
            line.ready.submit_without_slots()
        return waits_for_redis

    def _is_back_on_broker(self, request: SingletonRequest) -> bool:
        """Whether the request's message was held when it arrived, and no longer is. That happens
        when the connection is lost or closed, for example during its countdown. The broker then
        delivers the message again, so this request must not run. It is false for a message that was
        never held, as on the plain path."""
        return request.was_held and not self._broker.has(request.message)

    def is_held(self, request: SingletonRequest) -> bool:
        """Whether the broker's class holds the request's message. That says nothing of its locks,
        and is false on the plain path even while the message is unacknowledged."""
        return self._broker.has(request.message)

    # It cannot have its locks

    @logging_errors
    def must_wait(self, request: SingletonRequest, verdict: Wait) -> None:
        """The pool has told the job to wait, or Redis is down as a request falls due on the plain
        path. This may be a pool's thread, so ``_send_to_wait`` runs on the consumer's loop. With no
        line, as during a shutdown, it runs at once and gives the message back."""
        self.mover.move(Phase.MUST_WAIT, request)
        if line := self.line:
            line.loop.soon(partial(self._send_to_wait, line, request, verdict))
        else:
            self._send_to_wait(None, request, verdict)

    def _send_to_wait(self, line: Line | None, request: SingletonRequest, verdict: Wait) -> None:
        """Puts a request that must wait into the line, or on the plain path publishes it again. It
        is given back if the connection has closed meanwhile, and goes to the pool again if
        ``Line.admit`` refuses it."""
        self.mover.move(Phase.RECEIVED, request)
        if not line or line.loop.closed or self._is_back_on_broker(request):
            self.mover.move(Phase.GIVEN_BACK, request)
        elif not self._broker.holds:
            self._republish_with_countdown(line, request, verdict)
        elif not line.admit(request):
            self._submit(request)

    def _republish_with_countdown(
        self, line: Line, request: SingletonRequest, verdict: Wait
    ) -> None:
        """How a job waits on the plain path, where the worker cannot hold its message. It has no
        ticket, and so keeps no turn. If the copy is not confirmed, the original goes to the pool
        again after ``_ASK_AFTER_FAILED_COPY``."""
        self.mover.move(Phase.REPUBLISHED, request)
        if verdict.cause == "outage":
            # The main process has no waiters here, and so would not notice the outage itself. After
            # this has failed, ``Line.is_waiting_for_redis`` keeps further jobs out of the pool.
            with suppress(Unavailable):
                self.store.pool.command("PING")
        if not request.has_waited and (delivery := request.delivery()):
            report.waiting(request.task, delivery.holder, verdict)
        request.has_waited = True
        ask_again = partial(line.loop.after, _ASK_AFTER_FAILED_COPY, partial(self._submit, request))
        countdown = countdown_for(request, verdict)
        republish(self._broker, request, on_failure=ask_again, countdown=countdown)

    def _submit(self, request: SingletonRequest) -> None:
        """Sends a request to the pool again, without ``intercept``, to ask for its locks there. It
        is for one that ``Line.admit`` has refused, and for one on the plain path whose copy was not
        confirmed."""
        self.mover.move(Phase.IN_POOL, request)
        self._pool.submit(request)

    # It ends

    @logging_errors
    def has_locks(self, request: SingletonRequest) -> bool:
        """Whether the request's job has a lease in this process or in its child. Redis is not
        asked. ``on_timeout`` skips ``after_return`` for a job that has none."""
        return self.leases.has_locks(request)

    @logging_errors
    def mark_run_closing(self, request: SingletonRequest, is_dead: bool) -> None:
        """Celery is about to store an outcome for a body that has not returned: at a hard time
        limit, a terminate or its child's death. This saves the job's holder and message, and stops
        calls from joining the run, whether or not it has its locks yet. Only with ``is_dead``,
        which says that the pool has lost the job, are the locks of dead children freed here."""
        saved = self.leases.holder_and_message(request) or request.saved_holder_and_message
        failed_before_grant = None
        if not saved and (delivery := request.delivery()):
            saved, failed_before_grant = (delivery.holder, delivery.message), delivery.message
        if saved:
            holder, message = request.saved_holder_and_message = saved
            may_give_up = message.lock_wait is not None
            with suppress(BadKey):
                self.store.mark_closing(holder, all_locks=may_give_up, failed=failed_before_grant)
        if is_dead and self._children:  # Free a dead child's locks before its job is requeued.
            self._children.release_dead(self.store)

    def end(self, request: SingletonRequest, phase: Phase) -> bool:
        """Moves a request to one of the phases in which Celery ends it, and lets the next ready job
        have its slot. It returns false if the request had been acknowledged or rejected already.
        The locks of a job that has run are not freed here, but by the pool or by
        ``ChildLeaseRenewer``."""
        has_moved = self.mover.move(phase, request)
        if has_moved and (line := self.line):
            threads.log_errors(line.ready.submit_after_end)
        return has_moved

    @logging_errors
    def on_revoke(self, names: Sequence[str]) -> None:
        """A remote command is about to revoke these task ids and stamps. Redis is told first, so
        that no call joins such a job once it shows as ``REVOKED``. If Redis is down, ``LoopStore``
        sends that later. Revoked waiters leave their lines at the next tick."""
        if line := self.line:
            line.loop.soon(line.deadlines.note_revoke)
        with suppress(BadKey):
            self.store.revoke(names)
