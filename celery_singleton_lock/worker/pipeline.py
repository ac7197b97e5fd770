"""The way from a worker's consumer to its pool: every use of the worker's state and private names.

``tests/worker/test_internals.py`` pins each.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from celery import Celery
from celery.app.task import Context

#: A ``celery.worker.request.Request``.
Request = Any


def context_of(request: Request) -> Context:
    """A worker's request as its task will see it."""
    return Context(request.request_dict, called_directly=False, **(request._payload[2] or {}))


def visit_revokes(visitor: Callable[[Celery, list[Any], dict[str, Any]], None]) -> None:
    """Calls ``visitor`` with the ids and stamps in each revoke command, before the worker acts."""
    from celery.worker.control import Panel

    def visited(command: Callable[..., Any]) -> Callable[..., Any]:
        def handle(state: Any, **arguments: Any) -> Any:
            ids, stamps = arguments.get("task_id") or [], arguments.get("headers") or {}
            if isinstance(stamps, list):  # From the command line.
                stamps = {name: value for name, _, value in (s.partition("=") for s in stamps)}
            visitor(state.app, list(ids) if isinstance(ids, (list, tuple, set)) else [ids], stamps)
            return command(state, **arguments)

        return handle

    for name in ("revoke", "terminate", "revoke_by_stamped_headers"):
        Panel.data[name] = visited(Panel.data[name])


