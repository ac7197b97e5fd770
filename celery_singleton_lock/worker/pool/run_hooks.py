"""Ties a task's ``before_start`` and ``after_return`` to the run of its body.

Celery calls both around ``__call__``, for every delivery. But the locks are taken inside
``__call__``, and many deliveries never run the body: they wait, follow another run, or are dropped.

    task_prerun                                                              every delivery
      take the locks
        before_start, the body                                               a run
        on_success, on_failure or on_retry                                   a run; a follower too
        after_return                                                         a run
      release the locks
    task_postrun                                                             every delivery

``base.py`` routes each call of those hooks through the function of that name here.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from operator import is_
from typing import TYPE_CHECKING, Any

from celery import states

from ...runtime import report

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

_skips_after_return: ContextVar[bool] = ContextVar("singleton_skips_after_return", default=False)


class Trace:
    """One pass of a task through Celery's tracer: a delivery in the pool, or an ``apply()``."""

    #: Celery's call of ``before_start``, which is kept until the locks are taken.
    before_start: Callable[[], object] | None = None
    #: Whether Celery has called the task. A further call in the same request is a direct one.
    is_called = False
    #: Whether the release is to follow ``after_return``. A body may call that hook itself.
    releases_after_return = False
    #: Whether it is a run: it got its locks, and went on to ``before_start`` and the body.
    has_started = False
    #: The state of the run whose outcome this delivery takes, if it is a follower.
    followed_state: str | None = None

    def __init__(self, request: Context) -> None:
        self._args, self._kwargs = request.args, request.kwargs
        #: Closing it releases the locks of an ``apply()``.
        self.eager_locks = ExitStack()

    def __call__(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs ``before_start`` and the body, once the locks are taken.

        ``locking/interrupt.py`` raises through no frame of this library but a ``__call__``.
        """
        self.has_started = True
        if self.before_start:
            if self._are_the_requests(args, kwargs):  # The body sees what the hook changes in them.
                args, kwargs = self._args, self._kwargs
            self.before_start()
        return body(*args, **kwargs)

    def _are_the_requests(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """False if a wrapper around ``__call__`` has passed other arguments."""
        given, own = [*args, *kwargs.values()], [*self._args, *self._kwargs.values()]
        is_alike = len(given) == len(own) and list(kwargs) == list(self._kwargs)
        return is_alike and all(map(is_, given, own))


def trace_of(task: Task) -> Trace | None:
    """None outside Celery's tracer."""
    request = task.request
    fields = vars(request)
    if trace := fields.get("singleton_trace"):
        return trace  # type: ignore[no-any-return]
    # Tests set called_directly to False so that retry() works. Their requests have no message.
    has_message = request.delivery_info is not None and request.kwargs is not None
    if fields.get("called_directly") is not False or not has_message:
        return None
    trace = request.singleton_trace = Trace(request)
    return trace


@contextmanager
def skipping_after_return(skip: bool) -> Iterator[None]:
    """For a hard time limit, at which Celery 5.7 calls ``after_return`` outside its tracer."""
    token = _skips_after_return.set(skip)
    try:
        yield
    finally:
        _skips_after_return.reset(token)


def before_start(task: Task, hook: Callable[[], Any]) -> Any:
    trace = trace_of(task)
    if not trace or trace.is_called:  # The user's own code has called it.
        return hook()
    trace.before_start = hook
    return None


def after_return(task: Task, hook: Callable[[], Any]) -> Any:
    trace = trace_of(task)
    is_due = trace.has_started if trace else not _skips_after_return.get()
    return hook() if is_due else None


def outcome_hook(task: Task, hook: Callable[[], Any]) -> Any:
    """``on_success`` or ``on_failure``. These tell how a task id ended, so a follower has them too.

    There the hook may fail for lack of what ``before_start`` sets up. Celery would then record
    that error in place of the outcome, so it is only logged.
    """
    trace = trace_of(task)
    if not (trace and trace.followed_state):
        return hook()
    try:
        return hook()
    except Exception as error:
        message = (
            "took another run's outcome, so before_start was not called, and its on_success or "
            'on_failure raised %s. In those hooks, hasattr(self, "lease") is true only for the run.'
        )
        name = type(error).__name__
        report.about(logging.WARNING, "hook", task, task.request.id, message, name)
        return None


class Throws:
    """A task's ``throws``, by which a follower's failure counts as expected.

    The run has reported that error already. Celery, Sentry, OpenTelemetry and django-structlog all
    read ``throws`` to decide whether a failure gets a traceback or an event.
    """

    def __init__(self, declared: Any) -> None:
        self._declared = declared

    def __get__(self, task: Task | None, cls: type | None = None) -> Any:
        trace = trace_of(task) if task else None
        has_followed_a_failure = trace and trace.followed_state == states.FAILURE
        return (Exception,) if has_followed_a_failure else self._declared
