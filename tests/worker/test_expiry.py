"""``expires`` limits when a job may start. It has no hold on a job that had started in time."""

import time

import pytest
from celery import shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import JobLost, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_in_line

EXPIRES = 5


@shared_task(base=SingletonTask, locks=["account:{account}"])
def sync(account, page=0):
    journal.work(account, gate="go")
    return "done"


@pytest.mark.core
@pytest.mark.leaves_keys
@pytest.mark.worker(concurrency=2)
# A call joins a running job only within half a lease of its last heartbeat.
@pytest.mark.settings(singleton_lock_ttl=EXPIRES)
def test_a_killed_workers_jobs_expire_only_if_they_had_not_started(celery_setup):
    shared, alone = (sync.apply_async([name], expires=EXPIRES) for name in ("shared", "alone"))
    journal.wait_started(count=2)
    joined, waiter = sync.delay("shared"), sync.apply_async(["shared", 1], expires=EXPIRES)
    expired_at = time.monotonic() + EXPIRES
    assert joined.joined
    wait_in_line(celery_setup, waiter)

    celery_setup.worker.kill()
    time.sleep(max(expired_at - time.monotonic(), 0))
    journal.open("go")
    celery_setup.start_worker()

    assert shared.get(TIMEOUT) == joined.get(TIMEOUT) == "done"
    with pytest.raises(JobLost):
        alone.get(TIMEOUT)
    with pytest.raises(TaskRevokedError, match="expired"):
        waiter.get(TIMEOUT)
    assert [len(journal.runs(name)) for name in ("shared", "alone")] == [2, 1]
