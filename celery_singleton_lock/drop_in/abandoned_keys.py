"""Deletes the key of a job that has ended without the hook in which its task would delete it, or
whose hook could not reach Redis.

In celery-once and celery-singleton such a key stays until its timeout, or for ever, and all calls
of the job are refused meanwhile.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import redis
from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.app.task import Context
from celery.exceptions import Ignore, Reject

from ..config.unread import is_drop_in
from ..errors import JobLost, LockUnavailable
from ..locking.holding import hold
from ..runtime import threads
from ..worker.pool.attempt import Dropped, MustWait
from .options import lock_name

#: Seconds between the background thread's checks for keys to delete.
_LOOK_EVERY = 0.05
#: Seconds until that thread tries again, after Redis could not be reached.
_TRY_AGAIN = 1.0
OUTAGES = (redis.ConnectionError, redis.TimeoutError)


@cache
def watch_pool() -> None:
    signals.task_postrun.connect(_after_attempt)


@cache
def watch_main_process() -> None:
    signals.task_revoked.connect(_after_revoke)
    signals.task_failure.connect(_after_failure)


def _after_attempt(task: Any, retval: object = None, **_: Any) -> None:
    """Covers ``Ignore``, which ``replace()`` raises too, ``Reject``, and a dead worker's job."""
    if not is_drop_in(task) or isinstance(retval, (MustWait, Dropped)):
        return
    is_requeued = isinstance(retval, Reject) and retval.requeue and task.acks_late
    if isinstance(retval, (Ignore, Reject, JobLost)) and not is_requeued:
        try:
            task.singleton_release_without_hooks()
        except OUTAGES:
            delete_later(task, task.request)


def _after_revoke(sender: Any, request: Context, terminated: bool = False, **_: Any) -> None:
    """Covers a revoke, a terminate, and a call that has expired."""
    if is_drop_in(sender):
        _delete_from_main_process(sender, request, may_be_running=terminated)


def _after_failure(
    sender: Any, task_id: str, exception: object, args: Any, kwargs: Any, **_: Any
) -> None:
    """Covers a pool child that has died or reached its hard time limit."""
    if is_drop_in(sender) and isinstance(exception, (WorkerLostError, TimeLimitExceeded)):
        # Celery does not always make the failed request the current one for this signal.
        is_current = sender.request.id == task_id
        request = sender.request if is_current else Context(id=task_id, args=args, kwargs=kwargs)
        _delete_from_main_process(sender, request, may_be_running=True)


def _delete_from_main_process(task: Any, request: Context, *, may_be_running: bool) -> None:
    """Leaves the work to another thread, because Celery's loop must not wait for Redis."""
    if may_be_running:
        threads.start(partial(_delete_once_stopped, task, request), "drop-in-key")
    else:
        delete_later(task, request)


def _delete_once_stopped(task: Any, request: Context) -> None:
    """Waits for the job's lock, which is free only when its body has stopped. Until then the key
    has to stay, or a worker of the other library could start the next call beside that body. A
    body that survives the signal deletes its key itself."""
    name = lock_name(task.singleton_key_of_request(request))
    with suppress(LockUnavailable), hold(name, app=task.app):
        delete_later(task, request)


def delete_later(task: Any, request: Context) -> None:
    """Has a background thread delete the request's key, if that has the request's task id. The
    thread keeps trying for as long as Redis is down."""
    _deletions().append((task, request))
    _thread().ensure_running()


def _delete_all() -> float:
    """Returns the seconds until its next call. ``threads.repeat`` logs any other error."""
    while _deletions():
        task, request = _deletions().popleft()
        try:
            task.singleton_delete_own_key(task.singleton_key_of_request(request), request.id)
        except OUTAGES:
            _deletions().append((task, request))
            return _TRY_AGAIN
    return _LOOK_EVERY


def _run(until: Callable[[], bool]) -> None:
    threads.repeat(_delete_all, until, name="drop-in-keys", may_be_green=True)


_deletions = threads.per_process(deque[tuple[Any, Context]])
_thread = threads.per_process(lambda: threads.OnDemandThread(_run, lambda: bool(_deletions())))
