"""Where an attempt begins and ends: Celery calls different hooks for each way that a job can go."""

from __future__ import annotations

import importlib
import logging
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import signals, states
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from ...locking import lease
from ...runtime import threads
from ...store import Outcome
from ...store.verdicts import Replaced
from ..delivery import Delivery
from ..main.merged import REPLACED
from . import run_hooks
from .attempt import Attempt, Dropped, MustWait, track_started
from .run_hooks import Trace, trace_of

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context


def begin(task: Task, trace: Trace) -> Attempt | None:
    """Celery's tracer has called the task. None for ``apply()``, and if it takes no lock."""
    request, trace.is_called = task.request, True
    if request.is_eager:
        return None
    request.headers, request.singleton_attempt = request.headers or {}, None
    if not task.singleton_options.guarded:
        track_started(task, request)
        return None
    try:
        attempt = request.singleton_attempt = Attempt(task, request)
    except Exception:
        _abandon(task, request, "void")
        raise
    return attempt


def release(task: Task, trace: Trace, state: str | None, value: object) -> None:
    request = task.request
    if request.is_eager:
        trace.eager_locks.close()
    elif attempt := getattr(request, "singleton_attempt", None):
        # If a soft time limit interrupts this after after_return, task_postrun does it again.
        attempt.release(state, value)
        request.singleton_attempt = None
    elif not trace.is_called and task.singleton_options.guarded:
        # The tracer has ended before it called the task. An exception fails the task for good,
        # but after an exit, as at a cold shutdown, the broker brings the message back.
        _abandon(task, request, "void" if isinstance(sys.exc_info()[1], Exception) else "died")


def _abandon(task: Task, request: Context, outcome: Outcome) -> None:
    """Frees whatever a delivery has that will not run."""
    with suppress(Exception):  # Its arguments make no job, so it has nothing.
        delivery = Delivery(task, request, in_pool=False)
        lease.release(delivery.store, partial(delivery.end, outcome=outcome))


def after_return_then_release(task: Task, hook: partial[Any]) -> Any:
    try:
        return run_hooks.after_return(task, hook)
    finally:
        trace, (state, value, *_) = trace_of(task), (*hook.args, None, None)
        if trace and trace.releases_after_return and state in (states.SUCCESS, states.FAILURE):
            release(task, trace, state, value)


def _outcome_without_after_return(value: object) -> tuple[str, Exception] | None:
    """The state and error of a stopped run, if only here can ``after_return`` have its locks."""
    if isinstance(value, Dropped) and isinstance(value.args[0], Replaced):
        return states.REVOKED, TaskRevokedError(REPLACED)
    # Under gevent, Celery learns of a hard time limit only after task_postrun.
    error: Any = sys.exc_info()[1]
    if threads.green() == "gevent" and isinstance(error, importlib.import_module("gevent").Timeout):
        return states.FAILURE, TimeLimitExceeded(error.seconds)
    return None


def _release_before_postrun(
    task: Any, state: str | None = None, retval: object = None, **_: Any
) -> None:
    """Celery calls no ``after_return`` after a retry, ``Ignore``, ``Reject`` or an exit."""
    if not (hasattr(task, "singleton_options") and (trace := trace_of(task))):
        return
    request = task.request
    trace.releases_after_return = False  # The state that counts for the release is Celery's.
    try:
        is_running = trace.has_started and getattr(request, "singleton_attempt", None)
        if is_running and (outcome := _outcome_without_after_return(retval)):
            task.after_return(*outcome, request.id, request.args, request.kwargs, None)
    finally:
        release(task, trace, state, retval)


# Receivers are called in the order of this list. The user's must all find the locks released.
signals.task_postrun.connect(_release_before_postrun)
signals.task_postrun.receivers.insert(0, signals.task_postrun.receivers.pop())


def _is_not_about_a_wait(record: logging.LogRecord) -> bool:
    """Celery logs "ignored" while it handles the exception that takes a job back to wait."""
    return record.levelno != logging.INFO or not isinstance(sys.exc_info()[1], MustWait)


logging.getLogger("celery.app.trace").addFilter(_is_not_about_a_wait)
