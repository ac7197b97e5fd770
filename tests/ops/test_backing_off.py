"""A body pauses its own lock after a 429, and no job that needs the lock starts during the ban."""

import time

import pytest
from celery import Celery, shared_task

from celery_singleton_lock import Lock, LockUnavailable, SingletonTask, control, hold
from celery_singleton_lock.testing import SingletonLocks
from tests.support import TIMEOUT, journal, wait_until
from tests.support.stories import values


@shared_task(base=SingletonTask, bind=True, locks=[Lock("customer:{customer}", limit=2)])
def call_api(self, customer, page):
    journal.work(f"{customer}/{page}", gate="answer" if page == "banned" else None)
    if page == "banned" and not self.request.retries:
        control.pause(f"customer:{customer}", "3600")
        self.lease.check()
        raise self.retry(countdown=0)


@shared_task(base=SingletonTask, bind=True, spans_workflow=True, max_hold=60, locks=["customer:7"])
def import_all(self):
    return self.replace(call_api.si(7, "banned") | call_api.si(8, "later").set(countdown=600))


def states(lock):
    return [entry.cause or entry.state for entry in control.status(Lock(lock)).locks[lock]]


@pytest.mark.worker(concurrency=1)
def test_nothing_of_that_customer_starts_during_the_ban(celery_setup):
    results = [call_api.delay(7, "banned")]
    journal.wait_started()
    results.append(call_api.delay(7, "reserved"))
    wait_until(lambda: sorted(states("customer:7")) == ["reserved", "running"], timeout=TIMEOUT)
    journal.open("answer")
    wait_until(lambda: states("customer:7") == ["pause"] * 2, timeout=TIMEOUT)
    celery_setup.launcher.start_worker()
    results += [call_api.delay(7, page) for page in range(4)]
    wait_until(lambda: states("customer:7") == ["pause"] * 6, timeout=TIMEOUT)
    call_api.delay(8, "other").get(TIMEOUT)
    assert [run.label for run in journal.runs()] == ["7/banned", "8/other"]

    assert control.resume("customer:7")
    values(results)
    assert len(journal.runs()) == 8


@pytest.fixture
def in_memory(tmp_path):
    with SingletonLocks() as locks:
        nowhere = f"redis+socket://{tmp_path}/none.sock"
        locks.app = Celery("users", broker=nowhere, backend=nowhere)
        journal.open("answer")
        yield locks


@pytest.mark.parametrize("target", ["customer:7", call_api], ids=["a lock", "a task"])
def test_under_the_test_helpers_a_pause_ends_on_their_clock(in_memory, target):
    in_memory.queue_calls(in_memory.app)
    control.pause(target, 30)
    control.pause(target, 60)
    call_api.delay(7, 1)
    in_memory.advance(59.999)
    assert journal.runs() == []
    in_memory.advance(0.001)
    assert len(journal.runs()) == 1


@pytest.mark.parametrize(
    "call", [call_api.si(7, "banned"), import_all.si()], ids=["a job", "a spanned workflow's step"]
)
def test_a_retry_waits_until_the_ban_is_over(in_memory, call):
    in_memory.queue_calls(in_memory.app)
    in_memory.app.signature(dict(call)).delay()
    in_memory.advance(5)
    assert [run.retries for run in journal.runs()] == [0]
    control.resume("customer:7")
    in_memory.advance(1)
    assert [run.retries for run in journal.runs()] == [0, 1]


@pytest.mark.parametrize(("is_clock_stopped", "seconds"), [(True, 5), (False, 3600), (False, None)])
def test_the_test_helpers_do_not_wait_for_a_pause_in_vain(in_memory, is_clock_stopped, seconds):
    if is_clock_stopped:
        in_memory.queue_calls(in_memory.app)
    control.pause("customer:7", seconds)
    began = time.monotonic()
    with pytest.raises(LockUnavailable, match="is paused"), hold("customer:7"):
        pass
    assert time.monotonic() - began < 30  # The usual wait is 36 s.
