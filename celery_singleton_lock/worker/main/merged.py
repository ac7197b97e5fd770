"""The end of a message that was merged into another call, and so has no outcome of its own.

Of Celery's final states, only "revoked" says that. Whoever saw the message's id being published
hears of its end as for any revoked task: from the result backend, a signal and an event.
"""

from __future__ import annotations

from collections import deque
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
#: What Celery's signal and event say of a plain revoke.
_HOW = {"terminated": False, "signum": None, "expired": False}
#: Seconds between the background thread's looks for states to store.
_LOOK_EVERY = 0.05
#: While the result backend is down, this many states wait for it, and older ones are dropped.
_MOST_UNSTORED = 10_000


def _reason(into: str | None) -> str:
    """``into`` is the job that the message has joined, or None if it was replaced."""
    return f"joined {into}" if into else REPLACED


def store(task: Task, request: Context, into: str | None) -> None:
    stores = not ignores_result(task, request)
    task.backend.mark_as_revoked(request.id, _reason(into), request=request, store_result=stores)


def store_later(task: Task, request: Context, into: str) -> None:
    """For a worker's main process, where a slow result backend would hold up every task."""
    if not ignores_result(task, request):
        _unstored().append(partial(store, task, request, into))
        _thread().ensure_running()


def announce(task: Task, request: Context, into: str | None) -> dict[str, Any]:
    """Sends ``task_revoked``, and returns the fields of the "task-revoked" event."""
    signals.task_revoked.send(task, request=request, **_HOW)
    return {"result": _reason(into), "into": into, **_HOW}


def _store_all() -> float:
    while unstored := _unstored():
        threads.log_errors(unstored.popleft())
    return _LOOK_EVERY


def _run(until: Callable[[], bool]) -> None:
    threads.repeat(_store_all, until, name="joined-calls", may_be_green=True)


_unstored = threads.per_process(lambda: deque[Callable[[], None]](maxlen=_MOST_UNSTORED))
_thread = threads.per_process(lambda: threads.OnDemandThread(_run, lambda: bool(_unstored())))
