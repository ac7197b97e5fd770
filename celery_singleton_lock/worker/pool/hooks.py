"""Begins an attempt when Celery calls a task, and releases its locks when the task has ended.

The release follows ``after_return``. Celery skips that hook after a retry, ``Ignore``, ``Reject``
or an exit, and then a ``task_postrun`` receiver releases.
"""

from __future__ import annotations

import importlib
import logging
import sys
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from celery import signals, states
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from ...locking import lease
from ...patches.receivers import connect_first
from ...runtime import green
from ...store import Outcome, cancelling
from ...store.verdicts import Cancelled, Replaced
from ..delivery import Delivery
from ..main.merged import REPLACED
from . import run_hooks, workflows
from .acquisition import Dropped, MustWait
from .attempt import Attempt, track_started
from .run_hooks import Trace, trace_of

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context


@cache
def install_for_deliveries() -> None:
    """Connects the receivers that release locks and end spanning jobs, registers the two tasks of
    ``workflow_tasks.py``, and hides the log line of ``MustWait``. It runs once in a process, and is
    never undone. A worker calls it as it starts, as does each prefork child, and ``begin``."""
    from . import workflow_tasks  # noqa: F401  Importing it registers the tasks.

    # A user's receiver must find a job's locks released, so these go ahead of all others.
    connect_first(signals.task_revoked, workflows.end_after_revoked_step)
    connect_first(signals.task_postrun, workflows.end_after_last_step)
    connect_first(signals.task_postrun, _release_before_postrun)
    logging.getLogger("celery.app.trace").addFilter(_is_not_about_a_wait)


@cache
def _install_for_apply() -> None:
    """Connects the only receiver that ``apply()`` and eager mode need, once in a process. It
    releases their locks if Celery skips ``after_return``. A caller that never uses them has
    none."""
    connect_first(signals.task_postrun, _release_before_postrun)


def begin(task: Task, request: Context, trace: Trace) -> Attempt | None:
    """Returns the attempt of the delivery for which Celery's tracer has just called the task.

    It does not ask for the locks. It returns None for ``apply()``, which has no message, and for a
    task that takes no lock. The caller, ``_call_with_locks``, takes the locks of an ``apply()`` as
    for a direct call. If ``unique_on`` or ``locks`` raises, the message's claim and ticket are
    freed, and the error fails the task.
    """
    trace.is_called = True
    if request.is_eager:
        _install_for_apply()
        return None
    # A worker has done this at its start. The test helpers run deliveries without a worker.
    install_for_deliveries()
    request.headers, request.singleton_attempt = request.headers or {}, None
    if not task.singleton_options.takes_locks:
        track_started(task, request)
        return None
    try:
        attempt = request.singleton_attempt = Attempt(task, request)
    except Exception:
        _end_without_attempt(task, request, "discarded")
        raise
    return attempt


def release(task: Task, request: Context, trace: Trace, state: str | None, value: object) -> None:
    """Releases what this pass through the tracer has taken: an attempt's locks, or an
    ``apply()``'s.

    It is called after ``after_return``, and again at ``task_postrun``, when it usually finds
    nothing left. ``state`` is the state that Celery gave the task, and ``value`` its result or
    exception.
    """
    if request.is_eager:
        trace.eager_locks.close()
    elif attempt := getattr(request, "singleton_attempt", None):
        # The attempt is cleared only afterwards. So if a soft time limit interrupts the release
        # that follows after_return, the task_postrun receiver repeats it.
        attempt.release(state, value)
        request.singleton_attempt = None
    elif not trace.is_called and task.singleton_options.takes_locks:
        # The tracer has ended before it called the task. An exception fails the task for good,
        # but after an exit, as at a cold shutdown, the broker brings the message back.
        _end_without_attempt(
            task, request, "discarded" if isinstance(sys.exc_info()[1], Exception) else "died"
        )


