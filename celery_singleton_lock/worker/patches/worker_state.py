"""What Celery's worker knows of itself and of its requests, read from undocumented names."""

from __future__ import annotations

from typing import Any

from ...patches.checks import expect_attributes
from . import patch
from .pool import kind_of

#: A ``celery.worker.request.Request``.
Request = Any


@patch("celery.worker.state", essential=True)
def check_worker_state(consumer: Any) -> None:
    """``WorkerState`` counts free pool slots from Celery's undocumented sets of requests, and takes
    waiters out of those sets, since a waiter needs no slot. Nothing is replaced.

    If Celery changes them: a job waits for its locks in its pool slot.
    """
    from celery.worker import state

    expect_attributes(state, "requests", "reserved_requests", "active_requests", "all_total_count")
    expect_attributes(state, "task_reserved", "task_ready", "revoked", "revoked_stamps")
    expect_attributes(state, "should_stop", "should_terminate")
    expect_attributes(consumer, "hub", "timer", "on_task_message", "prefetch_multiplier")
    expect_attributes(consumer, "disable_rate_limits", "task_buckets")
    expect_attributes(consumer.pool, "is_green", "num_processes", "uses_semaphore")
    expect_attributes(consumer.controller, "pool_putlocks", "semaphore")


def request_by_id(task_id: Any) -> Request | None:
    """The one request that Celery keeps for this id, which is the one that a revoke finds."""
    from celery.worker import state

    return state.requests.get(task_id)


def pool_size(consumer: Any) -> int:
    """How many jobs the pool can run at once, as it is now.

    On Celery 5.5, a gevent pool's ``num_processes`` counts only the greenlets that are running, so
    the size is read from its private ``_pool``. A pool without that name gives ``num_processes``.
    """
    pool = consumer.pool
    greenlets = getattr(pool, "_pool", None) if pool.is_green else None
    return int(getattr(greenlets, "size", None) or pool.num_processes)


def _is_set(flag: int | None) -> bool:
    """Celery's flags for a shutdown are exit codes, so 0 also means that one has been asked for."""
    return flag is not None and flag is not False


class WorkerState:
    """A view of ``celery.worker.state`` and of one consumer.

    Celery calls a request *reserved* from when it is sent toward the pool until it ends, and
    *active* once the pool has accepted it. That has nothing to do with a reserved permit.
    """

    def __init__(self, consumer: Any) -> None:
        from celery.worker import state

        self._consumer, self._state = consumer, state

    # The worker

    def is_stopping(self) -> bool:
        """Whether a shutdown has been asked for."""
        return _is_set(self._state.should_stop) or _is_set(self._state.should_terminate)

    def is_solo(self) -> bool:
        """Whether the pool is Celery's solo pool or derives from it, so that jobs block the
        loop."""
        return kind_of(self._consumer.pool) == "solo"

    def queues(self) -> list[str]:
        """The names of the queues that the worker consumes from. Remote commands change them. On
        RabbitMQ the holding queues are among them."""
        tasks = self._consumer.task_consumer
        return [queue.name for queue in tasks.queues] if tasks else []

    def free_slots(self) -> int:
        """How many more jobs the pool could start now. It is negative while requests queue. Every
        request that Celery has reserved counts, of any task, and waiters do not."""
        slots = self._slots()
        return 0 if slots is None else slots - len(self._state.reserved_requests)

    def prefetch_count(self) -> int:
        """How many messages the worker would prefetch without this library. 0 means no limit."""
        return (self._slots() or 0) * int(self._consumer.prefetch_multiplier)

    def _slots(self) -> int | None:
        """How many jobs the worker can run at once. An autoscaled pool counts with its maximum,
        which it grows to as jobs come, or with its size while that is above a lowered maximum.
        None once a cold shutdown has begun, which stops the pool before the consumer."""
        if _is_set(self._state.should_terminate):
            return None
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return max(pool_size(self._consumer), getattr(autoscaler, "max_concurrency", 0))

    def accepted_count(self) -> int:
        """How many requests, of any task, the pool has accepted since the worker started."""
        return int(self._state.all_total_count[0])

    def rate_limit(self, task_name: str) -> float | None:
        """The task's Celery ``rate_limit`` in starts per second, or None if it has none now."""
        consumer = self._consumer
        bucket = not consumer.disable_rate_limits and consumer.task_buckets.get(task_name)
        return float(bucket.fill_rate) if bucket else None

    def active_requests(self) -> list[Request]:
        """The requests, of any task, that the pool has accepted and not finished. A singleton's may
        still be asking for its locks."""
        return list(self._state.active_requests)

    def is_revoked(self, task_id: object) -> bool:
        """Whether this worker remembers a revoke of the id. Unlike ``Request.revoked()``, this
        changes nothing, and ignores stamps and expiry."""
        return task_id in self._state.revoked

    def revoked_stamps(self) -> dict[str, Any]:
        """A copy of what ``revoke_by_stamped_headers`` has revoked here: values by stamp name."""
        return dict(self._state.revoked_stamps)

    # One request

    def is_reserved(self, request: Request) -> bool:
        """Whether Celery counts this very request against the pool's slots. A running one counts
        too."""
        return request in self._state.reserved_requests

    def is_active(self, request: Request) -> bool:
        """Whether the pool has accepted this very request, and Celery has not yet seen it end."""
        return request in self._state.active_requests

    def reserve(self, request: Request) -> None:
        """Makes Celery count the request against the pool's slots, and find it by its id."""
        self._state.task_reserved(request)

    def unreserve(self, request: Request) -> None:
        """Stops Celery counting the request against the pool's slots. A revoke still finds it."""
        self._state.reserved_requests.discard(request)
        self._restore_earlier_request(request)

    def forget(self, request: Request) -> None:
        """Takes the request out of all of Celery's sets, as Celery does when a task has ended. Its
        message is not acknowledged by this, and a revoke command no longer finds the request."""
        self._state.task_ready(request)
        self._restore_earlier_request(request)

    def _restore_earlier_request(self, request: Request) -> None:
        """Celery keeps one request for each task id, so a copy displaces the request that is
        running. This puts the running one back, or a ``terminate`` command would not find it. A
        ``SingletonRequest`` notes the one that it displaces, as ``earlier_request``."""
        if (earlier := getattr(request, "earlier_request", None)) and self.is_active(earlier):
            self._state.requests[request.id] = earlier
