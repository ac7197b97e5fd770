"""How a task runs in the pool."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from celery import Task
from celery.app import trace
from celery.utils.threads import get_ident
from kombu import uuid

from . import patch
from .checks import expect_attributes, expect_parameters


@patch("Task.replace")
def keep_stamps_across_replace(install: Callable[[], None]) -> None:
    """A step of a workflow has a stamp that lets it past the locks of the job that spans it. Any
    task can be such a step and replace itself, and Celery would not pass that stamp on.

    If Celery changes it: the replacement waits for those locks like any other job, until
    ``max_hold``. The worker takes the plain path.
    """
    expect_attributes(Task, "replace")
    expect_parameters(Task.replace, "sig")
    install()


def runs_bodies_apart_from_requests(app: Any) -> bool:
    """Whether a task's body runs in another thread than the one that has its request.

    celery-aio-pool replaces Celery's tracer with one that does so. The body then cannot tell which
    delivery it serves. Only a replaced tracer is tried, as signal receivers see the trial.
    """
    if inspect.unwrap(trace.build_tracer).__module__ == trace.__name__:
        return False
    threads = {get_ident()}

    class Trial(Task):
        name = "celery.singleton_trial"
        ignore_result = True

        def run(self) -> None:
            threads.add(get_ident())

    Trial.bind(app)
    trace.build_tracer(Trial.name, Trial(), eager=True, app=app)(uuid(), (), {}, None)
    return len(threads) > 1
