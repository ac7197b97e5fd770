"""Ends a message that was merged into another call, and so has no outcome.

Such a message is shown as revoked, the only one of Celery's final states that says "did not run".
Whoever saw its id being published hears of its end as for any revoked task: from the result
backend, the ``task_revoked`` signal and the "task-revoked" event.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import signals

from ...runtime import threads
from ..delivery import ignores_result

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

REPLACED = "replaced by a newer call"
#: The arguments that Celery's signal and event have for a revoke that terminated nothing.
_NOT_TERMINATED = {"terminated": False, "signum": None, "expired": False}
#: Seconds between the background thread's checks for ``REVOKED`` states to store.
_CHECK_EVERY = 0.05
#: While the result backend hangs, this many states wait for it, and older ones are dropped. A write
#: that raises is logged, and not tried again.
_MOST_UNSTORED = 10_000


def _reason(into: str | None) -> str:
    """``into`` is the task id of the run that the message has joined. It is None if a newer call
    has replaced the message."""
    return f"joined {into}" if into else REPLACED


def store(task: Task, request: Context, into: str | None) -> None:
    """Stores the state ``REVOKED`` for the message, with the reason as its result, unless the call
    ignores its result. The pool calls this for a replaced call, in ``Acquisition.drop``. The thread
    of ``store_later`` calls it for a joined one. A cancelled call's state is stored by
    ``cancelled.store``."""
    stores = not ignores_result(task, request)
    task.backend.mark_as_revoked(request.id, _reason(into), request=request, store_result=stores)


def store_later(task: Task, request: Context, into: str) -> None:
    """Has a background thread call ``store`` for a joined message, unless it ignores its result.
    The message is acknowledged without waiting for that. This is for a worker's main process, where
    a slow result backend would hold up every task."""
    if not ignores_result(task, request):
        _unstored().add(partial(store, task, request, into))
        _thread().ensure_running()


def announce(
    task: Task, request: Context, into: str | None, reason: str | None = None
) -> dict[str, Any]:
    """Sends ``task_revoked``, and returns the fields of the "task-revoked" event, which the caller
    sends. It stores no state. ``into`` is the task id of the run that the message has joined.
    Without it the message was replaced, unless ``reason`` says that it was cancelled."""
    signals.task_revoked.send(task, request=request, **_NOT_TERMINATED)
    return {"result": reason or _reason(into), "into": into, **_NOT_TERMINATED}


def _store_all() -> float:
    """One pass of the thread: it stores the queued ``REVOKED`` states, oldest first, and returns
    the seconds until the next pass."""
    _unstored().run_all()
    return _CHECK_EVERY


def _run(until: Callable[[], bool]) -> None:
    """Starts the process's one thread for ``store_later``. ``until`` is true once a worker has
    stopped and no state is left to store."""
    threads.repeat(_store_all, until, name="joined-calls", may_be_green=True)


_unstored = threads.per_process(lambda: threads.CallQueue(limit=_MOST_UNSTORED))
_thread = threads.per_process(lambda: threads.OnDemandThread(_run, lambda: bool(_unstored())))
