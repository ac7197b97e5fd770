"""A message in the main process. It gets its token here, its acknowledgement is put off until it
is over, and here its violent ends are seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import wraps
from time import monotonic, time
from typing import TYPE_CHECKING, Any, Protocol

from kombu.utils.imports import symbol_by_name

from ...config.headers import HEADER
from ...locking.holding import without_waiting
from ...merging import header, variants
from ...merging.header import Header
from ...runtime import threads, tracing
from ...store import Holder, Message, Store, Unavailable, random_name, store_of
from ...store.started import had_started
from ...store.verdicts import Joined, Replaced, Verdict, Wait
from ..delivery import RECEIPT, Delivery, Receipt
from ..pool.attempt import Dropped, MustWait
from ..pool.run_hooks import skipping_after_return
from . import events, merged
from .pipeline import context_of, request_by_id

if TYPE_CHECKING:
    from celery import Task

    Request = Any
else:
    Request = object


class Watcher(Protocol):
    """Who is told of a request's way. None of these raises."""

    @property
    def store(self) -> Store: ...
    def holds(self, request: WatchedRequest) -> bool: ...
    def has_locks(self, request: WatchedRequest) -> bool: ...
    def started(self, request: WatchedRequest) -> None: ...
    def came_back(self, request: WatchedRequest, verdict: Wait) -> None: ...
    def cut_off(self, request: WatchedRequest, is_dead: bool) -> None: ...
    def ended(self, request: WatchedRequest, acknowledge: bool) -> None: ...


