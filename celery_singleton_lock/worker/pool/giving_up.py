"""Fails a job that has waited for its ``lock_wait``, as if its body had raised the error."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

from celery.app.autoretry import add_autoretry_behaviour

if TYPE_CHECKING:
    from celery import Task

#: What Celery's autoretry reads of a task.
_AUTORETRY_READS = (
    "autoretry_for", "dont_autoretry_for", "retry_kwargs", "retry_backoff", "retry_backoff_max",
    "retry_jitter", "max_retries", "request", "retry",
)  # fmt: skip


def raise_through_autoretry(task: Task, error: Exception) -> NoReturn:
    """Raises ``error``, or ``Retry`` if the task's ``autoretry_for`` has it retried.

    Celery's autoretry wraps the task's ``run``, which must not be called without the locks. So
    Celery is asked to wrap another ``run``, which only raises, on an object with the same options.
    """

    def run() -> NoReturn:
        raise error

    options = {name: getattr(task, name) for name in _AUTORETRY_READS if hasattr(task, name)}
    wrapped = SimpleNamespace(run=run, **options)
    add_autoretry_behaviour(wrapped)
    raise wrapped.run()
