"""The hooks by which the main process learns of one delivery: its start, its end, a time limit, a
revoke. They also delay its acknowledgement until its job is over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import wraps
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from ...config.headers import HEADER
from ...locking.holding import without_waiting
from ...merging import header, variants
from ...merging.header import Header
from ...runtime import threads, tracing
from ...store import Holder, Message, Unavailable, random_name, store_of
from ...store.cancelling import REASON
from ...store.started import had_started
from ...store.verdicts import Cancelled, Joined, Replaced, Verdict, Wait
from ..delivery import POOL_CONTEXT, Delivery, PoolContext
from ..patches.events import Dispatcher, sends_task_events
from ..patches.requests import (
    context_of,
    mixing_into_requests,
    without_retry_state,
    wrap_on_success,
)
from ..patches.worker_state import request_by_id
from ..pool.attempt import Dropped, MustWait
from ..pool.run_hooks import skipping_after_return
from . import merged
from .events import WithheldEvents, withholding_received_events
from .phase import Phase

if TYPE_CHECKING:
    from celery import Task

    from .watcher import Watcher

    Request = Any
else:
    Request = object

#: What the gevent and eventlet pools give ``on_success`` for a task whose greenlet they have
#: killed.
_KILLED_GREENLET = (False, None, None)


class SingletonRequest(Request):
    """Mixed in before the ``Request`` class of each task that takes locks.

    Without ``acks_late``, Celery acknowledges a message as its job starts, and sets
    ``acknowledged``. Here that flag is set as usual, but the broker hears only when the job is
    over.
    """

    watcher: Watcher
    eventer: Dispatcher
    expires: datetime | None
    #: Only ``Mover.move`` changes it.
    phase = Phase.RECEIVED
    #: Whether the main process need not tell Redis that the message is over, because the pool has
    #: done so, or because the message will be delivered again.
    is_end_recorded = False
    #: Whether Celery ends the job although its body has not returned: at a hard time limit, a
    #: terminate or the death of its child. The body may still be running.
    has_forced_outcome = False
    #: The job's holder and message, saved at such a forced outcome, while its lease can still be
    #: read. ``Mover`` then ends its run in Redis without freeing its locks.
    saved_holder_and_message: tuple[Holder, Message] | None = None
    #: Whether this worker has tried to publish a copy of the message. Its marker must then stay.
    was_republished = False
    #: The events that monitors have not been sent yet. None unless task events are on.
    withheld_events: WithheldEvents | None = None
    #: If this may be a copy, the request that the worker already had under the same task id.
    #: ``WorkerState`` files it under that id again, so that a terminate still finds it.
    earlier_request: Request | None = None
    #: Whether the next ``acknowledge()`` is the one that Celery makes as a job starts.
    _skips_next_ack = False
    #: Whether Celery's ``cancel`` has stopped the job without an outcome, as at a cold shutdown.
    _is_stopped_by_celery = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_on_success(cls, _then_end_delivery)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.token, self.received_at = random_name(), monotonic()
        self.header: Header = {}
        self.counted_headers: dict[str, str] = {}
        threads.log_errors(self._read_headers)
        #: Whether the broker has redelivered the message, or a worker has published it again.
        self.was_delivered_before = bool(
            self.delivery_info["redelivered"] or self.header.get("put_offs")
        )
        #: Whether another delivery of the message may have started. Celery would store ``REVOKED``
        #: over that one's outcome, so a revoke or an expiry is ignored until Redis rules that out.
        self.may_be_a_copy = self.was_delivered_before
        #: Whether the broker's class was holding the message when this request was made. If it no
        #: longer is, a request that has not started must not run: see
        #: ``Watcher._is_back_on_broker``.
        self.was_held = self.watcher.is_held(self)
        #: Whether its wait has been logged, and is not to be logged again. That is assumed of a
        #: copy that a worker has published, which has "put_offs". A message that was only requeued,
        #: as every give-back on the Redis broker is, does not gain that field, and is logged anew.
        self.has_waited = "put_offs" in self.header
        self.write_pool_context(None)
        if self.may_be_a_copy:
            threads.log_errors(self._arrive_as_possible_copy)
        if self.may_be_a_copy and self.expires:
            # A waiter's timer is set from ``expires``, so that is cleared now if it does not apply.
            # If Redis is down, ``maybe_expire`` asks again.
            with suppress(Unavailable):
                self._clear_expiry_if_started()

    def _read_headers(self) -> None:
        """Reads the library's header, and the headers that decide the job's variant. If this
        raises, the error is logged and the request goes on without what was not read."""
        self.header = header.read(self.request_dict, header.text_of(self.id))
        self.counted_headers = variants.counted(self.message.headers, store_of(self.app).settings)

    def _arrive_as_possible_copy(self) -> None:
        """Keeps a copy from hiding the running job, in Celery's table of requests and in monitors.
        Celery is about to file this request under its id, and to send "task-received"."""
        self.earlier_request = request_by_id(self.id)
        if events := self._withhold_events():
            events.expect_received(self.id)

    def write_pool_context(self, process_name: str | None) -> None:
        """Puts what the pool needs of this delivery, such as its token, into a copy of the
        request's ``properties``. ``process_name`` is None at first, and ``Line.admit`` sets it to
        the name of the worker's tickets. The pool takes no ticket itself, and needs the name to
        take over or remove this one."""
        received_at = self.received_at if self.eta else None
        context = PoolContext(self.token, self.counted_headers, process_name, True, received_at)
        properties = {**self.request_dict["properties"], POOL_CONTEXT: tuple(context)}
        self.request_dict["properties"] = properties

    def write_header(self, fields: Header) -> None:
        """Replaces the library's header in what the pool will get. Kombu's message is unchanged."""
        self.header = self.request_dict[HEADER] = fields

    def delivery(self) -> Delivery | None:
        """Reads the request anew, so a change to the result is lost unless ``write_header`` saves
        it. None if no job can be made of its arguments: the pool then meets the same error, and
        fails the task."""
        try:
            return Delivery(self.task, context_of(self), in_pool=False)
        except Exception:
            return None

    # Revokes and expiry

    def revoked(self) -> bool:
        """False while this may be a copy, even if its id is revoked. Celery's own method does more
        than answer: it stores ``REVOKED`` and acknowledges the message."""
        return not self.may_be_a_copy and bool(super().revoked())

    def maybe_expire(self) -> bool:
        """``expires`` limits when a job may first start. So it does not apply to a message that is
        delivered again because the worker that had started it died."""
        if self.expires and self.was_delivered_before:
            if time() < self.expires.timestamp():
                return False
            try:
                self._clear_expiry_if_started()
            except Unavailable:  # It cannot start without Redis either, and is checked again then.
                return False
        return bool(super().maybe_expire())

    def _clear_expiry_if_started(self) -> None:
        """Asks Redis whether an earlier delivery's body had started, and if so removes ``expires``
        from this request. It raises ``Unavailable`` if Redis is down."""
        if (delivery := self.delivery()) and had_started(self.watcher.store, delivery.message):
            self.expires = None

    # What monitors are told

    def _withhold_events(self) -> WithheldEvents | None:
        """Puts a ``WithheldEvents`` in place of the request's dispatcher, once, and returns it. It
        is called on arrival for a possible copy, and for every request as the pool accepts it.
        While task events are off it replaces nothing."""
        dispatcher = self.eventer  # Celery sets this again when it has a new connection.
        if sends_task_events(dispatcher) and dispatcher is not self.withheld_events:
            self.eventer = self.withheld_events = WithheldEvents(dispatcher)
        return self.withheld_events

    def announce_verdict(self, verdict: Verdict, waits_for: str = "") -> None:
        """Shows a joined message as revoked, in the result backend and to monitors, unless the run
        has the same task id as the message. For one that waits, it notes ``waits_for`` for tracing,
        and sends a withheld "task-received". That text is empty for a copy. Any other verdict does
        nothing here, and nothing is acknowledged."""
        if isinstance(verdict, Joined) and verdict.id != header.text_of(self.id):
            self._announce_merged_or_cancelled(verdict.id)
        elif isinstance(verdict, Wait) and waits_for:
            self.request_dict["properties"][tracing.WAITED_FOR] = waits_for
            # Redis has answered and found it no copy, so its "task-received" is true.
            if self.withheld_events and not verdict.is_for_redis:
                self.withheld_events.flush()

    def _announce_drop(self, verdict: Verdict, has_begun: bool) -> None:
        """Tells monitors of a message that the pool has ended with no outcome. A joined, replaced
        or cancelled one is shown as revoked, and a copy is not.

        ``has_begun`` is true only of a body that "restart" or a cancel has stopped, and keeps its
        withheld "task-started". It is false for a body that ran while another delivery took over,
        since that one reports its start and end.
        """
        if self.withheld_events and not has_begun:
            self.withheld_events.discard_start()
        if isinstance(verdict, Replaced):  # The main process leaves this verdict to the pool.
            self._announce_merged_or_cancelled(None)
        elif isinstance(verdict, Cancelled):
            self._announce_merged_or_cancelled(None, REASON)
        self.announce_verdict(verdict)

    def _announce_merged_or_cancelled(self, into: str | None, reason: str | None = None) -> None:
        """Sends ``task_revoked`` and "task-revoked". ``into`` is the task id of the run that the
        message has joined, and only then is ``REVOKED`` stored from here, by a thread and unless
        the result is ignored. Without it the message was replaced, or ``reason`` says that it was
        cancelled."""

        def announce() -> None:
            context = context_of(self)
            if into:  # The state of a replaced or cancelled call has been stored by the pool.
                merged.store_later(self.task, context, into)
            with without_waiting():  # Users' receivers of ``task_revoked`` may call ``hold()``.
                fields = merged.announce(self.task, context, into, reason)
            self.send_event("task-revoked", **fields)

        threads.log_errors(announce)

    # Its start and its acknowledgement

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        """Celery calls this when the pool begins the request, which does not have its locks yet. So
        "task-started" is withheld, and Celery's early acknowledgement does not reach the broker."""
        self._skips_next_ack = not self.task.acks_late
        self._withhold_events()
        self.watcher.mover.move(Phase.RUNNING, self)
        super().on_accepted(pid, time_accepted)

    def acknowledge(self) -> None:
        """Celery's call at a job's start only sets ``acknowledged``. Any other ends the delivery:
        Redis is told if the pool has not done so, and then the broker."""
        if self._skips_next_ack:
            self._skips_next_ack, self.acknowledged = False, True
        elif self.watcher.end(self, Phase.ACKNOWLEDGED):
            # The broker has been told. Celery's own method still has to run, to restore the
            # prefetch count after a reconnection, and does nothing while this flag is set.
            self.acknowledged = False
            super().acknowledge()

    def reject(self, requeue: bool = False) -> None:
        """Rejects the message as Celery does. With ``requeue``, Redis is not told from here that it
        is over, since it will be delivered again. A started job without ``acks_late`` is
        acknowledged instead."""
        if self.acknowledged:  # Plain Celery has acknowledged it by now, and cannot reject it.
            self.acknowledge()
        else:
            self.is_end_recorded |= requeue
            self.watcher.end(self, Phase.REJECTED)
            super().reject(requeue)

    def _end_after_pool(self) -> None:
        """Runs after Celery's handler of the job's end, and sends the delayed acknowledgement if
        Celery counts the message as acknowledged. If it does not, or if its ``cancel`` has stopped
        the job, the request moves to ``UNFINISHED``. Its message is then left for the broker to
        deliver again, unless Celery has rejected it already."""
        # Any later event sends a withheld start first, but after ``Ignore`` Celery sends none.
        if self.withheld_events and self.withheld_events.started_at:
            self.withheld_events.flush()
        if self.acknowledged and not self._is_stopped_by_celery:
            self.acknowledge()
        else:
            self.is_end_recorded = True
            self.watcher.end(self, Phase.UNFINISHED)

    # Its ends. Celery runs users' errbacks and hooks in these. ``without_waiting`` keeps a
    # ``hold()`` in one of them from blocking the main process.

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """At a hard limit, Celery stores the failure and the delivery ends, but no lock is freed
        here. A prefork child is killed only afterwards, and ``ChildLeaseRenewer.release_dead`` then
        frees its locks. Under gevent the pool has released them already, at ``task_postrun``."""
        if soft:
            super().on_timeout(soft, timeout)
            return
        self._before_forced_outcome()
        try:
            with without_waiting(), skipping_after_return(not self.watcher.has_locks(self)):
                super().on_timeout(soft, timeout)
        finally:
            self._end_after_pool()

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        """Celery's handler of a revoke with ``terminate``. If the pool has accepted the job, its
        run is first marked as closing. No lock is freed here: that waits until the body has
        stopped. A waiter that may be a copy is left alone."""
        if self.may_be_a_copy and self.phase is Phase.WAITING:
            # The worker that runs the job ends it, and this copy is then dropped. If it turns out
            # to be no copy, Celery still has its id among the revoked ones.
            return
        self.may_be_a_copy = False  # A terminate is for every other delivery of the id.
        if self.time_start:
            self._before_forced_outcome()
        with without_waiting():
            super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        """Celery's own method, which stops a job at a cold shutdown or a lost connection. It has
        nothing to do with ``control.cancel``. The message is not acknowledged, and so is delivered
        again.

        The job may have failed already, with its result still unread. Celery would store ``RETRY``
        over that failure, and it would stay, since a finished job is not run again.
        """
        # This can run in a signal handler, so Redis is not told here.
        self._is_stopped_by_celery = True
        with without_retry_state(self):
            super().cancel(*args, **kwargs)

    def _before_forced_outcome(self, is_dead: bool = False) -> None:
        """Stops calls from joining the run, before Celery stores an outcome for a body that has not
        returned: at a hard time limit, a terminate or, with ``is_dead``, the death of its child.
        The job keeps its locks until the body has really stopped: they are freed by the pool's own
        release, or by ``ChildLeaseRenewer.release_dead`` once its child is dead."""
        self.has_forced_outcome, self.is_end_recorded = True, False
        self.watcher.mark_run_closing(self, is_dead)

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        """``return_ok`` is false if the pool has lost the job, as when its child has died. Celery
        also calls this for an ``Ignore``, which is how ``MustWait`` and ``Dropped`` get here. After
        ``MustWait``, Celery's handler is skipped and the message is not acknowledged."""
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, MustWait) and not self.has_forced_outcome:
            return self._return_to_wait(*error.args)
        if isinstance(error, Dropped) and not self.has_forced_outcome:
            self._announce_drop(*error.args)
        if not return_ok:
            self._before_forced_outcome(is_dead=True)
        try:
            with without_waiting():
                return super().on_failure(exc_info, send_failed_event, return_ok)
        finally:
            self._end_after_pool()

    def _return_to_wait(self, fields: Header, verdict: Wait) -> None:
        """The pool could not have the job's locks. This undoes what ``on_accepted`` did, so that
        the same request can be sent to the pool again. ``fields`` is its header by now."""
        if self.withheld_events:
            self.withheld_events.discard_start()
        self.write_header(fields)
        self.acknowledged, self.time_start, self.worker_pid = False, None, None
        self.is_end_recorded = False
        self.watcher.must_wait(self, verdict)


