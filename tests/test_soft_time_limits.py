"""A soft time limit is meant for a body, but it can fire before one starts or after it ends."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from harness import Proxy
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import library_keys
from tests.support.lines import LONG_TTL

pytestmark = pytest.mark.worker(concurrency=1)


class RecordsItsRelease(SingletonTask):
    def after_return(self, *args):
        with journal.record("release"):
            super().after_return(*args)


# With no result to show, it asks nothing of Redis between its body and its release.
@shared_task(base=RecordsItsRelease, ignore_result=True, soft_time_limit=3)
def unwatched():
    journal.work(gate="go")


# A job that keeps its slot tries again each second, so this is halfway between two tries.
@shared_task(base=SingletonTask, soft_time_limit=1.5)
def job():
    journal.work()
    return "done"


@pytest.mark.settings(singleton_lock_ttl=LONG_TTL, singleton_lock_options={"socket_timeout": 20})
def test_a_lock_is_freed_though_a_soft_time_limit_interrupts_its_release(
    celery_setup, lock_proxy, lock_store
):
    unwatched.delay()
    journal.wait_started()
    lock_proxy.blackhole()
    journal.open("go")
    journal.wait_ended("release")
    assert [run.error for run in journal.runs()] == [None, "SoftTimeLimitExceeded"]
    assert library_keys(lock_store.client)

    lock_proxy.cut()  # or the interrupted release would arrive late
    lock_proxy.heal()

    wait_until(lambda: not library_keys(lock_store.client), "the release")


@pytest.mark.worker(count=0)
def test_a_soft_time_limit_does_not_fail_a_job_that_waits_in_its_slot(
    celery_setup, lock_proxy, redis_server
):
    with Proxy(redis_server.port) as broker_proxy:
        # Only publishing fails, and at once. Time limits wait while a worker cannot consume.
        celery_setup.start_worker(
            settings={
                "broker_write_url": broker_proxy.url,
                "broker_transport_options": {"max_retries": 0},
                "task_publish_retry": False,
            }
        )
        broker_proxy.refuse()
        lock_proxy.refuse()
        result = job.delay()
        celery_setup.wait_for_log("Soft time limit (1.5s) exceeded")
        tries = celery_setup.logs().count("cannot be put off")
        wait_until(
            lambda: celery_setup.logs().count("cannot be put off") > tries or result.ready(),
            "the job to try again or end",
        )
        assert journal.runs() == []

        lock_proxy.heal()

        assert result.get(TIMEOUT) == "done"
        assert len(journal.runs()) == 1
