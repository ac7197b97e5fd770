"""The end of a message that was merged into another call, and so has no outcome of its own.

Of Celery's final states, only "revoked" says that. Whoever saw the message's id being published
hears of its end as for any revoked task: from the result backend, a signal and an event.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from celery import signals

from ..runtime import threads
from .delivery import ignores_result

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

REPLACED = "replaced by a newer call"
#: What Celery's signal and event say of a plain revoke.
_HOW = {"terminated": False, "signum": None, "expired": False}


def store_revoked(task: Task, request: Context, reason: str) -> None:
    stores = not ignores_result(task, request)
    task.backend.mark_as_revoked(request.id, reason, request=request, store_result=stores)


def announce(task: Task, request: Context, into: str | None) -> dict[str, Any]:
    """Ends a message that has joined the job ``into``, or else was replaced.

    Returns the fields of its "task-revoked" event.
    """
    reason = f"joined {into}" if into else REPLACED
    if into:  # The pool has stored a replaced call's state, before it released its locks.
        threads.survive(partial(store_revoked, task, request, reason))
    signals.task_revoked.send(task, request=request, **_HOW)
    return {"result": reason, "into": into, **_HOW}