def _then_end_delivery(on_success: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a request class's ``on_success``, so that the delayed acknowledgement is sent after it.
    Celery calls ``on_success`` whenever the pool returns from a job, also from a failed one."""

    @wraps(on_success)
    def wrapper(self: SingletonRequest, result: Any, **kwargs: Any) -> Any:
        """The pool has returned, and so has told Redis of the job's end, unless Celery has forced
        an outcome before."""
        self.is_end_recorded = not self.has_forced_outcome
        if self._is_stopped_by_celery and result == _KILLED_GREENLET:
            self._end_after_pool()  # Celery would acknowledge the message, which has no outcome.
            return None
        value = on_success(self, result, **kwargs)
        has_failed = result[0]
        if not has_failed:  # For a failure, Celery has just called ``on_failure``, which ends it.
            self._end_after_pool()
        return value

    return wrapper


@contextmanager
def watch_requests(task: Task, consumer: Any) -> Iterator[None]:
    """A task's strategy that is started in here makes ``SingletonRequest``s, if the task takes
    locks. Celery starts each strategy again for each connection to the broker. It changes nothing
    if ``SingletonStep`` is off because an essential patch has failed."""
    watcher = getattr(consumer, "singleton_watcher", None)
    if not (watcher and task.singleton_options.takes_locks):
        yield
        return
    with (
        mixing_into_requests(task, SingletonRequest, watcher=watcher),
        withholding_received_events(consumer.event_dispatcher),
    ):
        yield
