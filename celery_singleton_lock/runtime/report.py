"""Reports each event to the log, to this library's signals and to the current span.

A lock's name can hold a task's arguments, so the log gets its template instead.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Protocol

from .. import signals
from . import tracing

logger = logging.getLogger("celery_singleton_lock")

#: A ``celery.Task``; None for ``hold()``.
Task = Any


class Holder(Protocol):
    """What this module reads of ``store.Holder``, which it cannot import: the store imports it."""

    task_id: str | None
    permit_specs: Sequence[Any]


def log(level: int, action: str, message: str, *args: object, **fields: object) -> None:
    """Logs a record with ``action`` and ``fields`` as attributes, which users can filter on."""
    if logger.isEnabledFor(level):
        logger.log(level, message, *args, extra={"action": action, **fields})


def about(
    level: int, action: str, task: Task, task_id: str | None, message: str, *args: object
) -> None:
    """Logs ``message`` after the job's name, as in "tasks.sync[id] waits for its job"."""
    if logger.isEnabledFor(level):
        name = task.name if task else None
        who = f"{name}[{task_id or 'direct call'}]" if name else "hold()"
        log(level, action, f"%s {message}", who, *args, task_name=name, task_id=task_id)


def bug(error: BaseException) -> None:
    """Logs an unexpected error of this library, which the caller has caught in order to go on."""
    message = "A step of celery-singleton-lock failed"
    logger.error(message, exc_info=error, extra={"action": "bug"})


def _send(signal: Any, task: Task, holder: Holder, **fields: object) -> None:
    locks = tuple(filter(None, map(attrgetter("lock"), holder.permit_specs)))
    signal.send(task, task_id=holder.task_id, locks=locks, **fields)


def acquired(task: Task, holder: Holder, waited: float) -> None:
    about(logging.DEBUG, "acquired", task, holder.task_id, "has its locks after %.3f s", waited)
    if signals.lock_acquired.is_in_use:
        _send(signals.lock_acquired, task, holder, waited=waited)
    tracing.acquired(task, holder, waited)


def released(task: Task, holder: Holder, held: float) -> None:
    about(logging.DEBUG, "released", task, holder.task_id, "released its locks after %.3f s", held)
    if signals.lock_released.is_in_use:
        _send(signals.lock_released, task, holder, held=held)


def lost(task: Task, holder: Holder, held: float, reason: str) -> None:
    message = "lost its lock after %.1f s: %s"
    about(logging.ERROR, "lost", task, holder.task_id, message, held, reason)
    _send(signals.lock_lost, task, holder, held=held, reason=reason)


def _awaited_spec(holder: Holder, verdict: Any) -> Any:
    """The permit that a ``Wait`` verdict is for. None if it is for no one lock, or for Redis."""
    return (
        holder.permit_specs[verdict.lock - 1] if verdict.lock and not verdict.is_for_redis else None
    )


def awaited(holder: Holder, verdict: Any) -> str:
    """Says what a holder with a ``Wait`` verdict is waiting for, with none of its task's
    arguments."""
    spec = _awaited_spec(holder, verdict)
    if verdict.cause == "paused":
        return f"the end of a pause of {spec.label if spec else 'its task'}"
    if verdict.cause == "rate":
        return f"the rate of {spec.label}" if spec.lock else "its min_interval"
    return "Redis" if verdict.is_for_redis else spec.label if spec else "its job"


def waiting(task: Task, holder: Holder, verdict: Any) -> None:
    spec, what = _awaited_spec(holder, verdict), awaited(holder, verdict)
    about(logging.INFO, "waiting", task, holder.task_id, "waits for %s", what)
    signals.job_waiting.send(task, task_id=holder.task_id, lock=spec and spec.lock)


def dropped_copy(task: Task, task_id: str) -> None:
    message = "was delivered again after it ran; the copy is dropped"
    about(logging.INFO, "copy", task, task_id, message)


def cancelled(task: Task, task_id: str) -> None:
    about(logging.INFO, "cancelled", task, task_id, "was cancelled")


def gave_up(task: Task, task_id: str, what: str) -> None:
    about(logging.INFO, "gave_up", task, task_id, "has waited too long for %s", what)


def merged(task: Task, task_id: str | None, into: str | None, trace: str | None = None) -> None:
    """Reports that a call has joined the run ``into``, or was replaced if that is None. ``task_id``
    is None for a call that sent no message, and ``trace`` identifies the run's span.
    """
    tracing.merged(into, trace)
    if logger.isEnabledFor(logging.INFO):
        who = f"{task.name}[{task_id}]" if task_id else f"A call to {task.name}"
        what = f"joined {task.name}[{into}]" if into else "was replaced by a newer call"
        fields = {"task_name": task.name, "task_id": task_id, "into": into}
        log(logging.INFO, "merged", "%s %s", who, what, **fields)
    if signals.call_merged.is_in_use:
        signals.call_merged.send(task, task_id=task_id, into=into)


def recovered(task: Task, task_id: str, worker: str, *, runs_again: bool) -> None:
    """Reports that a message has come back after ``worker`` died in the middle of its run."""
    fate = "It runs again." if runs_again else "It fails with JobLost."
    message = "was cut off in mid-run on the worker %s. %s"
    about(logging.WARNING, "recovered", task, task_id, message, worker, fate)
    signals.job_recovered.send(task, task_id=task_id, worker=worker, runs_again=runs_again)


def hung(task_name: str, task_id: str, calls: int, age_ms: int) -> None:
    message = "%s[%s] has run for %.0f s, and %d calls were merged meanwhile. Is it hung?"
    args = (task_name, task_id, age_ms / 1000, calls)
    log(logging.WARNING, "stuck", message, *args, task_name=task_name, task_id=task_id)
