"""A pool child's lock frees when the child really dies: soon after, and never before."""

import os
import signal
import time

import pytest
from celery import shared_task, states, uuid
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, TTL, journal, long_lease, short_lease, wait_until
from tests.support.deliveries import is_alive, stored_state, wait_in_line
from tests.support.time_limits import AwaitsTheBody

# A lease that outlasts the test: whatever frees a lock here, it is not its expiry.
pytestmark = [long_lease, pytest.mark.worker(concurrency=2)]

ERRORS = {"kill": WorkerLostError, "time limit": TimeLimitExceeded, "terminate": TaskRevokedError}


def hang_the_first_time(on_sigterm=None):
    earlier = journal.runs()
    if on_sigterm and not earlier:
        signal.signal(signal.SIGTERM, on_sigterm)
    alone = not any(run.end is None and is_alive(run.pid) for run in earlier)
    journal.work(gate=None if earlier else "go", alone=alone)
    return "done"


@shared_task(base=SingletonTask, locks=["printer"], Request=AwaitsTheBody)
def job():
    return hang_the_first_time()


@shared_task(base=SingletonTask, Request=AwaitsTheBody)
def deaf():
    return hang_the_first_time(signal.SIG_IGN)


@shared_task(
    base=SingletonTask,
    acks_late=True,
    reject_on_worker_lost=True,
    acks_on_failure_or_timeout=False,
    Request=AwaitsTheBody,
)
def requeued():
    return hang_the_first_time(signal.SIG_IGN)


def start_and_end(task, fault):
    result = task.apply_async(time_limit=1 if fault == "time limit" else None)
    run = journal.wait_started()[0]
    if fault == "kill":
        os.kill(run.pid, signal.SIGKILL)
    elif fault == "terminate":
        result.revoke(terminate=True, signal="SIGKILL")
    return result, run.pid


@pytest.mark.core
@pytest.mark.parametrize("fault", ERRORS)
def test_a_dead_childs_locks_are_free_within_two_seconds(celery_setup, redis_server, fault):
    first, child = start_and_end(job, fault)
    wait_until(lambda: not is_alive(child), "the child to die")

    free = ("idle", "lost")  # The run is lost until Celery has noticed the death too.
    wait_until(lambda: job.lock_status().state in free, "the locks' release", timeout=2)

    assert job.delay().get(TIMEOUT) == "done"
    with pytest.raises(ERRORS[fault]):
        first.get(TIMEOUT)


@pytest.mark.parametrize("fault", ERRORS)
def test_a_call_made_once_the_death_shows_runs_and_runs_alone(celery_setup, fault):
    first, _ = start_and_end(deaf, fault)
    first.get(TIMEOUT, propagate=False)

    second = deaf.delay()

    assert not second.joined
    assert second.get(TIMEOUT) == "done"
    assert [run.details["alone"] for run in journal.runs()] == [True, True]


def test_a_follower_starts_only_when_the_hard_limit_has_killed_the_child(celery_setup):
    deaf.apply_async(time_limit=2)
    journal.wait_started()

    assert deaf.apply_async(task_id=uuid()).get(TIMEOUT) == "done"
    assert [run.details["alone"] for run in journal.runs()] == [True, True]


def test_a_body_that_unwinds_on_terminate_frees_its_locks(celery_setup):
    first = job.delay()
    journal.wait_started()

    first.revoke(terminate=True)
    first.get(TIMEOUT, propagate=False)

    assert job.delay().get(TIMEOUT) == "done"
    assert first.state == states.REVOKED
    assert [run.details["alone"] for run in journal.runs()] == [True, True]


@short_lease
def test_a_body_that_survives_terminate_keeps_its_lock_until_it_ends(celery_setup):
    first = deaf.delay()
    journal.wait_started()
    first.revoke(terminate=True)
    first.get(TIMEOUT, propagate=False)

    second = deaf.delay()
    wait_in_line(celery_setup, second)
    time.sleep(1.5 * TTL)
    journal.open("go")

    assert second.get(TIMEOUT) == "done"
    assert [run.error for run in journal.ended()] == [None, None]
    assert journal.max_overlap() == 1


@pytest.mark.core
@pytest.mark.parametrize("fault", ["kill", "time limit"])
def test_a_job_that_is_requeued_when_its_child_dies_runs_again_at_once(celery_setup, fault):
    result, _ = start_and_end(requeued, fault)

    runs = journal.wait_started(count=2)

    assert [(run.task_id, run.details["alone"]) for run in runs] == [(result.id, True)] * 2
    wait_until(lambda: stored_state(result) == states.SUCCESS, "the second run's result")


def test_a_terminated_job_with_acks_late_gives_way_to_the_next_call(celery_setup):
    first, _ = start_and_end(requeued, "terminate")
    first.get(TIMEOUT, propagate=False)

    second = requeued.delay()

    assert second.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [first.id, second.id]
