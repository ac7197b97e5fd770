"""A worker that stops, stalls or loses its broker holds a lock for as long as the body runs."""

import ctypes
import time

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, TTL, journal, long_lease, short_lease
from tests.support.brokers import on_brokers
from tests.support.deliveries import is_alive, wait_in_line
from tests.support.leaks import library_keys
from tests.support.stories import begin_warm_shutdown

pytestmark = [long_lease, pytest.mark.worker(concurrency=2)]


def hang_the_first_time():
    earlier = journal.runs()
    alone = not any(run.end is None and is_alive(run.pid) for run in earlier)
    journal.work(gate=None if earlier else "go", alone=alone)
    return "done"


@shared_task(base=SingletonTask)
def job():
    return hang_the_first_time()


@shared_task(base=SingletonTask, acks_late=True)
def acks_late():
    return hang_the_first_time()


@shared_task(base=SingletonTask, on_duplicate="rerun")
def rerun():
    return hang_the_first_time()


@shared_task(base=SingletonTask, bind=True, on_duplicate="rerun", unique_on=[])
def stall(self, library=None):
    with journal.record():
        if library:  # A call through PyDLL keeps the GIL. One through CDLL only never yields.
            getattr(ctypes, library)(None).sleep(3 * TTL)
    return self.lease.held


def begin_to_drain(celery_setup, pool):
    """Sends SIGTERM once the main process has read its child's report of the job's start. Before
    that it would give the message back, and a copy would stay in the queue."""
    if pool == "prefork":
        celery_setup.worker.catch_up()
    begin_warm_shutdown(celery_setup.worker)


def assert_waits_for_the_body(celery_setup, first, second, lapsed_at):
    """The second job waits for the first, even past the time when a lease would have lapsed."""
    wait_in_line(celery_setup, second)
    time.sleep(max(lapsed_at - time.monotonic(), 0))
    journal.open("go")

    assert first.get(TIMEOUT) == second.get(TIMEOUT) == "done"
    assert journal.max_overlap() == 1


@pytest.mark.core
@pytest.mark.leaves_keys
@short_lease
def test_a_call_made_a_lease_after_the_worker_was_killed_runs_within_five_seconds(celery_setup):
    first = job.delay()
    journal.wait_started()
    celery_setup.worker.kill()
    lapsed_at = time.monotonic() + TTL
    celery_setup.start_worker()
    time.sleep(max(lapsed_at - time.monotonic(), 0))

    second = job.delay()

    assert second.get(5) == "done"
    assert [run.task_id for run in journal.runs()] == [first.id, second.id]


@pytest.mark.settings(singleton_lock_ttl=2 * TTL)
@pytest.mark.worker(count=2)
def test_a_call_made_once_a_killed_worker_has_missed_a_heartbeat_is_not_lost(celery_setup):
    job.delay()
    (run,) = journal.wait_started()
    next(worker for worker in celery_setup.workers if run.pid in worker.child_pids()).kill()
    time.sleep(1.1 * TTL)

    second = job.delay()

    assert not second.joined
    assert second.get(TIMEOUT) == "done"


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
@short_lease
def test_a_lock_is_held_through_a_warm_shutdown_until_the_body_ends(celery_setup, pool):
    first = rerun.delay()
    journal.wait_started()
    begin_to_drain(celery_setup, pool)
    lapsed_at = time.monotonic() + 1.5 * TTL
    celery_setup.start_worker(args=["--queues=spare"])

    second = rerun.apply_async(queue="spare")
    assert_waits_for_the_body(celery_setup, first, second, lapsed_at)


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_warm_shutdown_leaves_no_lock_behind(celery_setup, redis_server, pool):
    first = job.delay()
    journal.wait_started()
    begin_to_drain(celery_setup, pool)
    assert job.delay().joined

    journal.open("go")
    celery_setup.worker.wait()

    assert first.get(TIMEOUT) == "done"
    assert library_keys(redis_server.client) == []


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent", "eventlet"])
def test_a_cold_shutdown_frees_the_lock_once_the_body_has_stopped(celery_setup, pool):
    job.delay()
    journal.wait_started()

    celery_setup.worker.begin_cold_shutdown()
    celery_setup.worker.wait()
    celery_setup.start_worker()

    assert job.delay().get(TIMEOUT) == "done"
    assert [run.details["alone"] for run in journal.runs()] == [True, True]


def test_a_job_that_a_cold_shutdown_gives_back_runs_on_the_next_worker(celery_setup):
    result = acks_late.delay()
    journal.wait_started()

    celery_setup.worker.begin_cold_shutdown()
    celery_setup.worker.wait()
    celery_setup.start_worker()

    assert result.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [result.id] * 2


@short_lease
@on_brokers("redis")
def test_a_lock_is_held_while_the_broker_is_out_of_reach(celery_setup, broker):
    first = rerun.delay()
    journal.wait_started()
    broker.proxy.refuse()
    celery_setup.wait_for_log("Connection to broker lost")
    lapsed_at = time.monotonic() + 1.5 * TTL
    celery_setup.start_worker(settings={"broker_url": broker.url()})

    second = rerun.delay()
    assert_waits_for_the_body(celery_setup, first, second, lapsed_at)


@pytest.mark.parametrize(
    ("pool", "library"), [("prefork", "PyDLL"), ("gevent", "CDLL"), ("eventlet", "CDLL")]
)
@short_lease
def test_a_body_that_stalls_its_process_for_three_leases_runs_alone(celery_setup, pool, library):
    first = stall.delay(library)
    journal.wait_started()
    celery_setup.start_worker(pool="solo", args=["--queues=spare"])

    second = stall.apply_async(queue="spare")

    assert first.get(TIMEOUT) is second.get(TIMEOUT) is True
    stalled, _ = journal.ended()
    assert stalled.end - stalled.start >= 3 * TTL
    assert journal.max_overlap() == 1
