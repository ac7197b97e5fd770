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

``base.py`` has the functions here intercept each call of those hooks on a task.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any

from celery import states

from ...runtime import report

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

#: True while ``skipping_after_return`` suppresses the task's ``after_return``.
_skips_after_return: ContextVar[bool] = ContextVar("singleton_skips_after_return", default=False)


class Trace:
    """One pass of a task through Celery's tracer: a delivery in the pool, or an ``apply()``.

    The name is from ``celery.app.trace``. It has nothing to do with the ``trace`` of a message or a
    verdict, which is an OpenTelemetry span. A request that returns to the pool gets a new one.
    """

    #: Celery's call of ``before_start``, which is kept until the locks are taken. It is never made
    #: for a delivery that waits, follows or is dropped.
    before_start: Callable[[], object] | None = None
    #: Whether Celery has called the task. A later call of the task during the same request comes
    #: from the user's code, and is treated as a direct call.
    is_called = False
    #: Whether ``after_return`` is to release the locks. It is set only when the task's ``__call__``
    #: has ended, so that a body which calls that hook itself keeps its locks.
    releases_after_return = False
    #: Whether the task got its locks, if it takes any, and went on to ``before_start`` and the
    #: body. Only then is its own ``after_return`` called.
    has_started = False
    #: If this delivery is a follower: ``SUCCESS`` or ``FAILURE``, as the followed run has ended.
    #: Its ``on_success`` or ``on_failure`` is still called, but ``outcome_hook`` only logs their
    #: errors. After a failure, ``Throws`` makes the error an expected one.
    followed_state: str | None = None

    def __init__(self, request: Context) -> None:
        self._args, self._kwargs = request.args, request.kwargs

    @cached_property
    def eager_locks(self) -> ExitStack:
        """The stack that holds the locks of an ``apply()``. ``hooks.release`` closes it, so that
        they last through the hooks as a delivery's do. A delivery's own locks are in its
        ``Attempt``."""
        return ExitStack()

    def __call__(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs ``before_start`` and the body, once the locks are taken.

        This method must be named ``__call__``: ``locking/interrupt.py`` interrupts a body only if
        each of this library's frames between itself and the body has that name.
        """
        self.has_started = True
        if self.before_start:
            # before_start gets the request's own args and kwargs, and may change them in place.
            # In plain Celery the body sees such changes, so it is given those same objects.
            if self._are_unchanged(args, kwargs):
                args, kwargs = self._args, self._kwargs
            self.before_start()
        return body(*args, **kwargs)

    def _are_unchanged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether these are the very objects that the request has as arguments, in the same order.
        A wrapper of ``__call__`` may pass others. The body then gets those, and does not see what
        ``before_start`` adds to the request's."""
        given, own = [*args, *kwargs.values()], [*self._args, *self._kwargs.values()]
        is_alike = len(given) == len(own) and list(kwargs) == list(self._kwargs)
        return is_alike and all(map(is_, given, own))


class _TraceField(str):
    """The value of ``request.singleton_trace``: an empty string that carries the request's
    ``Trace``.

    It is a string so that users can still serialize ``vars(self.request)``, and a pickle of it is a
    plain string with no trace. The trace has to be a field, because Celery copies a request's
    fields into the one that it pushes for the body.
    """

    trace: Trace

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def trace_of(task: Task, request: Context) -> Trace | None:
    """Returns the ``Trace`` of the task's current request, which the first call makes, or None
    outside Celery's tracer. A direct call from inside the body finds it too: see ``is_called``.

    ``request`` is ``task.request``. That is slow to look up, so callers pass on the one they have.
    """
    fields = vars(request)
    if isinstance(field := fields.get("singleton_trace"), _TraceField):
        return field.trace
    # Users' tests push requests that look like the tracer's, so that retry() works. But only the
    # tracer also makes the task Celery's current task before the body is called.
    has_message = request.delivery_info is not None and request.kwargs is not None
    is_delivered = fields.get("called_directly") is False and has_message
    if not (is_delivered and task.app.current_task == task):
        return None
    field = request.singleton_trace = _TraceField()
    field.trace = Trace(request)
    return field.trace


@contextmanager
def skipping_after_return(skip: bool) -> Iterator[None]:
    """With ``skip``, a task's ``after_return`` does nothing during the block.

    At a hard time limit, Celery 5.7 calls that hook in the main process, where no ``Trace`` tells
    whether the body had started. The main process skips it for a delivery that had no locks.
    """
    token = _skips_after_return.set(skip)
    try:
        yield
    finally:
        _skips_after_return.reset(token)


def before_start(task: Task, hook: Callable[[], Any]) -> Any:
    """Intercepts ``task.before_start``. Celery's call is only saved, and ``Trace.__call__`` makes
    it once the locks are taken. A call from the user's code, or outside the tracer, is made at
    once."""
    trace = trace_of(task, task.request)
    if not trace or trace.is_called:  # This call comes from the user's code, not from Celery.
        return hook()
    trace.before_start = hook
    return None


def after_return(trace: Trace | None, hook: Callable[[], Any]) -> Any:
    """Calls the task's own ``after_return``, unless the delivery never got its locks, as a follower
    never does. Without a trace it calls it unless ``skipping_after_return`` says not to. The
    release is in the caller, ``hooks.after_return_then_release``."""
    is_due = trace.has_started if trace else not _skips_after_return.get()
    return hook() if is_due else None


def outcome_hook(task: Task, hook: Callable[[], Any]) -> Any:
    """Intercepts ``on_success`` and ``on_failure``, which Celery also calls for a follower.

    A follower's ``before_start`` has not run, so the hook may fail for lack of what that sets up.
    Celery would then store the hook's error in place of the outcome, so the error is only logged.
    """
    trace = trace_of(task, task.request)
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
    """A descriptor for a task's ``throws``, which makes any error of a follower count as expected.

    The followed run has reported it already. Celery, Sentry, OpenTelemetry and django-structlog
    all read ``throws`` to decide whether a failure gets a traceback or an event.
    """

    def __init__(self, declared: Any) -> None:
        self._declared = declared

    def __get__(self, task: Task | None, cls: type | None = None) -> Any:
        trace = trace_of(task, task.request) if task else None
        has_followed_a_failure = trace and trace.followed_state == states.FAILURE
        return (Exception,) if has_followed_a_failure else self._declared
