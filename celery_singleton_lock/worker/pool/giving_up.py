"""Fails a job whose ``lock_wait`` has passed, or retries it if ``autoretry_for`` says so."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

from celery.app.autoretry import add_autoretry_behaviour

if TYPE_CHECKING:
    from celery import Task

#: The attributes of a task that Celery's ``add_autoretry_behaviour`` reads. ``request`` and
#: ``retry`` are the real task's, so a retry is published as that task's own.
_AUTORETRY_READS = (
    "autoretry_for", "dont_autoretry_for", "retry_kwargs", "retry_backoff", "retry_backoff_max",
    "retry_jitter", "max_retries", "request", "retry",
)  # fmt: skip


def raise_through_autoretry(task: Task, error: Exception) -> NoReturn:
    """Raises ``error``, or publishes a retry and raises ``Retry`` if ``autoretry_for`` covers it.

    ``Attempt.acquire`` calls this with the ``LockUnavailable`` of ``lock_wait``. Celery's autoretry
    wraps the task's ``run``, which must not be called without the locks. So Celery is asked to wrap
    another ``run``, which only raises, on an object with the same options.
    """

    def run() -> NoReturn:
        """Takes the place of the task's body, so that Celery's autoretry sees the error."""
        raise error

    options = {name: getattr(task, name) for name in _AUTORETRY_READS if hasattr(task, name)}
    wrapped = SimpleNamespace(run=run, **options)
    add_autoretry_behaviour(wrapped)
    raise wrapped.run()
