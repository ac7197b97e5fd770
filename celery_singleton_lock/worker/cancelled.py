"""Shows a cancelled call as revoked. The pool, the main process and ``control.cancel`` use it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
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
    from celery import Celery, Task

_OUTCOMES = states.SUCCESS, states.FAILURE


def has_outcome(task: Task, task_id: str) -> bool:
    """Whether the backend has a value or an error of a body for this id."""
    return task.backend.get_state(task_id) in _OUTCOMES


def store_for_id(task: Task, task_id: str) -> None:
    """Stores ``REVOKED`` under the id alone, for a process that does not have the message."""
    task.backend.mark_as_revoked(task_id, cancelling.REASON)


def store(task: Task, request: Context) -> None:
    """Stores ``REVOKED`` for a cancelled message, and for the later steps of its chain. As at a
    revoke, its chord fails, and its errbacks are not called. It leaves the result under its own id
    alone if the cancel has stored that already, if a later call has the same id, or if a worker
    stored an outcome just before it died."""
    stores = not ignores_result(task, request)
    if stores and shares_results(task) and _keeps_result(task, request):
        stores = False
    task.backend.mark_as_revoked(request.id, cancelling.REASON, request, store_result=stores)
    store_for_unsent(task.app, task.backend, request.chain or ())


def store_for_unsent(app: Celery, backend: Any, signatures: Iterable[Any]) -> None:
    """Stores ``REVOKED`` for each task of these signatures, which will never be sent. If they are
    members of a chord whose body is not among them, that chord fails.

    Celery's ``mark_as_failure`` would leave the members of a group, and their callers, waiting.
    """
    steps = list(tasks_in(signatures))
    ids, error = {step.id for step in steps}, TaskRevokedError(cancelling.REASON)
    for step in steps:
        task = app.tasks.get(step.task)
        if step.id and not (task and ignores_result(task, step)):
            backend.store_result(step.id, error, states.REVOKED, request=step)
        if step.chord and ids.isdisjoint(each.id for each in tasks_in([step.chord])):
            backend.on_chord_part_return(step, states.REVOKED, error)


def tasks_in(signatures: Iterable[Any]) -> Iterator[Context]:
    """Each single task of these signatures, through nested chains, groups and chords, as the
    request that its message would make. The signatures may be plain dicts."""
    for signature in signatures:
        kind, parts = signature.get("subtask_type"), signature.get("kwargs")
        if kind == "chord":
            members = parts["header"]  # This is a group, or a list of its members.
            yield from tasks_in([members] if isinstance(members, Mapping) else members)
            yield from tasks_in(filter(None, [parts.get("body")]))
        elif kind == "chain":
            steps, options = list(tasks_in(parts["tasks"])), signature.get("options", {})
            # If the chain is a chord's member, Celery tells its last step so only as it sends it.
            if steps and options.get("chord") and not steps[-1].chord:
                group, index = options.get("group_id"), options.get("group_index")
                steps[-1].update(chord=options["chord"], group=group, group_index=index)
            yield from steps
        elif kind == "group":
            yield from tasks_in(parts["tasks"])
        else:
            options = signature.get("options", {})
            yield Context(
                {**signature, **options},
                id=options.get("task_id"),
                group=options.get("group_id"),
                errbacks=options.get("link_error"),
                stamps={name: options.get(name) for name in options.get("stamped_headers") or ()},
            )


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
