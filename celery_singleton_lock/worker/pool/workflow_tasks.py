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
    """The callback of a spanned workflow's last step, which ends the spanning job and frees its
    locks. ``run`` is from ``workflows._describe_run``. It is needed if that step's worker lacks
    this library, or died before ``task_postrun``. It stores no result: the last step has the job's
    id."""
    end_spanning_job(run, "succeeded")


@shared_task(name=ERRBACK, base=Task, ignore_result=True)  # type: ignore[untyped-decorator]
def workflow_failed(
    request: Any = None, exc: Any = None, traceback: Any = None, *, run: Any
) -> None:
    """The errback of a spanned workflow, which ends the spanning job as failed and frees its locks.

    The first three parameters are unused. Celery calls an errback at once, in the process where the
    step failed, only if it is unbound and takes them. Otherwise it would send a message.
    """
    end_spanning_job(run, "failed")
