"""Shows a cancelled call as revoked. The pool, the main process and ``control.cancel`` use it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from ..locking.holding import without_waiting
from ..merging import header
from ..merging.requirements import shares_results
from ..runtime import report, threads
from ..store import Unavailable, cancelling, store_of
from .delivery import ignores_result
from .main import merged

if TYPE_CHECKING:
    from celery import Task

_OUTCOMES = states.SUCCESS, states.FAILURE


def has_outcome(task: Task, task_id: str) -> bool:
    """Whether the backend has a value or an error of a body for this id."""
    return task.backend.get_state(task_id) in _OUTCOMES


def store_for_id(task: Task, task_id: str) -> None:
    """Stores ``REVOKED`` under the id alone, for a process that does not have the message."""
    _mark(task, task_id, None, store_result=True)


def store(task: Task, request: Context) -> None:
    """Stores ``REVOKED`` for a cancelled message, and for the later steps of its chain. As at a
    revoke, its chord fails, and its errbacks are not called. It leaves the result under its own id
    alone if the cancel has stored that already, if a later call has the same id, or if a worker
    stored an outcome just before it died."""
    stores = not ignores_result(task, request)
    if stores and shares_results(task) and _keeps_result(task, request):
        if request.chain:  # Celery has one flag for the id and for its chain.
            *later, following = request.chain
            options = following.get("options", {})
            rest = Context(
                options, id=options.get("task_id"), group=options.get("group_id"), chain=later
            )
            _mark(task, rest.id, rest, store_result=bool(rest.id))
        request, stores = Context(vars(request), chain=None), False
    _mark(task, request.id, request, store_result=stores)


def end(task: Task, request: Context) -> dict[str, Any]:
    """Does for a message that does not go to the pool all but acknowledge it. Returns the fields of
    its "task-revoked" event. If it is a step of a spanned workflow, the ``task_revoked`` signal
    frees that job's locks: see ``workflows.end_after_revoked_step``."""
    report.cancelled(task, request.id)
    with without_waiting():  # Users' errbacks and receivers may call ``hold()``.
        threads.log_errors(lambda: store(task, request))
        return merged.announce(task, request, None, cancelling.REASON)


def _keeps_result(task: Task, request: Context) -> bool:
    """Redis is asked last, so that its answer is as fresh as it can be at the write."""
    state = task.backend.get_state(request.id)
    if state in _OUTCOMES:
        return True
    # The try before this message may have stored RETRY just after the cancel stored REVOKED.
    if state == states.RETRY and request.retries:
        return False
    task_id = header.text_of(request.id)
    sent_at = header.read(request, task_id).get("sent_at")
    with suppress(Unavailable):
        return cancelling.keeps_result(store_of(task.app), task_id, sent_at)
    return False


def _mark(task: Task, task_id: str, request: Context | None, *, store_result: bool) -> None:
    """Celery's ``mark_as_revoked`` would leave the callers of the chain's later steps waiting."""
    error = TaskRevokedError(cancelling.REASON)
    task.backend.mark_as_failure(
        task_id,
        error,
        request=request,
        store_result=store_result,
        call_errbacks=False,
        state=states.REVOKED,
    )
