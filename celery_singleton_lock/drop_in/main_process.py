"""What a worker's main process does for the keys. A thread does it, as Celery's loop must not wait
for Redis.

This process lacks any context that a task's ``__call__`` sets up, so the user's ``get_key`` or
backend may raise here. The key is then left to its lease or its timeout.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.app.task import Context
from celery.worker import state

from ..merging.header import text_of
from ..runtime import report, threads
from . import key_lease
from .key_scripts import EXPIRE, EXTEND, is_of_another_call, run_on_own_key


class MainProcess:
    def __init__(self) -> None:
        self._tasks: set[Any] = set()
        self._calls = threads.CallQueue()
        #: For each running request, when this process is next to renew its key.
        self._due_at: dict[Any, float] = {}
        self._thread = threads.OnDemandThread(self._run, lambda: bool(self._calls or self._due_at))
        signals.task_revoked.connect(self._after_revoke)
        signals.task_failure.connect(self._after_failure)
        signals.worker_shutdown.connect(self._after_shutdown)

    def watch(self, task: Any) -> None:
        self._tasks.add(task)
        self._thread.ensure_running()

    def _run(self, until: Callable[[], bool]) -> None:
        threads.repeat(self._step, until, name="keys", may_be_green=True)

    def _step(self) -> float:
        """Renews the keys of running jobs. A prefork child renews its own too, but cannot while
        its body holds the GIL."""
        self._calls.run_all()
        now, earlier, self._due_at = time.monotonic(), self._due_at, {}
        for request in filter(lambda each: each.task in self._tasks, _active_requests()):
            due_at = earlier.get(request)
            if due_at is None or due_at <= now:
                with suppress(Exception):
                    self._due_at[request] = now + request.task.singleton_lease_seconds / 3
                    if due_at is not None:
                        _extend(request.task, _context_of(request))
            else:
                self._due_at[request] = due_at
        return key_lease.LOOK_EVERY

    def _after_revoke(self, sender: Any, request: Context, terminated: bool, **_: Any) -> None:
        """Covers a revoke, a terminate, and a call that has expired."""
        self._later(_let_lapse if terminated else _delete_own, sender, request)

    def _after_failure(
        self, sender: Any, task_id: str, exception: object, args: Any, kwargs: Any, **_: Any
    ) -> None:
        """Covers a pool child that has died or reached its hard time limit."""
        if sender not in self._tasks:
            return
        # Celery does not always make the failed request the current one for this signal.
        is_current = sender.request.id == task_id
        request = sender.request if is_current else Context(id=task_id, args=args, kwargs=kwargs)
        if isinstance(exception, WorkerLostError):
            self._later(_delete, sender, request)
        elif isinstance(exception, TimeLimitExceeded) and not _is_requeued_at_time_limit(sender):
            self._later(_let_lapse, sender, request)

    def _after_shutdown(self, **_: Any) -> None:
        self._thread.end_when_idle()

    def _later(self, action: Callable[[Any, Context], None], task: Any, request: Context) -> None:
        if task in self._tasks:
            self._calls.add(partial(_try, action, task, request))


def _active_requests() -> list[Any]:
    while True:
        with suppress(RuntimeError):  # Celery's loop has changed the set during the copy.
            return list(state.active_requests)


def _context_of(request: Any) -> Context:
    return Context(request.request_dict, args=request.args, kwargs=request.kwargs)


def _is_requeued_at_time_limit(task: Any) -> bool:
    acks = getattr(task, "acks_on_timeout", None)  # Only newer versions of Celery have it.
    return task.acks_late and not (task.acks_on_failure_or_timeout if acks is None else acks)


def _try(action: Callable[[Any, Context], None], task: Any, request: Context) -> None:
    try:
        action(task, request)
    except Exception as error:
        message = "%s[%s] has ended, and its key is left to expire, because of a %s"
        report.log(
            logging.WARNING, "drop_in_key", message, task.name, request.id, type(error).__name__
        )


def _run_script(script: str, task: Any, request: Context) -> None:
    if task.singleton_keeps_key_during_run() and (client := task.singleton_client()):
        key, seconds = task.singleton_key_of_request(request), task.singleton_lease_seconds
        run_on_own_key(client, script, key, text_of(request.id), seconds)


def _extend(task: Any, request: Context) -> None:
    _run_script(EXTEND, task, request)


def _delete_own(task: Any, request: Context) -> None:
    """For a message that never started. It may be a duplicate, whose key is another job's."""
    task.singleton_delete_own_key(task.singleton_key_of_request(request), request.id)


def _delete(task: Any, request: Context) -> None:
    """For a body that has certainly stopped."""
    if task.singleton_keeps_key_during_run():
        key = task.singleton_key_of_request(request)
        if not is_of_another_call(task.singleton_owner_of(key), text_of(request.id)):
            task.singleton_delete_key(key)


def _let_lapse(task: Any, request: Context) -> None:
    """For a body that was sent a signal, and may survive it and go on renewing. Only a key that
    was not shortened at the start has more than a lease left."""
    if task.singleton_returns_after_crash:
        _run_script(EXPIRE, task, request)


of_this_process = threads.per_process(MainProcess)