def amend_replies(name: str, amend: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    """``amend`` gets the worker's state, and the reply and the arguments of a remote command."""
    from celery.worker.control import Panel

    command = Panel.data[name]
    Panel.data[name] = lambda state, **given: amend(state, command(state, **given), given)


def request_by_id(task_id: Any) -> Request | None:
    from celery.worker import state

    return state.requests.get(task_id)


def pool_size(consumer: Any) -> int:
    """On Celery 5.5, a gevent pool's ``num_processes`` counts the greenlets that are running."""
    pool = consumer.pool
    return int(pool._pool.size if pool.is_green else pool.num_processes)


def is_reserved(request: Request) -> bool:
    from celery.worker import state

    return request in state.reserved_requests


class Pipeline:
    def __init__(self, consumer: Any) -> None:
        from celery.worker import state

        self._consumer = consumer
        self._state = state
        self._to_pool: Callable[[Request], None] = consumer.on_task_request

    def divert(self, gate: Callable[[Request], bool]) -> None:
        """Shows ``gate`` each request that is due, and passes on those that it does not take."""
        self._consumer.on_task_request = lambda request: gate(request) or self._to_pool(request)

    def around_jobs(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Enters a context each time that a request is handed to the pool."""
        to_pool = self._to_pool

        def to_pool_within(request: Request) -> None:
            with context():
                to_pool(request)

        self._to_pool = to_pool_within

    def remember_jobs(self) -> None:
        """At a lost connection, prefork forgets jobs that it has sent to a child: on Celery 5.5
        all, and later those not yet accepted. Their requests would never hear of their end, and
        the next job would queue behind them in that child."""
        pool = self._consumer.pool
        children, flush = getattr(pool, "_pool", None), pool.flush

        def flush_but_remember() -> None:
            jobs = pool._pool._cache if pool._pool else {}  # A cold shutdown has stopped the pool.
            sent = {number: job for number, job in jobs.items() if job._write_to}
            flush()
            for number, job in sent.items():
                if not job.ready():
                    jobs[number] = job
                    if job._write_to._is_alive():
                        pool._pool._busy_workers.add(job._write_to.inqW_fd)

        if hasattr(children, "flush"):
            pool.flush = flush_but_remember

    def before_soft_shutdown(self, step: Callable[[], None]) -> None:
        """``step`` runs in a signal handler, as Celery's own pause does."""
        worker = self._consumer.controller
        pause = worker.wait_for_soft_shutdown

        def step_and_pause() -> None:
            if worker.app.conf.worker_soft_shutdown_timeout > 0:
                step()
            pause()

        worker.wait_for_soft_shutdown = step_and_pause

    # The worker

    def is_stopping(self) -> bool:
        flags = (self._state.should_stop, self._state.should_terminate)
        return any(flag is not None and flag is not False for flag in flags)

    def is_solo(self) -> bool:
        from celery.concurrency.solo import TaskPool as Solo

        return isinstance(self._consumer.pool, Solo)

    def queues(self) -> list[str]:
        tasks = self._consumer.task_consumer
        return [queue.name for queue in tasks.queues] if tasks else []

    def free_slots(self) -> int:
        """Negative where requests wait for the pool."""
        consumer = self._consumer
        if self._state.should_terminate:  # There may be no pool any more.
            return 0
        size = getattr(consumer.controller, "max_concurrency", None) or pool_size(consumer)
        return int(size) - len(self._state.reserved_requests)

    def prefetch_count(self) -> int:
        """How many messages it would fetch ahead by itself. 0 is no limit."""
        return int(self._consumer.max_prefetch_count)

    def arrivals(self) -> int:
        """Grows with each job that it starts."""
        return int(self._state.all_total_count[0])

    def rate_limit(self, task_name: str) -> float | None:
        """Starts per second, as the task's ``rate_limit`` is now."""
        consumer = self._consumer
        bucket = not consumer.disable_rate_limits and consumer.task_buckets.get(task_name)
        return float(bucket.fill_rate) if bucket else None

    def running(self) -> list[Request]:
        return list(self._state.active_requests)

    # One request

    def is_broadcast(self, request: Request) -> bool:
        """Whether every worker gets its message."""
        if not (exchange := request.delivery_info["exchange"]):
            return False
        exchanges = (queue.exchange for queue in self._consumer.task_consumer.queues)
        return any(each and each.name == exchange and each.type == "fanout" for each in exchanges)

    def set_aside(self, request: Request) -> None:
        """It no longer counts as on its way to the pool. A revoke still finds it."""
        self._state.reserved_requests.discard(request)
        self._restore_namesake(request)

    def remember(self, request: Request) -> None:
        self._state.task_reserved(request)

    def forget(self, request: Request) -> None:
        self._state.task_ready(request)
        self._restore_namesake(request)

    def _restore_namesake(self, request: Request) -> None:
        """Celery keeps one request for an id. A terminate must find the one that runs."""
        if (other := getattr(request, "namesake", None)) and self.is_running(other):
            self._state.requests[request.id] = other

    def is_running(self, request: Request) -> bool:
        return request in self._state.active_requests

    def is_revoked(self, task_id: object) -> bool:
        return task_id in self._state.revoked

    def revoked_stamps(self) -> dict[str, Any]:
        return dict(self._state.revoked_stamps)

    @property
    def can_recall(self) -> bool:
        """Whether a request that waits for a slot can be taken out of the pool's queue again."""
        return self._queue() is not None

    def hand_over(self, request: Request) -> None:
        """Sends it to the pool, ahead of those that wait for a prefork child.

        Each of those is overtaken once at most, so a busy lock cannot starve them.
        """
        self._state.task_reserved(request)
        request.singleton_hurried = True
        for callback in self._consumer.on_task_message:  # The autoscaler's.
            callback(request)
        self._to_pool(request)
        if (queue := self._queue()) and queue[-1][1] == (request,):
            for place, (_, (ahead,), _) in enumerate(queue):
                if not getattr(ahead, "singleton_hurried", False):
                    ahead.singleton_hurried = True
                    queue.insert(place, queue.pop())
                    break

    def queued(self) -> list[Request]:
        """Those that wait for a prefork child."""
        return [request for _, (request,), _ in self._queue() or ()]

    def recall(self, request: Request) -> None:
        if queue := self._queue():
            queue.remove(next(entry for entry in queue if entry[1] == (request,)))

    def _queue(self) -> deque[Any] | None:
        controller = self._consumer.controller
        if not (self._consumer.hub and controller.pool_putlocks and controller.pool.uses_semaphore):
            return None
        return getattr(controller.semaphore, "_waiting", None)
