"""The main process's part, as one of Celery's bootsteps: it starts with each connection to the
broker, and stops with it. It sees every request, and sends each on its way."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeVar, cast

from celery import bootsteps

from ...locking import heartbeat, lease
from ...merging import variants
from ...runtime import report, threads
from ...store import BadKey, Holder, Message, Store, Unavailable, store_of
from ...store.loop_store import LoopStore
from ...store.verdicts import Joined, Wait
from ..brokers import Broker, broker_of
from ..pool import workflows
from . import fanout
from .child_leases import ChildLeaseRenewer
from .custody import Custody
from .line import Line
from .pipeline import Pipeline
from .request import WatchedRequest
from .solo_pool import StandIn
from .ticket import Ticket

Method = TypeVar("Method", bound=Callable[..., Any])

#: Seconds before a message that could not be put off tries for its locks again.
_TRY_AGAIN = 1.0
#: A job that stays in the pool for this many seconds has started, even if its locks are not seen.
_SURELY_STARTED = 10.0


def _contained(method: Method) -> Method:
    """An exception in the main process would end the worker, and then the next one."""

    @wraps(method)
    def contained(*args: Any, **kwargs: Any) -> Any:
        return threads.log_errors(partial(method, *args, **kwargs))

    return cast("Method", contained)


def guarded_tasks(app: Any) -> dict[str, Any]:
    """The options of each task that takes locks, by its name."""
    found = {name: getattr(task, "singleton_options", None) for name, task in app.tasks.items()}
    return {name: options for name, options in found.items() if options and options.guarded}


class SingletonStep(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        self._store, self._tasks = LoopStore(store_of(consumer.app)), guarded_tasks(consumer.app)
        #: How long this worker may be silent before it counts as dead. A task's own ``lock_ttl``
        #: applies only to the locks of its running jobs.
        self._lease = self._store.settings.ttl
        self._consumer = consumer
        self._renewer: ChildLeaseRenewer | None = getattr(
            consumer.controller, "singleton_renewer", None
        )
        self._pipeline = Pipeline(consumer)
        self._pipeline.divert(self._admit)
        self.enabled = self._pipeline.patches.can_watch_requests
        if not self.enabled:  # Celery then never starts this step.
            return
        self._pipeline.before_soft_shutdown(self._leave_early)
        if self._pipeline.patches.can_hold_messages:
            self._broker = broker_of(
                consumer, self._covers, lease=self._lease, on_recovered=_report_dead_worker
            )
        else:
            self._broker = Broker(consumer, self._covers)
        fetches_ahead = consumer.prefetch_multiplier != 1
        self._custody = Custody(self._store, self._broker, self._lease, fetches_ahead=fetches_ahead)
        self.line: Line | None = None
        self._has_started = False
        consumer.singleton_watcher = self

    def start(self, consumer: Any) -> None:
        if not self._has_started:  # Only now is there a pool.
            self._has_started = True
            self._store.start()
            if self._pipeline.is_solo():
                self._pipeline.around_jobs(
                    StandIn(self._stand_in, self._broker.resume).during_a_job
                )
        self._broker.start()
        line = self.line = Line(self._store, consumer, self._pipeline, self._broker, self._lease)
        line.loop.start(line.wake, partial(self._tick, line))

    @_contained
    def stop(self, consumer: Any) -> None:
        """The connection is lost, or the pool is about to drain."""
        self._close_line()
        running = [each for each in self._pipeline.running() if isinstance(each, WatchedRequest)]
        self._broker.stop([request.message for request in running])
        if consumer.blueprint.state == bootsteps.RUN:
            self._custody.lose_connection()
        else:
            self._custody.tick_in_the_background()

    @_contained
    def _close_line(self) -> list[Ticket]:
        line, self.line = self.line, None
        threads.log_errors(self._announce_starts)
        tickets = line.close() if line else []
        if tickets and self._pipeline.is_stopping():
            self._store.settle()  # Redis must have their places before other workers get them.
        return tickets

    @_contained
    def _leave_early(self) -> None:
        """Celery calls ``stop`` only after a soft shutdown's pause, and in green pools late."""
        if self.line and not (self.line.is_in_use() or self._broker.is_in_use()):
            self._broker.pause()
            self._broker.give_back([ticket.raw for ticket in self._close_line() or ()])
            self._custody.tick_in_the_background()

    @_contained
    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)
        if self._renewer:
            self._renewer.release_dead()
        self._custody.request_confirmation()
        self._broker.close()
        self._custody.close()
        self._store.close()

    def _covers(self, message: Any) -> bool:
        with suppress(Exception):  # Celery deals with what cannot be read.
            if not (name := message.headers.get("task")):
                # Under protocol 1 the name is in the body. Kombu applies ``accept_content`` only
                # later, and would then reuse a body that was decoded here without it.
                message.accept = self._consumer.task_consumer.accept
                name = message.payload["task"]
            return name in self._tasks or name in workflows.TASKS
        return False

    def _tick(self, line: Line) -> None:
        if self._pipeline.is_stopping() and threads.green():
            self._leave_early()
            return
        threads.log_errors(self._custody.tick)
        threads.log_errors(self._announce_starts)
        line.tick()
        line.starts.update_offer()

    def _announce_starts(self) -> None:
        """Tells monitors of the jobs that have been granted their locks."""
        unannounced = [
            (request, request.withheld, started_at)
            for request in self._custody.running()
            if request.withheld and (started_at := request.withheld.started_at)
        ]
        here = {each.holder.token for each in heartbeat.leases()} if unannounced else set()
        for request, withheld, started_at in unannounced:
            in_child = self._renewer.entries_of(request.worker_pid) if self._renewer else ()
            is_seen = request.token in here or any(h.token == request.token for h, _ in in_child)
            if is_seen or time.time() - started_at > _SURELY_STARTED:
                withheld.release()

    def _stand_in(self) -> None:
        if line := self.line:
            with self._broker.away_from_the_loop():
                self._custody.tick()
                line.shed()

    @_contained
    def _admit(self, request: Any) -> bool:
        """Takes a request that is due; false for one that can go straight to the pool."""
        line = self.line
        if not isinstance(request, WatchedRequest):
            return False
        if self._is_gone(request):
            self._pipeline.forget(request)
            return True
        fanout.name_for_its_queue(request, self._consumer)
        sent, options = request.header, request.task.singleton_options
        if "joined" in sent:
            request.hear(Joined(sent["joined"]))
            self._pipeline.forget(request)
            request.acknowledge()
            return True
        if (request.counted_headers or variants.is_watching()) and (delivery := request.delivery()):
            variants.warn_of_differences(
                delivery.message, request.counted_headers, self._store.settings
            )
        lines_up = options.lines_up or request.may_be_a_copy or "ticket" in sent or "policy" in sent
        must_wait = line is not None and line.is_waiting_for_redis()
        if line and (lines_up or must_wait) and self._broker.holds:
            return line.admit(request)
        request.may_be_a_copy = False
        if must_wait:
            self.came_back(request, Wait(cause="outage"))
        return must_wait

    def _is_gone(self, request: WatchedRequest) -> bool:
        """Whether its message has gone back to the broker, as at a lost connection."""
        return request.was_held and not self._broker.has(request.message)

    @_contained
    def hear_revoke(self, names: Sequence[str]) -> None:
        """A command has revoked these task ids and stamps. Call it before the worker acts on it."""
        if line := self.line:
            line.loop.soon(line.hear_revoke)
        with suppress(BadKey):
            self._store.revoke(names)

    # What requests report, from any thread

    @property
    def store(self) -> Store:
        """The store that never makes Celery's loop wait for a connection."""
        return self._store

    def holds(self, request: WatchedRequest) -> bool:
        return self._broker.has(request.message)

    @_contained
    def has_locks(self, request: WatchedRequest) -> bool:
        """Whether the pool holds this request's locks at this moment."""
        holders = [each.holder for each in heartbeat.leases()]
        if self._renewer:
            holders += [holder for holder, _ in self._renewer.entries_of(request.worker_pid)]
        return any(holder.token == request.token for holder in holders)

    @_contained
    def started(self, request: WatchedRequest) -> None:
        self._custody.start(request)

    @_contained
    def came_back(self, request: WatchedRequest, verdict: Wait) -> None:
        self._custody.stop(request)
        self._pipeline.forget(request)
        if line := self.line:
            line.loop.soon(partial(self._wait, line, request, verdict))
        else:
            self._broker.give_back([request.message])

    def _wait(self, line: Line, request: WatchedRequest, verdict: Wait) -> None:
        line.leave(request)
        self._pipeline.remember(request)
        if line.loop.closed or self._is_gone(request):
            self._pipeline.forget(request)
            self._broker.give_back([request.message])
        elif not self._broker.holds:
            self._put_off(line, request, verdict)
        elif not line.admit(request):
            self._pipeline.hand_over(request)

    def _put_off(self, line: Line, request: WatchedRequest, verdict: Wait) -> None:
        self._pipeline.forget(request)
        if verdict.cause == "outage":
            # No ticket asks Redis on such a broker, so only this makes the outage known here.
            with suppress(Unavailable):
                self._store.pool.command("PING")
        if not request.has_waited and (delivery := request.delivery()):
            report.waiting(request.task, delivery.holder, verdict)
        request.has_waited = True
        try_again = partial(line.loop.after, _TRY_AGAIN, partial(self._pipeline.hand_over, request))
        self._custody.put_off(request, otherwise=try_again)

    @_contained
    def cut_off(self, request: WatchedRequest, is_dead: bool) -> None:
        if parts := self._parts_of(request):
            request.parts = parts
            with suppress(BadKey):
                self._store.mark_closing(parts[0])
        if is_dead and self._renewer:  # Free a dead child's locks before its job is requeued.
            self._renewer.release_dead(self._store)

    @_contained
    def ended(self, request: WatchedRequest, acknowledge: bool) -> None:
        if not request.has_reported:
            threads.log_errors(partial(self._close_for, request))
        self._custody.stop(request)
        if acknowledge:
            self._custody.acknowledge(request)
        if line := self.line:
            line.leave(request)
            line.loop.soon(line.starts.advance)

    def _parts_of(self, request: WatchedRequest) -> tuple[Holder, Message] | None:
        """As the pool has read it, if that can be seen."""
        entries = [(each.holder, each.note) for each in heartbeat.leases()]
        entries += self._renewer.entries_of(request.worker_pid) if self._renewer else ()
        for holder, message in entries:
            if holder.token == request.token and isinstance(message, Message):
                return holder, message
        delivery = None if request.parts else request.delivery()
        return (delivery.holder, delivery.message) if delivery else request.parts

    def _close_for(self, request: WatchedRequest) -> None:
        """Tells Redis that a message is over which never ran, or whose body was cut off."""
        if request.parts:  # Its permits stay until the body has really stopped.
            finish = partial(Store.finish, holder=None, message=request.parts[1], outcome="void")
            lease.release(self._store, finish)
        elif delivery := request.delivery():
            lease.release(self._store, partial(delivery.end, outcome="void"))


def _report_dead_worker(name: str, count: int) -> None:
    message = "The worker %s has died. Its %d messages are back in their queues."
    report.log(logging.WARNING, "given_back", message, name, count)
