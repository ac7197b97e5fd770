"""The helpers with which users test their own tasks, without a server."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from celery_singleton_lock import (
    DuplicateTask,
    Lock,
    LockUnavailable,
    ResultUnavailable,
    SingletonTask,
    hold,
)
from celery_singleton_lock.testing import SingletonLocks, singleton_locks  # noqa: F401

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("singleton_locks")]


@pytest.fixture
def pretend(request):
    return request.getfixturevalue("singleton_locks")


@pytest.fixture
def define():
    app = Celery("users", broker="memory://", set_as_current=False)
    app.conf.update(task_always_eager=True, task_eager_propagates=True)

    def echo(account):
        return account

    def define(body=echo, **options):
        return app.task(base=SingletonTask, name=f"t{len(app.tasks)}", shared=False, **options)(
            body
        )

    return define


def test_a_call_joins_a_job_that_is_pretended_to_run(pretend, define):
    task = define()
    with pretend.running(task, 7) as task_id:
        duplicate, other = task.delay(account=7), task.delay(8)
        assert (duplicate.joined, duplicate.id) == (True, task_id)
        assert (other.joined, other.get()) == (False, 8)
        with pytest.raises(ResultUnavailable, match="pretends"):
            duplicate.get()
    assert task.delay(7).get() == 7


def test_raise_names_the_pretended_job(pretend, define):
    task = define(on_duplicate="raise")
    with pretend.running(task, 7) as task_id, pytest.raises(DuplicateTask) as caught:
        task.delay(7)
    assert caught.value.task_id == task_id


def test_a_pretended_lock_refuses_calls_without_a_wait(pretend, define):
    task = define(locks=["account:{account}"], lock_ttl=3600)
    with pretend.held("account:7"):
        for call in (task, task.delay):
            with pytest.raises(LockUnavailable, match="account"):
                call(7)
        assert task(8) == 8
    assert task(7) == 7


def test_a_pretended_job_holds_its_named_locks(pretend, define):
    task = define(locks=[Lock("catalog", shared=True)])
    with pretend.running(task, 7):
        with hold(Lock("catalog", shared=True), app=task.app) as lease:
            assert lease.held
        with pytest.raises(LockUnavailable), hold("catalog", app=task.app):
            pass


def test_threads_really_take_turns(define):
    counter, start = [0], threading.Barrier(4)

    def add(account):
        before = counter[0]
        time.sleep(0.02)
        counter[0] = before + 1

    task = define(add)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (start.wait(), task(7)), range(4)))
    assert counter == [4]


def test_coroutines_really_take_turns(define):
    app, counter = define().app, [0]

    async def add():
        async with hold("a", app=app):
            before = counter[0]
            await asyncio.sleep(0.01)
            counter[0] = before + 1

    async def main():
        await asyncio.gather(*(add() for _ in range(4)))

    asyncio.run(main())
    assert counter == [4]


def test_each_use_starts_empty(pretend, define):
    task = define(locks=["a"])
    with pretend.held("a"), SingletonLocks():
        assert task(1) == 1


def test_the_fixture_loads_as_a_plugin(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["celery_singleton_lock.testing"]\n')
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        "from celery_singleton_lock import LockUnavailable, hold\n"
        "def test_it(singleton_locks):\n"
        "    with singleton_locks.held('a'), pytest.raises(LockUnavailable), hold('a'):\n"
        "        pass\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=False)
    assert done.returncode == 0
