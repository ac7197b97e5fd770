"""Where an attempt begins and ends: Celery calls different hooks for each way that a job can go."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import signals

from ..locking import lease
from .attempt import Attempt, MustWait, track_started
from .delivery import Delivery

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context


def _is_new_delivery(request: Context) -> bool:
    """False for a direct call, also from a body, where it inherits the delivery's request."""
    return not (
        hasattr(request, "singleton_attempt") or request.called_directly or request.is_eager
    )


def begin(task: Task) -> Attempt | None:
    """None for a direct call, and for a task that takes no lock."""
    request = task.request
    if not _is_new_delivery(request):
        return None
    request.headers, request.singleton_attempt = request.headers or {}, None
    if not task.singleton_options.guarded:
        track_started(task, request)
        return None
    try:
        attempt = request.singleton_attempt = Attempt(task, request)
    except Exception:
        _abandon(task, request)
        raise
    return attempt


def release(task: Task, state: str | None, value: object) -> None:
    request = task.request
    if attempt := getattr(request, "singleton_attempt", None):
        # If a soft time limit lands in this, task_postrun does it again.
        attempt.release(state, value)
        request.singleton_attempt = None
    elif _is_new_delivery(request):  # It failed before its attempt, in before_start for one.
        request.singleton_attempt = None
        if task.singleton_options.guarded:
            _abandon(task, request)


def _abandon(task: Task, request: Context) -> None:
    """Frees whatever a message has that will not run."""
    with suppress(Exception):  # Its arguments make no job, so it has nothing.
        delivery = Delivery(task, request, in_pool=False)
        lease.release(delivery.store, partial(delivery.end, outcome="void"))


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _release_where_after_return_is_skipped(
    task: Any, state: str | None = None, retval: object = None, **_: Any
) -> None:
    if hasattr(task, "singleton_options"):
        release(task, state, retval)


def _is_not_about_a_wait(record: logging.LogRecord) -> bool:
    """Celery logs "ignored" while it handles the exception that takes a job back to wait."""
    return record.levelno != logging.INFO or not isinstance(sys.exc_info()[1], MustWait)


logging.getLogger("celery.app.trace").addFilter(_is_not_about_a_wait)