def _end_without_attempt(task: Task, request: Context, outcome: Outcome) -> None:
    """Runs finish.lua for a delivery that has no attempt, to free its claim, its ticket and its
    reserved permits. Either making the attempt has failed, or the tracer ended before it called the
    task.

    It trusts the caller's header, as the main process does, since the user's ``unique_on`` or
    ``locks`` function may be what has just failed. It stores no result, and hides its own errors.
    """
    with suppress(Exception):  # If its arguments identify no job, there is nothing to free.
        delivery = Delivery(task, request, in_pool=False)
        lease.release(delivery.store, partial(delivery.end, outcome=outcome))


def after_return_then_release(task: Task, hook: partial[Any]) -> Any:
    """Intercepts ``task.after_return``, and releases the locks once the task's own hook has run.

    It does not release if the user's code calls the hook while the body still runs.
    """
    request = task.request
    trace, (state, value, *_) = trace_of(task, request), (*hook.args, None, None)
    if not (trace and trace.releases_after_return and state in (states.SUCCESS, states.FAILURE)):
        return run_hooks.after_return(trace, hook)
    # If the hook is a wrapper that calls the task's former after_return, that call is intercepted
    # too. It must not release, because the wrapper has yet to finish.
    trace.releases_after_return = False
    try:
        return run_hooks.after_return(trace, hook)
    finally:
        release(task, request, trace, state, value)


def _outcome_without_after_return(value: object) -> tuple[str, Exception] | None:
    """Returns the state and error for ``after_return`` of a body that was stopped from outside.

    Celery does not call that hook before the release if the run was replaced or cancelled
    (``REVOKED``), or at a hard time limit under gevent (``FAILURE``). So
    ``_release_before_postrun`` calls it with these, if the body had started. In every other case
    this returns None: after a retry, or a body whose outcome went to another delivery, the hook is
    not called.
    """
    if isinstance(value, Dropped) and isinstance(value.args[0], Replaced):
        return states.REVOKED, TaskRevokedError(REPLACED)
    if isinstance(value, Dropped) and isinstance(value.args[0], Cancelled):
        return states.REVOKED, TaskRevokedError(cancelling.REASON)
    # Under gevent, Celery learns of a hard time limit only after task_postrun.
    error: Any = sys.exc_info()[1]
    if green.library() == "gevent" and isinstance(error, importlib.import_module("gevent").Timeout):
        return states.FAILURE, TimeLimitExceeded(error.seconds)
    return None


def _release_before_postrun(
    task: Any, state: str | None = None, retval: object = None, **_: Any
) -> None:
    """The first receiver of ``task_postrun``. It releases the locks if ``after_return`` has not.

    Celery skips that hook after a retry, ``Ignore``, ``Reject`` or an exit. For a body that was
    stopped, this first calls the hook itself. It gets every task, and ignores ordinary ones.
    """
    if not hasattr(task, "singleton_options"):
        return
    request = task.request
    if not (trace := trace_of(task, request)):
        return
    is_exiting = not isinstance(sys.exc_info()[1], (Exception, type(None)))
    if is_exiting and state in states.READY_STATES:
        # An exit is ending the tracer. Celery sets the state before it stores the result, so that
        # may be missing, and the job must count as cut off.
        state = None
    # The after_return below must not release: the release needs Celery's state, not the hook's.
    trace.releases_after_return = False
    try:
        is_running = trace.has_started and getattr(request, "singleton_attempt", None)
        if is_running and (outcome := _outcome_without_after_return(retval)):
            task.after_return(*outcome, request.id, request.args, request.kwargs, None)
    finally:
        release(task, request, trace, state, retval)


def _is_not_about_a_wait(record: logging.LogRecord) -> bool:
    """A log filter that drops Celery's "Task ... ignored" line for a job that goes back to wait.

    Celery logs that line while it handles ``MustWait``, which is a kind of ``Ignore``.
    """
    return record.levelno != logging.INFO or not isinstance(sys.exc_info()[1], MustWait)
