"""The way from the consumer to the pool."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from kombu.asynchronous.semaphore import LaxBoundedSemaphore

from . import patch
from .checks import Changed, expect_attributes, expect_module_to_use, replace


@patch("Consumer.on_task_request", essential=True)
def divert_requests(consumer: Any, gate: Callable[[Any], None]) -> None:
    """A job that waits for a lock must take no pool slot, and Celery has no hook between a request
    falling due and the pool. So ``gate`` gets each request in the pool's place.

    If Celery changes it: a job waits for its locks in its pool slot.
    """
    expect_module_to_use("celery.worker.strategy", "on_task_request")
    replace(consumer, "on_task_request", lambda _: gate)


@patch("celery.worker.state", essential=True)
def check_worker_state(consumer: Any) -> None:
    """``Pipeline`` counts free slots from Celery's undocumented records of its requests, and takes
    waiting jobs out of them. Nothing is replaced.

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


@patch("the pool's queue")
def check_pool_queue(semaphore: Any) -> None:
    """Requests wait for a prefork child in the semaphore's private ``_waiting``. ``Pipeline`` puts
    a job whose turn has come back in its place there, and takes it out for an idle worker.

    If kombu changes it: the queue is left alone, and the worker takes the plain path.
    """
    expect_attributes(semaphore, "_waiting")
    sample = LaxBoundedSemaphore(0)
    sample.acquire(print, "request")
    if getattr(sample, "_waiting", None) != deque([(print, ("request",), {})]):
        raise Changed("its entries have another form")
