"""Tells the log and the signals what happened.

A lock's name can hold a task's arguments, so the log gets its template instead.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from .. import signals

if TYPE_CHECKING:
    from celery import Task

    from ..store import Bid, Verdict

logger = logging.getLogger("celery_singleton_lock")


def log(level: int, action: str, message: str, *args: object, **fields: object) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, message, *args, extra={"action": action, **fields})


def _about(level: int, action: str, bid: Bid, message: str, *args: object) -> None:
    if logger.isEnabledFor(level):
        name = bid.task.name if bid.task else None
        who = f"{name}[{bid.task_id or 'direct call'}]" if name else "hold()"
        log(level, action, f"%s {message}", who, *args, task_name=name, task_id=bid.task_id)


def _send(signal: Any, bid: Bid, **fields: object) -> None:
    if signal.receivers:
        locks = tuple(need.lock for need in bid.needs if need.lock)
        signal.send(bid.task, task_id=bid.task_id, locks=locks, **fields)


def acquired(bid: Bid, waited: float) -> None:
    _about(logging.DEBUG, "acquired", bid, "has its locks after %.3f s", waited)
    _send(signals.lock_acquired, bid, waited=waited)


def released(bid: Bid, held: float) -> None:
    _about(logging.DEBUG, "released", bid, "released its locks after %.3f s", held)
    _send(signals.lock_released, bid, held=held)


def lost(bid: Bid, held: float, reason: str) -> None:
    _about(logging.ERROR, "lost", bid, "lost its lock after %.1f s: %s", held, reason)
    _send(signals.lock_lost, bid, held=held, reason=reason)


def waiting(bid: Bid, verdict: Verdict | None) -> None:
    need = bid.needs[verdict.lock - 1] if verdict and verdict.lock else None
    what = need.label if need else "its job"
    if verdict and (verdict.grace or verdict.outage):
        need, what = None, "Redis"
    _about(logging.INFO, "waiting", bid, "waits for %s", what)
    signals.job_waiting.send(bid.task, task_id=bid.task_id, lock=need and need.lock)


def dropped_copy(bid: Bid) -> None:
    _about(logging.INFO, "copy", bid, "was delivered again after it ran; the copy is dropped")


def merged(task: Task, task_id: str | None, into: str | None) -> None:
    if logger.isEnabledFor(logging.INFO):
        who = f"{task.name}[{task_id}]" if task_id else f"A call to {task.name}"
        what = f"joined {task.name}[{into}]" if into else "was replaced by a newer call"
        fields = {"task_name": task.name, "task_id": task_id, "into": into}
        log(logging.INFO, "merged", "%s %s", who, what, **fields)
    signals.call_merged.send(task, task_id=task_id, into=into)


def stuck(task: Task, task_id: str, calls: int, age_ms: int) -> None:
    message = "%s[%s] has run for %.0f s, and %d calls were merged meanwhile. Is it hung?"
    args = (task.name, task_id, age_ms / 1000, calls)
    log(logging.WARNING, "stuck", message, *args, task_name=task.name, task_id=task_id)
