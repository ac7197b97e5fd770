"""A process that has never met this Redis cannot tell an emptied one from a new one.

It is still not granted a lock that is held. The leases here are so long that no holder renews one
during a test: it has to notice in some other way.
"""

import json
import time

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.locking.lock_request import LockRequest
from tests.support import TIMEOUT, journal, wait_until
from tests.support.apps import app_from_environment
from tests.support.brokers import on_brokers
from tests.support.lines import LONG_TTL
from tests.support.programs import run_caller

pytestmark = [
    pytest.mark.leaves_keys,
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL),
    pytest.mark.worker(concurrency=1),
]

#: Longer than an empty server grants nothing by itself, in seconds.
PAST_THE_PAUSE = 5


@shared_task(base=SingletonTask, bind=True, locks=["ledger"], ignore_result=True)
def post(self, label):
    journal.work(label, gate="go")
    journal.work("afterwards", held=self.lease.held)


def start_holder(celery_setup):
    """By ``send_task``, so that this process stays a newcomer to the locks."""
    celery_setup.app.send_task(post.name, ["holder"], ignore_result=True)
    journal.wait_started("holder")


def assert_a_first_hold_is_refused(celery_setup):
    with pytest.raises(LockUnavailable), hold("ledger", wait=PAST_THE_PAUSE):
        pass

    journal.open("go")
    assert journal.wait_ended("afterwards")[0].details == {"held": True}
    assert [run.error for run in journal.runs("holder")] == [None]
    assert celery_setup.worker.alive


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_first_hold_after_the_restart_of_a_redis_that_is_also_the_broker(
    celery_setup, redis_server
):
    start_holder(celery_setup)
    redis_server.restart()

    assert_a_first_hold_is_refused(celery_setup)


@on_brokers("redis")
def test_a_first_hold_after_a_flush_while_the_broker_is_down(celery_setup, broker, lock_server):
    start_holder(celery_setup)
    broker.proxy.refuse()
    celery_setup.wait_for_log("Connection to broker lost")
    lock_server.client.flushall()

    assert_a_first_hold_is_refused(celery_setup)


def test_a_first_hold_after_a_failover_that_breaks_no_connection(
    celery_setup, lock_server, start_redis
):
    """As behind a proxy: the same connections lead to another history, on a server long up."""
    empty, client = start_redis("--repl-diskless-sync-delay", 0), lock_server.client
    start_holder(celery_setup)
    client.replicaof(empty.host, empty.port)
    wait_until(lambda: client.info("replication")["master_link_status"] == "up", "the sync")
    client.replicaof("NO", "ONE")

    assert_a_first_hold_is_refused(celery_setup)


@pytest.mark.worker(count=0)
def test_a_new_worker_is_not_granted_the_lock_of_a_web_process(celery_setup, lock_server):
    with hold("ledger") as lease:
        post.delay("rival")
        lock_server.client.flushall()
        celery_setup.start_worker()
        time.sleep(PAST_THE_PAUSE)

        assert journal.runs() == []
        assert lease.held


@pytest.mark.worker(count=0)
def test_a_first_install_pauses_once_and_for_less_than_a_lease(celery_setup, lock_server):
    lock_server.client.flushall()

    started = time.monotonic()
    with hold("ledger", wait=0) as lease:  # The pause is not counted as waiting.
        assert lease.held
    assert 2.9 < time.monotonic() - started < TIMEOUT
    assert run_caller(celery_setup, __name__) == {"held": True}


def test_a_hold_that_reads_of_the_pause_only_after_its_end_asks_again(
    app, lock_server, monkeypatch
):
    lock_server.client.flushall()
    reason = LockRequest._reason

    def late(request, verdict):
        time.sleep(verdict.lasts / 1000 + 0.05)
        return reason(request, verdict)

    monkeypatch.setattr(LockRequest, "_reason", late)
    with hold("ledger", wait=0) as lease:
        assert lease.held


if __name__ == "__main__":
    with hold("ledger", wait=0, app=app_from_environment()) as first_lease:
        print(json.dumps({"held": first_lease.held}))
