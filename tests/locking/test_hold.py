"""``hold()`` takes the tasks' locks in any process, and locks are re-entrant."""

import asyncio
import contextvars
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task

from celery_singleton_lock import Lock, LockLost, LockUnavailable, SingletonTask, hold
from tests.support import POOLS, TIMEOUT, TTL, journal, long_lease, wait_until
from tests.support.lines import in_line, tickets, wait_for_tickets
from tests.support.records import logged

pytestmark = long_lease


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["account:{account}"])
def charge(account, gate=None):
    journal.work("task", gate=gate)
    return account


@shared_task(base=SingletonTask, locks=["account:{account}"])
def settle(account):
    with hold(f"account:{account}", wait=0):
        charge(account)
    journal.work("settled", gate="go")


@shared_task
def try_to_hold(name):
    return is_free(name)


def is_free(*locks):
    try:
        with hold(*locks, wait=0):
            return True
    except LockUnavailable:
        return False


def is_free_for_others(*locks):
    with ThreadPoolExecutor() as threads:
        return threads.submit(is_free, *locks).result()


def work_under(lock, label):
    with hold(lock, wait=TIMEOUT) as lease:
        journal.work(label, lease=lease)


@pytest.mark.core
def test_a_hold_and_tasks_exclude_each_other_and_share_one_line(celery_setup, redis_server):
    charge.delay(7, gate="go")
    journal.wait_started()
    in_line(celery_setup, charge.delay(7))
    with ThreadPoolExecutor() as threads:
        held = threads.submit(work_under, "account:7", "hold")
        wait_for_tickets(redis_server.client, 2)
        last = in_line(celery_setup, charge.delay(7))
        journal.open("go")
        held.result()
    last.get(TIMEOUT)

    assert [run.label for run in journal.runs()] == ["task", "task", "hold", "task"]
    assert journal.max_overlap() == 1
    assert all(a.fence < b.fence for a, b in itertools.pairwise(journal.runs()))


def test_a_hold_outlasts_its_lease(app):
    with hold("account:7", ttl=TTL) as lease, ThreadPoolExecutor() as threads:
        rival = threads.submit(hold("account:7", wait=1.5 * TTL).__enter__)
        assert isinstance(rival.exception(), LockUnavailable)
        assert lease.held


def test_holds_that_wait_are_woken_in_order(app, redis_server):
    with ThreadPoolExecutor(8) as threads, hold("account:7"):
        for n in range(8):
            threads.submit(work_under, "account:7", n)
            wait_for_tickets(redis_server.client, n + 1)

    runs = journal.runs()
    assert [run.label for run in runs] == list(range(8))
    # With no wake-up, each would wait for its own next look, which comes once a second.
    assert statistics.median(b.start - a.end for a, b in itertools.pairwise(runs)) < 0.4


def test_a_hold_whose_wake_up_is_lost_still_gets_the_lock(app, lock_server):
    with ThreadPoolExecutor() as threads, hold("account:7"):
        waiter = threads.submit(work_under, "account:7", "waiter")
        wait_for_tickets(lock_server.client, 1)
        lock_server.client.execute_command("ACL", "SETUSER", "default", "resetchannels")

    waiter.result()
    assert len(journal.ended("waiter")) == 1


def test_after_its_wait_a_hold_raises_and_keeps_nothing(app, redis_server):
    with hold("b"), ThreadPoolExecutor() as threads:
        asked_at = time.monotonic()
        error = threads.submit(hold("a", "b", wait=0.3).__enter__).exception()

        assert time.monotonic() - asked_at >= 0.3
        assert isinstance(error, LockUnavailable)
        assert "its lock number 2 is taken" in str(error)
        assert tickets(redis_server.client) == 0
        assert is_free_for_others("a")


def test_a_literal_name_stays_out_of_the_log_and_the_error(app, caplog):
    caplog.set_level("DEBUG", "celery_singleton_lock")

    with ThreadPoolExecutor() as threads, hold("mail:secret"):
        error = threads.submit(hold("mail:secret", wait=0).__enter__).exception()
        threads.submit(work_under, "mail:secret", "waiter")
        wait_until(lambda: logged(caplog, "waiting"), "the hold to wait")

    assert "its lock is taken" in str(error)
    assert any("its lock" in record.message for record in logged(caplog, "waiting", task_name=None))
    assert "secret" not in caplog.text + str(error)