class WatchedRequest(Request):
    """Mixed into the task's own ``Request`` class. Its way, by the hook that Celery calls:

    received --on_accepted--> in the pool --on_success, on_failure--> over: acknowledged or rejected
        ^                      |       |                                ^
        +--- it must wait -----+       +-- on_timeout, terminate --> cut off

    Celery's ``acknowledged`` says what Celery believes. The broker hears only once it is over.
    """

    watcher: Watcher
    eventer: events.Dispatcher
    expires: datetime | None
    #: Whether the pool has told Redis how it ended.
    has_reported = False
    #: Whether Celery has given up on it while its body may still run.
    is_cut_off = False
    #: Once it is cut off, what it holds its locks as.
    parts: tuple[Holder, Message] | None = None
    #: The events that it has not sent yet, if task events are on.
    withheld: events.Withheld | None = None
    #: If it may be a copy, the request that this worker already had under its id.
    namesake: Request | None = None
    #: Whether the next ``acknowledge()`` is the one that Celery makes as a job starts.
    _is_starting = False
    #: Whether Celery has stopped it without an outcome, as at a cold shutdown.
    _is_cancelled = False
    _is_over = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Celery derives a class whose ``on_success`` calls no other."""
        super().__init_subclass__(**kwargs)
        if on_success := vars(cls).get("on_success"):
            cls.on_success = _then_over(on_success)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.token, self.received_at = random_name(), monotonic()
        self.header: Header = {}
        self.counted_headers: dict[str, str] = {}
        threads.log_errors(self._read_headers)
        #: Whether another delivery of the message may have started. Its revoke or expiry would then
        #: be stored over that one's outcome, so neither is heeded until Redis has said.
        self.may_be_a_copy = bool(self.delivery_info["redelivered"] or self.header.get("put_offs"))
        self._was_delivered_before = self.may_be_a_copy
        #: Whether the broker was holding it for this worker when it arrived.
        self.was_held = self.watcher.holds(self)
        self.has_waited = "put_offs" in self.header
        self.write_receipt(None)
        if self.may_be_a_copy:
            threads.log_errors(self._arrive_quietly)
        if self.may_be_a_copy and self.expires:
            # The line sets its alarm by ``expires``. If Redis cannot say, maybe_expire asks again.
            with suppress(Unavailable):
                self._lift_expiry_if_started()

    def _arrive_quietly(self) -> None:
        self.namesake = request_by_id(self.id)
        if withheld := self._withhold():
            withheld.expect_arrival(self.id)

    def _read_headers(self) -> None:
        self.header = header.read(self.request_dict, header.text_of(self.id))
        self.counted_headers = variants.counted(self.message.headers, store_of(self.app).settings)

    def write_receipt(self, waiter: str | None) -> None:
        receipt = tuple(Receipt(self.token, self.counted_headers, waiter, can_return=True))
        self.request_dict["properties"] = {**self.request_dict["properties"], RECEIPT: receipt}

    def write_header(self, fields: Header) -> None:
        self.header = self.request_dict[HEADER] = fields

    def delivery(self) -> Delivery | None:
        """None if its arguments make no job. The pool meets the same error, and fails the task."""
        try:
            return Delivery(self.task, context_of(self), in_pool=False)
        except Exception:
            return None

    def revoked(self) -> bool:
        return not self.may_be_a_copy and bool(super().revoked())

    def maybe_expire(self) -> bool:
        """``expires`` limits when a job may start. It has no hold on one that had started."""
        if self._was_delivered_before and self.expires:
            if time() < self.expires.timestamp():
                return False
            try:
                self._lift_expiry_if_started()
            except Unavailable:  # It cannot start without Redis either, and is judged again.
                return False
        return bool(super().maybe_expire())

    def _lift_expiry_if_started(self) -> None:
        if (delivery := self.delivery()) and had_started(self.watcher.store, delivery.message):
            self.expires = None

    # What monitors are told

    def _withhold(self) -> events.Withheld | None:
        dispatcher = self.eventer  # Celery replaces it at a new connection.
        if events.are_on(dispatcher) and dispatcher is not self.withheld:
            self.eventer = self.withheld = events.Withheld(dispatcher)
        return self.withheld

    def hear(self, verdict: Verdict, waits_for: str = "") -> None:
        """Takes in that it must wait, or has joined a run."""
        if isinstance(verdict, Joined) and verdict.id != header.text_of(self.id):
            self._announce_merge(verdict.id)
        elif isinstance(verdict, Wait) and waits_for:
            self.request_dict["properties"][tracing.WAITED_FOR] = waits_for
            if self.withheld and not verdict.is_for_redis:  # It is no copy.
                self.withheld.release()

    def _announce_drop(self, verdict: Verdict, has_begun: bool) -> None:
        if self.withheld and not has_begun:
            self.withheld.forget_start()
        if isinstance(verdict, Replaced):  # Only the pool ends a message for this.
            self._announce_merge(None)
        self.hear(verdict)

    def _announce_merge(self, into: str | None) -> None:
        def announce() -> None:
            context = context_of(self)
            if into:  # The pool has stored a replaced call's state.
                merged.store_later(self.task, context, into)
            with without_waiting():  # The receivers of task_revoked run in this.
                fields = merged.announce(self.task, context, into)
            self.send_event("task-revoked", **fields)

        threads.log_errors(announce)

    # Its acknowledgement

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self._is_starting = not self.task.acks_late
        self._withhold()
        self.watcher.started(self)
        super().on_accepted(pid, time_accepted)

    def acknowledge(self) -> None:
        if self._is_starting:  # Celery goes on as if this had been sent.
            self._is_starting, self.acknowledged = False, True
        elif not self._is_over:
            self._is_over, self.acknowledged = True, False
            self.watcher.ended(self, acknowledge=True)
            super().acknowledge()

    def reject(self, requeue: bool = False) -> None:
        if self.acknowledged:
            self.acknowledge()
        else:
            self._is_over, self.has_reported = True, self.has_reported or requeue
            self.watcher.ended(self, acknowledge=False)
            super().reject(requeue)

    def _left_the_pool(self) -> None:
        """One that Celery has cancelled shows no outcome, so the broker is to bring it back."""
        if self.withheld and self.withheld.started_at:  # Celery sends nothing for ``Ignore``.
            self.withheld.release()
        if self.acknowledged and not self._is_cancelled:
            self.acknowledge()
        elif not self._is_over:
            self.has_reported = True
            self.watcher.ended(self, acknowledge=False)

    # Its ends. Errbacks and hooks run in these, and must not make the main process wait.

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
            return
        self._cut_off()
        try:
            with without_waiting(), skipping_after_return(not self.watcher.has_locks(self)):
                super().on_timeout(soft, timeout)
        finally:
            self._left_the_pool()

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        self.may_be_a_copy = False
        if self.time_start:
            self._cut_off()
        with without_waiting():
            super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self._is_cancelled = True  # This runs in a signal handler, so there is no I/O here.
        super().cancel(*args, **kwargs)

    def _cut_off(self, is_dead: bool = False) -> None:
        """Its outcome is about to show. The locks stay until the body has really stopped."""
        self.is_cut_off, self.has_reported = True, False
        self.watcher.cut_off(self, is_dead)

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, MustWait) and not self.is_cut_off:
            return self._come_back(*error.args)
        if isinstance(error, Dropped) and not self.is_cut_off:
            self._announce_drop(*error.args)
        if not return_ok:
            self._cut_off(is_dead=True)
        try:
            with without_waiting():
                return super().on_failure(exc_info, send_failed_event, return_ok)
        finally:
            self._left_the_pool()

    def _come_back(self, fields: Header, verdict: Wait) -> None:
        if self.withheld:
            self.withheld.forget_start()
        self.write_header(fields)
        self.acknowledged, self.time_start, self.worker_pid = False, None, None
        self.has_reported = False
        self.watcher.came_back(self, verdict)


def _then_over(on_success: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(on_success)
    def wrapper(self: WatchedRequest, result: Any, **kwargs: Any) -> Any:
        self.has_reported = not self.is_cut_off
        value = on_success(self, result, **kwargs)
        if not result[0]:  # A failure has been through on_failure.
            self._left_the_pool()
        return value

    return wrapper


@contextmanager
def watch_requests(task: Task, consumer: Any) -> Iterator[None]:
    """Start the task's strategy in here."""
    watcher = getattr(consumer, "singleton_watcher", None)
    if not (watcher and task.singleton_options.guarded):
        yield
        return
    base = symbol_by_name(task.Request)
    bases = (base,) if issubclass(base, WatchedRequest) else (WatchedRequest, base)
    own, task.Request = task.Request, type(base.__name__, bases, {"watcher": watcher})
    try:
        with events.withholding_arrivals(consumer.event_dispatcher):
            yield
    finally:  # The strategy has read it. Left on the task, it would keep an ended worker alive.
        task.Request = own
