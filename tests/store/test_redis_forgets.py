"""When Redis loses its keys, the running job keeps going and no other starts beside it."""

import time
from functools import partial

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from harness import RedisCluster, SentinelGroup
from tests.support import TIMEOUT, journal, need, wait_until
from tests.support.leaks import check_for_leaks, library_keys

#: Long enough for a restart or a failover on a busy machine.
LEASE = 5

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LEASE), pytest.mark.worker(concurrency=2)]


@shared_task(base=SingletonTask, locks=["ledger"])
def post(name, gate=None):
    journal.work(name, gate=gate)
    return name


@shared_task(base=SingletonTask)
def job():
    journal.work(gate="go")
    return "done"


def start_holder():
    holder = post.delay("holder", gate="go")
    journal.wait_started()
    return holder


def what_workers_say_of_forgetting(celery_setup):
    return " ".join(record.message for record in celery_setup.records("forgot"))


def assert_it_goes_on_alone(holder):
    """Sends a rival, and keeps the holder running until the grace period has passed."""
    rival = post.delay("rival")
    time.sleep(LEASE + 2)
    assert [(run.label, run.error) for run in journal.runs()] == [("holder", None)]

    journal.open("go")
    assert (holder.get(TIMEOUT), rival.get(TIMEOUT)) == ("holder", "rival")
    first, second = journal.runs()
    assert first.end < second.start
    assert first.fence < second.fence


@pytest.mark.core
def test_a_holder_outlives_flushdb(celery_setup, lock_server):
    holder = start_holder()
    lock_server.client.flushdb()

    assert_it_goes_on_alone(holder)
    assert "flushed" in what_workers_say_of_forgetting(celery_setup)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_holder_outlives_a_restart_without_persistence(celery_setup, lock_server):
    holder = start_holder()
    lock_server.restart()

    assert_it_goes_on_alone(holder)
    assert "restarted or failed over" in what_workers_say_of_forgetting(celery_setup)


def test_a_holder_outlives_the_restart_of_a_redis_that_is_also_the_broker(
    celery_setup, redis_server
):
    job.apply_async(ignore_result=True)
    journal.wait_started()
    redis_server.restart()
    job.apply_async(ignore_result=True)
    time.sleep(LEASE + 2)
    assert len(journal.runs()) == len(journal.running()) == 1

    journal.open("go")
    assert journal.wait_ended()[0].error is None


def test_waiters_keep_their_order_through_a_restart(celery_setup, lock_server):
    start_holder()
    waiters = [post.delay(number) for number in range(10)]
    celery_setup.wait_for_record("waiting", count=10)
    lock_server.restart()
    journal.open("go")

    assert [waiter.get(TIMEOUT) for waiter in waiters] == list(range(10))
    assert [run.label for run in journal.runs()] == ["holder", *range(10)]
    assert journal.max_overlap() == 1


@pytest.mark.first_install
def test_a_flush_has_a_grace_period(app, redis_server):
    with hold("ledger", wait=0):
        pass
    redis_server.client.flushdb()

    with pytest.raises(LockUnavailable, match="forgot"), hold("ledger", wait=0):
        pass
    with hold("ledger", wait=TIMEOUT) as lease:
        assert lease.held


@pytest.fixture
def group(celery_setup):
    need("redis-server", "valkey-server")
    with SentinelGroup() as group:
        celery_setup.configure(
            singleton_lock_url=group.url, singleton_lock_options={"master_name": group.NAME}
        )
        celery_setup.start_worker()
        wait_until(group.replica.client.keys, "the epoch to be replicated")
        yield group


@pytest.mark.worker(count=0)
def test_a_holder_outlives_a_sentinel_failover_that_loses_its_lock(celery_setup, group):
    group.replication.refuse()
    holder = start_holder()
    assert library_keys(group.master.client)
    assert not library_keys(group.replica.client)

    time.sleep(LEASE / 2)  # by when the heartbeat has a connection to the old master
    group.fail_over()  # The old master still answers, and takes writes.
    wait_until(lambda: library_keys(group.replica.client), "the holder to move", timeout=LEASE)

    assert_it_goes_on_alone(holder)
    assert "restarted or failed over" in what_workers_say_of_forgetting(celery_setup)
    check_for_leaks([group.replica.client])


@pytest.mark.worker(count=0)
def test_a_holder_outlives_a_sentinel_failover_that_brings_back_an_earlier_one(group):
    with hold("ledger", ttl=100) as lease:
        # The lock's key is there before its permit, since hold() has waited in its line.
        permits = partial(group.replica.client.hvals, "{singleton}:1:lock:ledger")
        wait_until(lambda: str(lease.fence) in str(permits()), "the permit to be replicated")
        group.replication.refuse()
    holder = start_holder()

    group.master.stop()
    group.fail_over()

    assert_it_goes_on_alone(holder)
    check_for_leaks([group.replica.client])


@pytest.mark.worker(count=0)
def test_a_holder_outlives_a_cluster_failover(celery_setup):
    need("redis-server", "valkey-server")
    with RedisCluster() as cluster:
        master = cluster.owner("{singleton}")
        replica = cluster.add_replica(master)
        celery_setup.configure(singleton_lock_url=f"redis+cluster://{master.host}:{master.port}")
        celery_setup.start_worker()
        holder = start_holder()

        master.stop()  # the only node that the URL names
        cluster.promote(replica)

        assert_it_goes_on_alone(holder)
        wait_until(lambda: not library_keys(replica.client), "the release")
