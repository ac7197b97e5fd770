"""Locking in your own tests, with no server: the same scripts run in fakeredis.

Add ``pytest_plugins = ["celery_singleton_lock.testing"]`` to the top ``conftest.py``, and ask for
the ``singleton_locks`` fixture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any

import pytest
from celery import Celery, uuid

from ..config import locks, values
from ..errors import LockUnavailable
from ..locking.lease import Grant
from ..store import Holder, Message, Store, fake_stores, random_name
from ..store.verdicts import Granted, Verdict, Wait
from ..task import SingletonTask
from .fake_store import FakeStore
from .fake_worker import FakeWorker

__all__ = ["SingletonLocks", "singleton_locks"]

#: The lease of a pretended holder. It is long so that ``advance()`` does not have to move the clock
#: in small steps to renew it.
_A_YEAR = 365 * 86400


class SingletonLocks:
    """While entered, every app locks in one empty, in-memory Redis."""

    def __enter__(self) -> SingletonLocks:
        self._store = FakeStore()
        self._worker: FakeWorker | None = None
        self._undo = ExitStack()
        fake_stores.append(self._store)
        return self

    def __exit__(self, *_: object) -> None:
        fake_stores.remove(self._store)
        self._undo.close()

    def queue_calls(self, app: Celery) -> None:
        """Stops the clock. From now on the app's calls wait in memory for ``advance()``."""
        if self._worker:
            raise RuntimeError("queue_calls() was called already, and serves one app")
        self._worker = FakeWorker(app, self._store)
        self._undo.enter_context(self._worker.serving())

    def advance(self, seconds: float | timedelta = 0) -> None:
        """Moves the clock. On the way, each call runs once it is due and has its locks."""
        if not self._worker:
            raise RuntimeError("call queue_calls(app) first, before the calls that are to wait")
        self._worker.advance(values.seconds("advance()", seconds))

    @contextmanager
    def running(self, task: SingletonTask, /, *args: Any, **kwargs: Any) -> Iterator[str]:
        """Pretends that a worker runs this job, with its locks. Gives the job's task id."""
        own, task_id, name = task.singleton_options, uuid(), random_name()
        job = own.job_of_call(args, kwargs)
        message = Message(
            own.name, own.policy, own.ttl, name, task_id, job.identity, stores_result=True
        )
        message.run_name = name if own.policy.merges else None
        permit_specs = [locks.PermitSpec(message.job, task=own.name), *job.locks]
        holder = Holder(random_name(), permit_specs, _A_YEAR, own.name, task_id)
        finish = partial(Store.finish, holder=holder, message=message, outcome="discarded")
        with self._pretend(holder, self._store.deliver(holder, message), task, finish):
            yield task_id

    @contextmanager
    def held(self, *names: str | locks.Lock) -> Iterator[None]:
        """Pretends that another process holds these locks."""
        holder = Holder(random_name(), locks.named(names), _A_YEAR)
        with self._pretend(holder, self._store.acquire(holder)):
            yield

    @contextmanager
    def _pretend(
        self, holder: Holder, verdict: Verdict, task: Any = None, release_call: Any = None
    ) -> Iterator[None]:
        """Keeps the permits that ``verdict`` has granted for the block, or raises if it has not.
        The last argument, if given, is called with the store in place of the plain release.
        """
        if not isinstance(verdict, Granted):
            closed = verdict.lock - 1 if isinstance(verdict, Wait) else 0
            raise LockUnavailable(f"{holder.permit_specs[closed].label} is already taken")
        grant = Grant(self._store, holder, verdict, monotonic(), task=task)
        self._store.pretended.append(holder)
        try:
            yield
        finally:
            self._store.pretended.remove(holder)
            grant.release(release_call)


@pytest.fixture
def singleton_locks() -> Iterator[SingletonLocks]:
    """Turns locking on for one test, also under ``task_always_eager``."""
    with SingletonLocks() as switched_on:
        yield switched_on
