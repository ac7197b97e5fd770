"""Locking in your own tests, with no server: the same scripts run in fakeredis.

Add ``pytest_plugins = ["celery_singleton_lock.testing"]`` to the top ``conftest.py``, and ask for
the ``singleton_locks`` fixture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

import fakeredis
import pytest
from celery import uuid

from .config import locks
from .config.settings import DEFAULT_TTL, Settings
from .errors import LockUnavailable
from .locking.lease import Grant
from .store import Holder, Message, Store, keys, random_name, stand_ins
from .store.verdicts import Granted, Verdict, Wait
from .task import SingletonTask

__all__ = ["SingletonLocks", "singleton_locks"]

#: The epoch of a server that was first used long ago, and so grants locks at once.
_OLD_EPOCH = "1 fresh ttl "


class _FakeStore(Store):
    def __init__(self) -> None:
        client = fakeredis.FakeRedis(server=fakeredis.FakeServer())
        options = {"connection_pool": client.connection_pool}
        super().__init__(Settings("redis://fakeredis", "", options, "{test}:1:", DEFAULT_TTL))
        client.hset(self.server.key(keys.EPOCH), "id", _OLD_EPOCH)
        self.pretended: list[Holder] = []

    def usual_wait(self, holder: Holder) -> float:
        """A test should not sit out a lease behind a holder that it has made up."""
        taken = {record for other in self.pretended for record in other.records}
        return 0 if taken.intersection(holder.records) else super().usual_wait(holder)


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
        own, task_id, name = task.singleton_options, uuid(), random_name()
        job = own.job_of_call(args, kwargs)
        message = Message(own.name, own.policy, own.ttl, name, task_id, job.identity, stores=True)
        message.gen = name if own.policy.merges else None
        needs = [locks.Need(message.job, task=own.name), *job.locks]
        holder = Holder(random_name(), needs, DEFAULT_TTL, own.name, task_id)
        finish = partial(Store.finish, holder=holder, message=message, outcome="void")
        with self._pretend(holder, self._store.deliver(holder, message), task, finish):
            yield task_id

    @contextmanager
    def held(self, *names: str | locks.Lock) -> Iterator[None]:
        """Pretends that another process holds these locks."""
        holder = Holder(random_name(), locks.named(names), DEFAULT_TTL)
        with self._pretend(holder, self._store.acquire(holder)):
            yield

    @contextmanager
    def _pretend(
        self, holder: Holder, verdict: Verdict, task: Any = None, let_go: Any = None
    ) -> Iterator[None]:
        if not isinstance(verdict, Granted):
            closed = verdict.lock - 1 if isinstance(verdict, Wait) else 0
            raise LockUnavailable(f"{holder.needs[closed].label} is already taken")
        grant = Grant(self._store, holder, verdict, monotonic(), task=task)
        self._store.pretended.append(holder)
        try:
            yield
        finally:
            self._store.pretended.remove(holder)
            grant.release(let_go)


@pytest.fixture
def singleton_locks() -> Iterator[SingletonLocks]:
    """Turns locking on for one test, also under ``task_always_eager``."""
    with SingletonLocks() as switched_on:
        yield switched_on
