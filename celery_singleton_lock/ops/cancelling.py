"""Cancels a job or one call, or discards what waits for a task or a lock.

Each function returns the messages that Redis knew of, and stores ``REVOKED`` for those whose body
is not running, so that their callers need not wait for a worker. The messages stay on the broker.
The worker that gets one ends it, and with it the rest of its chain and its chord.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from celery import states

from ..config.locks import PermitSpec
from ..merging.requirements import shares_results
from ..runtime import report
from ..store import admin, cancelling, keys
from ..store.cancelling import CancelledCall
from .targets import store_in_use

if TYPE_CHECKING:
    from celery import Celery

__all__ = ["CancelledCall", "cancel_id", "cancel_job", "discard_lock", "discard_task"]

#: The places of a message, from the least far along.
_PLACES = ("queued", "waiting", "running", "spanning")


def cancel_job(app: Celery, task_name: str, identity: str) -> list[CancelledCall]:
    """Ends every call that has been made of this job or of its variants, and stops its body."""
    if not (store := store_in_use(app)):
        return []
    # The job's own record comes first: from then on no earlier call starts, of any variant.
    record = keys.job(task_name, identity)
    found = cancelling.cancel(store, record, whole_job=True, stops_running=True)
    for variant in admin.look_at_job(store, PermitSpec(identity, task=task_name), ())[1] - {record}:
        found += cancelling.cancel(store, variant, whole_job=True, stops_running=True)
    return _tell_callers(app, found)


def cancel_id(app: Celery, task_id: str) -> list[CancelledCall]:
    """Ends the call with this task id, and stops its body. A follower of it runs in its place."""
    if not (store := store_in_use(app)):
        return []
    entries = admin.look_at_all(store).entries
    records = {entry._record for entry in entries if entry.task_id == task_id}
    found = list[CancelledCall]()
    # With no record that knows the id, the script still has to run once, to note it.
    for record in records or [keys.whole_task("")]:
        found += cancelling.cancel(store, record, task_id=task_id, stops_running=True)
    return _tell_callers(app, found)


def discard_task(app: Celery, task_name: str) -> list[CancelledCall]:
    """Ends the task's calls that have not started, wherever Redis knows of them."""
    if not (store := store_in_use(app)):
        return []
    entries = [entry for entry in admin.look_at_all(store).entries if entry.task == task_name]
    records = {entry._record for entry in entries if entry.state not in ("running", "finished")}
    jobs = {record for record in records if keys.spec_of(record).task == task_name}
    jobs.discard(keys.whole_task(task_name))
    found = list[CancelledCall]()
    # The shared lines come first, since each takes many messages at once.
    for record in (*records - jobs, *jobs):
        found += cancelling.cancel(store, record, task=task_name, whole_job=record in jobs)
    return _tell_callers(app, found)


def discard_lock(app: Celery, name: str) -> list[CancelledCall]:
    """Ends the calls that wait for the lock of that name, of whichever task."""
    store = store_in_use(app)
    return _tell_callers(app, cancelling.cancel(store, keys.lock(name))) if store else []


def _tell_callers(app: Celery, found: Iterable[CancelledCall]) -> list[CancelledCall]:
    """Stores ``REVOKED`` for each call, and returns each once, at the furthest of its places.

    A running body's is left to its worker, which stores it when the body has stopped.
    """
    calls = {call.task_id: call for call in sorted(found, key=lambda c: _PLACES.index(c.was))}
    try:
        for call in calls.values():
            _store_revoked(app, call)
    except Exception as error:  # Each result backend has errors of its own.
        report.log(
            logging.WARNING,
            "not_stored",
            "The calls are cancelled, but the result backend failed (%s). Their callers learn of "
            "it when a worker gets their messages.",
            type(error).__name__,
        )
    return list(calls.values())


def _store_revoked(app: Celery, call: CancelledCall) -> None:
    task = app.tasks.get(call.task)
    if not task or task.ignore_result or call.was == "running" or not shares_results(task):
        return
    # A worker may have stored the job's outcome just before it died.
    if task.backend.get_state(call.task_id) not in states.READY_STATES:
        task.backend.mark_as_revoked(call.task_id, cancelling.REASON)
