"""The way from a worker's consumer to its pool: every use of the worker's state and private names.

``patches/`` checks each as a worker starts, and ``tests/worker/test_internals.py`` pins each.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from celery.app.task import Context

from ..patches import patches_of, shutdown
from ..patches.consumer import check_pool_queue, check_worker_state, divert_requests
from ..patches.pool import kind_of

#: A ``celery.worker.request.Request``.
Request = Any


def context_of(request: Request) -> Context:
    """A worker's request as its task will see it."""
    return Context(request.request_dict, called_directly=False, **(request._payload[2] or {}))


def request_by_id(task_id: Any) -> Request | None:
    from celery.worker import state

    return state.requests.get(task_id)


def pool_size(consumer: Any) -> int:
    """On Celery 5.5, a gevent pool's ``num_processes`` counts the greenlets that are running."""
    pool = consumer.pool
    greenlets = getattr(pool, "_pool", None) if pool.is_green else None
    return int(getattr(greenlets, "size", None) or pool.num_processes)


def is_reserved(request: Request) -> bool:
    from celery.worker import state

    return request in state.reserved_requests


class Pipeline:
    def __init__(self, consumer: Any) -> None:
        from celery.worker import state

        self._consumer = consumer
        self._state = state
        self._to_pool: Callable[[Request], None] = getattr(consumer, "on_task_request", _nowhere)
        self.patches = patches = patches_of(consumer.controller)
        patches.apply(check_worker_state, consumer)
        self._has_pool_queue = False
        if patches.can_watch_requests and self._queues_for_the_pool():
            patches.apply(check_pool_queue, consumer.controller.semaphore)
            self._has_pool_queue = patches.can_hold_messages

    def divert(self, gate: Callable[[Request], bool]) -> None:
        """Shows ``gate`` each request that is due, and passes on those that it does not take."""
        numbers = itertools.count()

        def take_or_pass_on(request: Request) -> None:
            request.singleton_arrival = next(numbers)
            if not gate(request):
                self._to_pool(request)

        if self.patches.can_watch_requests:
            self.patches.apply(divert_requests, self._consumer, take_or_pass_on)

    def around_jobs(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Enters a context each time that a request is handed to the pool."""
        to_pool = self._to_pool

        def to_pool_within(request: Request) -> None:
            with context():
                to_pool(request)

        self._to_pool = to_pool_within

    def before_soft_shutdown(self, step: Callable[[], None]) -> None:
        """``step`` runs in a signal handler, as Celery's own pause does."""
        self.patches.apply(shutdown.before_soft_shutdown, self._consumer.controller, step)

    # The worker

    def is_stopping(self) -> bool:
        flags = (self._state.should_stop, self._state.should_terminate)
        return any(flag is not None and flag is not False for flag in flags)

    def is_solo(self) -> bool:
        return kind_of(self._consumer.pool) == "solo"

    def queues(self) -> list[str]:
        tasks = self._consumer.task_consumer
        return [queue.name for queue in tasks.queues] if tasks else []

    def free_slots(self) -> int:
        """Negative where requests wait for the pool."""
        return self._slots() - len(self._state.reserved_requests) if self._has_a_pool() else 0

    def prefetch_count(self) -> int:
        """How many messages it would fetch ahead by itself. 0 is no limit."""
        return self._slots() * int(self._consumer.prefetch_multiplier) if self._has_a_pool() else 0

    def _has_a_pool(self) -> bool:
        """A cold shutdown stops the pool first. Its flag is an exit code, and so can be 0."""
        flag = self._state.should_terminate
        return flag is None or flag is False

    def _slots(self) -> int:
        """How many jobs it can run at once, which remote commands change. An autoscaled pool grows
        to its maximum as jobs come, and stays above a lowered one while they keep it busy."""
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return max(pool_size(self._consumer), getattr(autoscaler, "max_concurrency", 0))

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
        """Sends it to the pool, ahead of later arrivals that wait for a prefork child.

        Without the library it would have run before those too. At most one job is put in front of
        each of them, so that jobs whose turns come all at once do not hold them up for long.
        """
        self._state.task_reserved(request)
        request.singleton_keeps_place = True
        for callback in self._consumer.on_task_message:  # The autoscaler's.
            callback(request)
        self._to_pool(request)
        if (queue := self._queue()) and queue[-1][1] == (request,):
            for place, (_, (other,), _) in enumerate(queue):
                came_later = getattr(other, "singleton_arrival", 0) > request.singleton_arrival
                if came_later and not getattr(other, "singleton_keeps_place", False):
                    other.singleton_keeps_place = True
                    queue.insert(place, queue.pop())
                    break

    def queued(self) -> list[Request]:
        """Those that wait for a prefork child."""
        return [request for _, (request,), _ in self._queue() or ()]

    def recall(self, request: Request) -> None:
        if queue := self._queue():
            queue.remove(next(entry for entry in queue if entry[1] == (request,)))

    def _queues_for_the_pool(self) -> bool:
        """Whether requests wait in a semaphore, as under prefork with an event loop."""
        consumer = self._consumer
        return bool(
            consumer.hub and consumer.controller.pool_putlocks and consumer.pool.uses_semaphore
        )

    def _queue(self) -> deque[Any] | None:
        return self._consumer.controller.semaphore._waiting if self._has_pool_queue else None


def _nowhere(request: Request) -> None:
    """Stands for a way to the pool that Celery does not have. Then no request is diverted."""
