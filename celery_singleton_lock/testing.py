"""Locking in your own tests, with no server: the same scripts run in fakeredis.

Add ``pytest_plugins = ["celery_singleton_lock.testing"]`` to the top ``conftest.py``, and ask for
the ``singleton_locks`` fixture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import fakeredis
import pytest
from celery import uuid

from .config import locks
from .config.settings import DEFAULT_TTL, Settings
from .errors import LockUnavailable
from .locking.lease import Grant
from .merging.envelope import Envelope, random_name
from .store import Bid, Store, stand_ins
from .task import SingletonTask

__all__ = ["SingletonLocks", "singleton_locks"]


class _FakeStore(Store):
    def __init__(self) -> None:
        pool = fakeredis.FakeRedis(server=fakeredis.FakeServer()).connection_pool
        options = {"connection_pool": pool}
        super().__init__(Settings("redis://fakeredis", "", options, "{test}:1:", DEFAULT_TTL))
        self.pretended: list[Bid] = []

    def usual_wait(self, bid: Bid) -> float:
        """A test should not sit out a lease behind a holder that it has made up."""
        taken = {need.record for other in self.pretended for need in other.needs}
        return 0 if any(need.record in taken for need in bid.needs) else super().usual_wait(bid)


class SingletonLocks:
    """While entered, every app locks in one empty, in-memory Redis."""

    def __enter__(self) -> SingletonLocks:
        self._store = _FakeStore()
        stand_ins.append(self._store)
        return self

    def __exit__(self, *_: object) -> None:
        stand_ins.remove(self._store)

    @contextmanager
    def running(self, task: SingletonTask, /, *args: Any, **kwargs: Any) -> Iterator[str]:
        """Pretends that a worker runs this job, with its locks. Gives the job's task id."""
        options, task_id, name = task.singleton_options, uuid(), random_name()
        job = options.job_of_call(args, kwargs)
        call = options.call(Envelope(task_id, name, job.identity, gen=name))
        call.stored = True
        needs = [locks.Need(call.record), *job.locks]
        with self._pretend(Bid(random_name(), needs, DEFAULT_TTL, task, task_id, call=call)):
            yield task_id

    @contextmanager
    def held(self, *names: str | locks.Lock) -> Iterator[None]:
        """Pretends that another process holds these locks."""
        with self._pretend(Bid(random_name(), locks.named(names), DEFAULT_TTL)):
            yield

    @contextmanager
    def _pretend(self, bid: Bid) -> Iterator[None]:
        asked_at, verdict = monotonic(), self._store.acquire(bid)
        if verdict.kind != "run":
            raise LockUnavailable(f"{bid.needs[verdict.lock - 1].label} is already taken")
        grant = Grant(self._store, bid, verdict, asked_at)
        self._store.pretended.append(bid)
        try:
            yield
        finally:
            self._store.pretended.remove(bid)
            grant.release()


@pytest.fixture
def singleton_locks() -> Iterator[SingletonLocks]:
    """Turns locking on for one test, also under ``task_always_eager``."""
    with SingletonLocks() as switched_on:
        yield switched_on
