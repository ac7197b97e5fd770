"""Cancels a job or one call, or discards what waits for a task or a lock.

Each function returns the messages that Redis knew of, and stores ``REVOKED`` for them, so that
their callers need not wait for a worker. The messages stay on the broker. The worker that has one
ends it, and with it the rest of its chain and its chord.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ..config import lookup
from ..config.locks import PermitSpec
from ..merging.requirements import shares_results
from ..runtime import report
from ..store import Store, admin, cancelling, keys
from ..store.cancelling import CancelledCall, Found
from ..worker import cancelled
from .targets import store_in_use

if TYPE_CHECKING:
    from celery import Celery

__all__ = ["CancelledCall", "cancel_id", "cancel_job", "discard_lock", "discard_task"]

#: The places of a message, from the least far along.
_PLACES = ("queued", "waiting", "running", "spanning")


def cancel_job(
    app: Celery, task_name: str, identity: str, waiting: Collection[str | None] = ()
) -> list[CancelledCall]:
    """Ends every call that has been made of this job or of its variants, and stops its body.

    ``waiting`` has the ids that wait for a named lock, which the job's record shows as queued.
    """
    if not (store := store_in_use(app)):
        return []
    # The job's own record comes first: from then on no earlier call starts, of any variant.
    record = keys.job(task_name, identity)
    found = cancelling.cancel(store, record, whole_job=True, stops_running=True)
    for variant in admin.look_at_job(store, PermitSpec(identity, task=task_name), ())[1] - {record}:
        found += cancelling.cancel(store, variant, whole_job=True, stops_running=True)
    return _tell_callers(app, store, found, waiting)


def cancel_id(app: Celery, task_id: str) -> list[CancelledCall]:
    """Ends the call with this task id, and stops its body. A follower of it runs in its place."""
    if not (store := store_in_use(app)):
        return []
    cancelling.cancel_id(store, task_id)
    entries, found = admin.look_at_all(store).entries, list[Found]()
    for record in {entry._record for entry in entries if entry.task_id == task_id}:
        found += cancelling.cancel(store, record, task_id=task_id, stops_running=True)
    return _tell_callers(app, store, found)


def discard_task(app: Celery, task_name: str) -> list[CancelledCall]:
    """Ends the task's calls that have not started, wherever Redis knows of them."""
    if not (store := store_in_use(app)):
        return []
    entries = [entry for entry in admin.look_at_all(store).entries if entry.task == task_name]
    records = {entry._record for entry in entries if entry.state not in ("running", "finished")}
    jobs = {record for record in records if keys.spec_of(record).task == task_name}
    jobs.discard(keys.whole_task(task_name))
    found = list[Found]()
    # The shared lines come first, since each takes many messages at once.
    for record in (*records - jobs, *jobs):
        found += cancelling.cancel(store, record, task=task_name, whole_job=record in jobs)
    return _tell_callers(app, store, found)


def discard_lock(app: Celery, name: str) -> list[CancelledCall]:
    """Ends the calls that wait for the lock of that name, of whichever task."""
    if not (store := store_in_use(app)):
        return []
    found = list[Found]()
    # The jobs come first, or the next call of each would move up into the lock's line.
    for record, task_name in _jobs_with_calls_behind(app, store, name):
        found += cancelling.cancel(store, record, task=task_name)
    return _tell_callers(app, store, found + cancelling.cancel(store, keys.lock(name)))


def _jobs_with_calls_behind(app: Celery, store: Store, name: str) -> list[tuple[str, str]]:
    """The records and task names of the "wait" jobs whose first call holds or awaits the lock.

    Their other calls wait in the job's own line. Those are sure to need the same lock only if the
    job's identity decides its locks.
    """

    def has_calls_behind(task_name: str | None) -> bool:
        options = getattr(app.tasks.get(task_name), "singleton_options", None)
        return bool(options and options.policy.keeps_order and lookup.same_locks_in_job(options))

    entries = admin.look(store, [keys.lock(name)]).entries
    first = [(e.task, e.task_id) for e in entries if e.task_id and has_calls_behind(e.task)]
    jobs: dict[object, tuple[str, str]] = {
        (entry.task, entry.task_id): (entry._record, entry.task)
        for entry in (admin.look_at_all(store).entries if first else ())
        if entry.task
        and keys.spec_of(entry._record).task == entry.task
        and entry._record != keys.whole_task(entry.task)
    }
    return [jobs[call] for call in first if call in jobs]


def _tell_callers(
    app: Celery, store: Store, found: Iterable[Found], waiting: Collection[str | None] = ()
) -> list[CancelledCall]:
    """Stores ``REVOKED`` for each call, and returns each once, at the furthest of its places."""
    ordered = sorted(found, key=lambda each: _PLACES.index(each.call.was))
    furthest = {each.call.task_id: each for each in ordered}.values()
    try:
        for call, may_store_outcome in furthest:
            # Such a body would turn REVOKED into SUCCESS, so the state is left to its worker.
            if not may_store_outcome:
                _store_revoked(app, store, call)
    except Exception as error:  # Each result backend has errors of its own.
        report.log(
            logging.WARNING,
            "not_stored",
            "The calls are cancelled, but the result backend failed (%s). Their callers learn of "
            "it when a worker gets their messages.",
            type(error).__name__,
        )
    return [
        call._replace(was="waiting") if call.was == "queued" and call.task_id in waiting else call
        for call, _ in furthest
    ]


def _store_revoked(app: Celery, store: Store, call: CancelledCall) -> None:
    task = app.tasks.get(call.task)
    if not task or task.ignore_result or not shares_results(task):
        return
    # A worker may have stored the job's outcome just before it died, and a spanned workflow stores
    # it a moment before the job ends.
    has_outcome = cancelled.has_outcome(task, call.task_id)
    if not has_outcome:
        cancelled.store_for_id(task, call.task_id)
    # The caller may now forget the result and use the id again, so the worker must not store it a
    # second time. Only a body or a step that is running can still store something over REVOKED.
    if has_outcome or call.was in ("queued", "waiting"):
        cancelling.keep_result(store, call.task_id)
