"""How a task runs in the pool: ``Task.replace``, errbacks, a failed chord, and Celery's tracer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from celery import Task
from celery.app import trace
from celery.app.task import Context
from celery.backends.base import Backend
from celery.utils.threads import get_ident
from kombu import uuid

from ...patches import patch
from ...patches.checks import expect_attributes, expect_parameters, replace
from ...runtime.threads import log_errors


@patch("Task.replace")
@cache
def before_task_is_replaced(prepare: Callable[[Task, Any], None]) -> None:
    """A step of a workflow has a stamp that lets it past the locks of the job that spans it. Any
    task can be such a step and replace itself, and Celery would not pass that stamp on. So
    ``prepare`` first gets the task and its replacement. It is installed once for a process, and so
    again in a spawned child, by ``prepare_child``.

    If Celery changes it: the replacement waits for those locks like any other job, until
    ``max_hold``. The worker takes the plain path.
    """

    def wrap(celerys_replace: Callable[[Task, Any], Any]) -> Callable[[Task, Any], Any]:
        def prepare_and_replace(self: Task, sig: Any) -> Any:
            prepare(self, sig)
            return celerys_replace(self, sig)

        return prepare_and_replace

    expect_attributes(Task, "replace")
    expect_parameters(Task.replace, "sig")
    expect_attributes(Context, "errbacks")  # For extra_errback.
    replace(Task, "replace", wrap)


@patch("Backend.chord_error_from_stack")
@cache
def before_chord_fails(end_instead: Callable[[Any, Any], bool]) -> None:
    """A chord fails in whichever process ends its last member, and Celery sends no signal for it.
    So ``end_instead`` first gets the backend and the chord's body. If it returns True, Celery
    neither stores the body's failure nor calls its errbacks. It is installed once for a process.

    If Celery changes it: a cancelled job whose spanned workflow had a chord's member left to run
    ends with ``ChordError``. The worker takes the plain path.
    """

    def wrap(celerys_fail: Callable[..., Any]) -> Callable[..., Any]:
        def end_or_fail(self: Backend, callback: Any, *args: Any, **kwargs: Any) -> Any:
            if log_errors(lambda: end_instead(self, callback)):
                return None
            return celerys_fail(self, callback, *args, **kwargs)

        return end_or_fail

    expect_attributes(Backend, "chord_error_from_stack")
    expect_parameters(Backend.chord_error_from_stack, "callback")
    replace(Backend, "chord_error_from_stack", wrap)


@contextmanager
def extra_errback(request: Context, errback: Any) -> Iterator[None]:
    """Puts an errback ahead of the request's own, for the block.

    ``Task.replace`` links the request's errbacks to the replacement, and it alone knows how to do
    that for every kind of workflow. If Celery stops doing so: a job that spans a failed workflow
    keeps its locks until ``max_hold``.
    """
    own_errbacks = request.errbacks
    request.errbacks = [errback, *(own_errbacks or ())]
    try:
        yield
    finally:
        request.errbacks = own_errbacks


def change_successors(request: Context, change: Callable[[Any], Any]) -> None:
    """Replaces the next step of the request's chain, and each callback, by what ``change`` gives.

    ``Task.replace`` then adds those to the replacement. If Celery stops doing so: they run after a
    cancel that comes during the last step of a spanned workflow.
    """
    if request.chain:  # Celery lists a chain's remaining steps from the last to the next.
        request.chain = [*request.chain[:-1], change(request.chain[-1])]
    if request.callbacks:
        request.callbacks = [change(each) for each in request.callbacks]


def runs_bodies_apart_from_requests(app: Any) -> bool:
    """Whether a task's body runs in a different thread from the one that has ``task.request``.

    celery-aio-pool replaces Celery's tracer with one that does so. The body then cannot tell which
    delivery it serves. To find out, a trial task is run. Signal receivers see that run, so it is
    skipped if the tracer is Celery's own. After True, a worker whose app has tasks that take locks
    refuses to start.
    """
    if inspect.unwrap(trace.build_tracer).__module__ == trace.__name__:
        return False
    threads = {get_ident()}

    class Trial(Task):
        """It notes in which thread its body runs. It is not registered, and sends no message."""

        name = "celery.singleton_trial"
        ignore_result = True

        def run(self) -> None:
            threads.add(get_ident())

    Trial.bind(app)
    trace.build_tracer(Trial.name, Trial(), eager=True, app=app)(uuid(), (), {}, None)
    return len(threads) > 1
