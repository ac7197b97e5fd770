"""Ends a cancelled job's workflow at its next step that takes no lock.

A step that takes locks learns of the cancel from deliver.lua. For an ordinary task no script runs,
so the main process asks Redis, but only if the message has the stamp of a spanning job.
"""

from __future__ import annotations

from typing import Any

from ...locking import workflow_steps
from ...locking.holding import without_waiting
from ...runtime import report
from ...store import Store, Unavailable, cancelling
from ..patches.requests import context_of
from . import merged


def is_cancelled(store: Store, request: Any) -> bool:
    """False if Redis is down, since an ordinary task must not wait for it."""
    tokens = list(workflow_steps.spanning_jobs_of(request))
    try:
        return bool(tokens) and cancelling.is_workflow_cancelled(store, tokens)
    except Unavailable:
        return False


def end(request: Any) -> dict[str, Any]:
    """Stores ``REVOKED``, and sends ``task_revoked``, at which ``workflows.end_after_revoked_step``
    frees the spanning job's locks. A member of a chord has no errback for that: Celery calls the
    chord's once all members have ended. Returns the fields of the "task-revoked" event."""
    task, context = request.task, context_of(request)
    report.cancelled(task, request.id)
    with without_waiting():  # Users' errbacks and receivers may call ``hold()``.
        merged.store_cancelled(task, context)
        return merged.announce(task, context, None, cancelling.REASON)
