"""A claim whose message never runs, or is slow to, neither blocks a job nor doubles it."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from celery import chain, shared_task, states
from kombu import Producer
from kombu.exceptions import OperationalError

from celery_singleton_lock import SingletonTask
from harness import Process, Proxy
from harness.binaries import ROOT
from tests.merging.workers import frozen
from tests.support import LONG_TTL, TIMEOUT, TTL, journal, long_lease, short_lease
from tests.support.deliveries import wait_until_settled
from tests.support.leaks import library_keys

pytestmark = [long_lease, pytest.mark.worker(count=0, concurrency=1)]


@shared_task(base=SingletonTask)
def job():
    journal.work()
    return "done"


@shared_task(base=SingletonTask, on_duplicate="raise")
def strict():
    journal.work()
    return "done"


@shared_task
def other(*_, gate=None):
    journal.work("other", gate=gate)
    return "other"


def call_and_die():
    from tests.support.worker_app import app  # noqa: F401

    Producer.publish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    job.delay()


@pytest.fixture
def busy_worker(celery_setup):
    """A worker whose only slot is taken until the gate "backlog" opens."""
    celery_setup.start_worker()
    other.delay(gate="backlog")
    journal.wait_started("other")


@pytest.fixture
def broker_proxy(celery_setup, redis_server):
    """Stands between the caller and its broker. The locks are reached directly."""
    with Proxy(redis_server.port) as proxy:
        celery_setup.configure(singleton_lock_url=redis_server.url)
        celery_setup.app.conf.update(
            broker_write_url=proxy.url,
            broker_transport_options={"max_retries": 0},
            task_publish_retry=False,
        )
        yield proxy


@contextlib.contextmanager
def paused_before_publishing(task):
    """Calls the task in a thread, which publishes only when the block ends. Yields its future."""
    claimed, resume, me = threading.Event(), threading.Event(), threading.current_thread()

    publish = Producer.publish

    def pause(*args, **options):
        if threading.current_thread() is not me:
            claimed.set()
            resume.wait(TIMEOUT)
        return publish(*args, **options)

    with mock.patch.object(Producer, "publish", pause), ThreadPoolExecutor(1) as thread:
        try:
            future = thread.submit(task.delay)
            assert claimed.wait(TIMEOUT)
            yield future
        finally:
            resume.set()


@pytest.mark.core
def test_the_very_next_call_after_result_revoke_runs(celery_setup, busy_worker):
    first = job.delay()
    celery_setup.worker.freeze()  # The next call comes before any worker has heard.

    first.revoke()
    second = job.delay()
    celery_setup.worker.thaw()
    celery_setup.wait_for_log("flagged as revoked")
    journal.open("backlog")

    assert second.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs("job")] == [second.id]
    assert first.state == states.REVOKED


@pytest.mark.core
@pytest.mark.parametrize("ahead", [0, 8], ids=["prefetched", "on the broker"])
def test_the_next_call_after_control_revoke_runs(celery_setup, busy_worker, ahead):
    for _ in range(ahead):
        other.delay()
    first = job.delay()

    celery_setup.app.control.revoke(first.id)
    celery_setup.wait_for_log("flagged as revoked")
    second = job.delay()
    journal.open("backlog")

    assert second.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs("job")] == [second.id]


def test_a_revoked_job_leaves_no_claim_and_ends_those_who_joined_it(
    celery_setup, busy_worker, redis_server
):
    first, joined = strict.delay(), [job.delay(), job.delay()][1]

    celery_setup.app.control.revoke([first.id, joined.id])
    celery_setup.wait_for_log("flagged as revoked")
    journal.open("backlog")
    wait_until_settled(redis_server)

    assert first.state == joined.state == states.REVOKED
    assert strict.delay().get(TIMEOUT) == "done"


def test_a_call_for_later_is_not_merged_into_a_revoked_countdown(celery_setup):
    celery_setup.start_worker()

    with frozen(celery_setup.worker):
        first = job.apply_async(countdown=1)
        first.revoke()
        second = job.apply_async(countdown=1.5)

    assert second.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [second.id]


@pytest.mark.core
def test_the_next_call_runs_after_a_job_has_expired_in_the_queue(celery_setup):
    expired = [task.apply_async(expires=0.2) for task in (job, strict)]
    time.sleep(0.3)

    results = [job.delay(), strict.delay()]
    celery_setup.start_worker()

    assert [result.get(TIMEOUT) for result in results] == ["done", "done"]
    assert [run.task_id for run in journal.runs()] == [result.id for result in results]
    assert [result.state for result in expired] == [states.REVOKED] * 2


def test_a_job_that_a_worker_finds_expired_leaves_no_claim(celery_setup, redis_server):
    first = job.apply_async(expires=0.01)
    celery_setup.start_worker()

    wait_until_settled(redis_server)

    assert first.state == states.REVOKED
    assert journal.runs() == []


@pytest.mark.core
@short_lease
def test_calls_run_again_within_a_lease_of_a_purge(celery_setup):
    job.delay(), strict.delay()
    assert celery_setup.app.control.purge() == 2
    # A claim is trusted from its confirmation, which a caller does not wait for. Redis has had both
    # by the time that it answers the purge.
    lapsed_at = time.monotonic() + TTL
    celery_setup.start_worker()
    time.sleep(max(lapsed_at - time.monotonic(), 0))

    results = [job.delay(), strict.delay()]

    assert [result.get(TIMEOUT) for result in results] == ["done", "done"]


def test_a_call_runs_at_once_after_a_caller_died_between_claim_and_publish(
    celery_setup, redis_server
):
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.call_and_die()"]
    with Process(command, name="caller", env=celery_setup.launcher.environment(), cwd=ROOT) as one:
        assert one.wait() == -signal.SIGKILL
    assert library_keys(redis_server.client)
    assert celery_setup.queued() == []

    result = job.delay()
    celery_setup.start_worker()

    assert result.get(TIMEOUT) == "done"


@pytest.mark.settings(singleton_lock_ttl=1)
def test_a_backlog_of_many_leases_gives_one_run_and_its_chain_finishes(celery_setup, redis_server):
    first_in_line = chain(job.s(), other.s()).delay()
    results, ends_at = [], time.monotonic() + 5
    while time.monotonic() < ends_at:
        results.append(job.delay())
        time.sleep(0.05)
    messages = len(celery_setup.queued())

    celery_setup.start_worker(concurrency=4, settings={"singleton_lock_ttl": LONG_TTL})

    assert first_in_line.get(TIMEOUT) == "other"
    assert {result.get(TIMEOUT) for result in results} == {"done"}
    wait_until_settled(redis_server)
    assert len(journal.runs("job")) == 1
    assert 1 < messages <= 3  # It asks again after one lease, then after two more.


@pytest.mark.parametrize("name", ["job", "strict"])
def test_neither_caller_is_told_of_a_job_whose_publish_fails(celery_setup, broker_proxy, name):
    task = celery_setup.app.tasks[f"{__name__}.{name}"]
    with paused_before_publishing(task) as first:
        broker_proxy.refuse()
        for ignore_result in (False, True):
            with pytest.raises(OperationalError):
                task.apply_async(ignore_result=ignore_result)
    with pytest.raises(OperationalError):
        first.result()

    broker_proxy.heal()
    third = task.delay()
    celery_setup.start_worker()

    assert third.get(TIMEOUT) == "done"


def test_a_second_callers_job_runs_though_the_first_callers_publish_fails(
    celery_setup, broker_proxy
):
    with paused_before_publishing(job) as first:
        second = job.delay()
        broker_proxy.refuse()
    with pytest.raises(OperationalError):
        first.result()

    celery_setup.start_worker()

    assert second.get(TIMEOUT) == "done"


def test_a_failed_publish_leaves_no_claim(celery_setup, broker_proxy, redis_server):
    broker_proxy.refuse()

    with pytest.raises(OperationalError):
        job.delay()

    assert library_keys(redis_server.client) == []


def test_a_publish_that_is_overtaken_by_its_own_duplicate_does_not_run_again(celery_setup):
    celery_setup.start_worker()
    with paused_before_publishing(job) as first:
        assert job.delay().get(TIMEOUT) == "done"

    assert first.result().get(TIMEOUT) == "done"
    assert len(journal.runs()) == 1
