"""On a Sentinel broker, a worker's messages go back to the master that Sentinel names."""

import signal

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from harness import SentinelGroup
from tests.support import TIMEOUT, journal, need, wait_until


@shared_task(base=SingletonTask, locks=["one"])
def job(number):
    journal.work(gate="go")
    return number


@pytest.fixture
def sentinels():
    need("redis-server")
    with SentinelGroup() as group:
        yield group


@pytest.fixture
def extra_settings(sentinels, redis_server):
    return {
        "broker_url": sentinels.url,
        "broker_transport_options": {"master_name": sentinels.NAME},
        "singleton_lock_url": redis_server.url,
    }


@pytest.mark.core
def test_waiting_jobs_outlast_a_warm_shutdown(celery_setup, sentinels):
    master = sentinels.master.client
    results = [job.delay(number) for number in range(10)]
    wait_until(lambda: master.hlen("unacked") == 10, timeout=10)

    celery_setup.worker.signal(signal.SIGTERM)
    wait_until(lambda: master.llen("celery") == 9)
    journal.open("go")
    celery_setup.start_worker()

    assert [result.get(timeout=TIMEOUT) for result in results] == list(range(10))
