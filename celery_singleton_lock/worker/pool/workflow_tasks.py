"""The two tasks that end a job which spans a workflow: that workflow's callback and errback.

Importing this module registers them with every app. Only a worker needs them, so only
``hooks.install_for_deliveries`` imports it, and Celery does in a spawned child. Usually
``workflows.end_after_last_step`` has ended the job before the callback runs, which then changes
nothing.
"""

from __future__ import annotations

from typing import Any

from celery import Task, shared_task

from .workflows import CALLBACK, ERRBACK, end_spanning_job


@shared_task(name=CALLBACK, base=Task, ignore_result=True)  # type: ignore[untyped-decorator]
def workflow_succeeded(*, run: dict[str, Any]) -> None:
    end_spanning_job(run, "succeeded")


@shared_task(name=ERRBACK, base=Task, ignore_result=True)  # type: ignore[untyped-decorator]
def workflow_failed(
    request: Any = None, exc: Any = None, traceback: Any = None, *, run: Any
) -> None:
    """Celery calls an errback at once, in the process where the step failed, only if the errback is
    unbound and takes these parameters. Otherwise it would send a message."""
    end_spanning_job(run, "failed")