@pytest.mark.settings(singleton_lock_ttl=0.5)  # it keeps trying to release for one lease
def test_without_redis_a_hold_raises_after_its_wait(app, lock_proxy):
    lock_proxy.refuse()

    with pytest.raises(LockUnavailable, match="Redis cannot be used"), hold("a", wait=0.3):
        pytest.fail("the block ran without its lock")


def test_an_exception_in_the_block_releases_the_lock_and_ends_the_lease(app):
    with pytest.raises(ZeroDivisionError), hold("a") as lease:
        _ = 1 / 0

    assert is_free_for_others("a")
    assert not lease.held
    with pytest.raises(LockLost):
        lease.check()


def test_a_hold_takes_limits_and_shared_locks(app):
    with hold(Lock("api", limit=2), Lock("catalog", shared=True)):
        assert is_free_for_others(Lock("api", limit=2), Lock("catalog", shared=True))
        assert not is_free_for_others("api")
        assert not is_free_for_others("catalog")


@pytest.mark.core
def test_a_hold_is_re_entrant_and_only_the_outermost_releases(app):
    with hold("a") as outer:
        with hold("a", wait=0) as inner:
            assert (inner.held, inner.fence) == (True, outer.fence)
        with hold("a", "b", wait=0):
            assert not is_free_for_others("b")

        assert is_free_for_others("b")
        assert not is_free_for_others("a")
    assert is_free_for_others("a")


def test_a_thread_that_copies_the_context_does_not_inherit_the_lock(app):
    with hold("a"), ThreadPoolExecutor() as threads:
        assert not threads.submit(contextvars.copy_context().run, is_free, "a").result()


def test_a_writer_may_read_but_a_reader_that_asks_to_write_is_refused_at_once(app):
    with hold("catalog"):
        assert is_free(Lock("catalog", shared=True))

    with hold(Lock("catalog", shared=True)), pytest.raises(LockUnavailable, match="itself"):
        hold("catalog").__enter__()


def test_one_hold_object_can_serve_several_threads(app):
    readers = hold(Lock("catalog", shared=True))

    def read(name):
        with readers as lease:
            journal.work(name, gate=name)
            return lease.held

    with ThreadPoolExecutor() as threads:
        first = threads.submit(read, "first")
        journal.wait_started()
        second = threads.submit(read, "second")
        journal.wait_started(count=2)
        journal.open("first")
        first.result()
        journal.open("second")

        assert second.result(), "the first thread released the second thread's permit"


@pytest.mark.worker(concurrency=2)
@pytest.mark.parametrize("pool", [pool for pool in POOLS if pool != "solo"])
def test_a_body_enters_its_own_lock_again_and_its_neighbour_in_the_pool_cannot(celery_setup):
    result = settle.delay(7)
    journal.wait_started("settled")

    assert try_to_hold.delay("account:7").get(TIMEOUT) is False
    journal.open("go")
    result.get(TIMEOUT)
    assert [run.label for run in journal.runs()] == ["task", "settled"]


@shared_task(base=SingletonTask)
def hold_later(account):
    journal.work("outer", gate="go")
    work_under(f"account:{account}", "inner")


@pytest.mark.worker(concurrency=1)
def test_a_running_job_takes_a_lock_that_is_reserved_for_the_job_behind_it(celery_setup):
    outer = hold_later.delay(7)
    journal.wait_started("outer")
    behind = [charge.delay(7), in_line(celery_setup, charge.delay(7))]
    journal.open("go")

    outer.get(TIMEOUT)
    assert [result.get(TIMEOUT) for result in behind] == [7, 7]
    assert [run.label for run in journal.runs()] == ["outer", "inner", "task", "task"]


def test_a_hold_that_was_left_in_another_thread_can_be_taken_again(app):
    held = hold("a", app=app)
    context = contextvars.copy_context()
    first = context.run(held.__enter__)
    with ThreadPoolExecutor() as threads:
        threads.submit(held.__exit__, None, None, None).result()

    def again():
        with hold("a", wait=0, app=app) as lease:
            return lease.held, lease.fence > first.fence

    assert context.run(again) == (True, True)


def test_a_coroutine_does_not_block_the_loop_waiting_for_its_neighbour(app):
    async def work(*names):
        with hold(*names, wait=TIMEOUT, app=app):
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(work("a"), work("b", "a"))

    with pytest.raises(LockUnavailable, match="another coroutine"):
        asyncio.run(both())
