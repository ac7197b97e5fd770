"""A call joins without a message only when the queued one is sure to serve it."""

import time
from datetime import datetime, timedelta, timezone

import pytest
from celery import shared_task, states

from celery_singleton_lock import SingletonTask
from tests.merging.workers import frozen
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_until_settled

pytestmark = pytest.mark.worker(count=0, concurrency=2)


@shared_task(base=SingletonTask)
def job(gate=None):
    journal.work(gate=gate)
    return "done"


def in_seconds(seconds):
    return datetime.now(timezone.utc) + timedelta(seconds=seconds)


@pytest.mark.core
@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("first", "second", "joins"),
    [
        ({}, {"countdown": 60}, False),
        ({"countdown": 60}, {}, False),
        ({}, {"countdown": 0}, True),
        ({"countdown": 60}, {"countdown": 60}, True),
        ({"countdown": 60}, {"countdown": 120}, True),
        ({"countdown": 120}, {"countdown": 60}, False),
        ({}, {"queue": "fast"}, False),
        ({"queue": "fast"}, {"queue": "fast"}, True),
        ({"priority": 9}, {"priority": 0}, False),
        ({"priority": 9}, {"priority": 9}, True),
        ({"expires": 60}, {}, False),
        ({"expires": 60}, {"expires": 120}, False),
        ({"expires": 120}, {"expires": 60}, True),
        ({}, {"expires": 60}, True),
        ({"ignore_result": True}, {}, False),
        ({}, {"ignore_result": True}, True),
    ],
    ids=str,
)
def test_a_call_joins_only_a_message_that_serves_its_options(app, first, second, joins):
    queued, call = job.apply_async(**first), job.apply_async(**second)

    assert (call.joined, call.id == queued.id) == (joins, joins)


@pytest.mark.leaves_keys
def test_an_eta_counts_as_a_countdown_does_and_one_in_the_past_as_now(app):
    now, later = job.delay(), job.apply_async(countdown=60)

    assert job.apply_async(eta=in_seconds(120)).id == later.id
    assert job.apply_async(eta=in_seconds(-5)).id == now.id


@pytest.mark.core
def test_a_call_for_later_runs_although_the_job_was_running(celery_setup):
    celery_setup.start_worker()
    now = job.delay("go")
    journal.wait_started()

    later = job.apply_async(["go"], countdown=0.5)
    journal.open("go")

    assert later.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [now.id, later.id]


@pytest.mark.core
def test_calls_for_later_run_once_at_the_earliest_time_asked_for(celery_setup, redis_server):
    celery_setup.start_worker()
    called_at = time.monotonic()

    with frozen(celery_setup.worker):
        late, early, between = (job.apply_async(countdown=seconds) for seconds in (3, 1, 2))

    assert between.id == early.id
    assert late.get(TIMEOUT) == early.get(TIMEOUT) == "done"
    wait_until_settled(redis_server)
    (run,) = journal.runs()
    assert run.task_id == early.id
    assert run.start - called_at >= 1


def test_a_call_made_after_the_early_run_does_not_join_what_is_left_of_it(celery_setup):
    celery_setup.start_worker()
    late, early = (job.apply_async(countdown=seconds) for seconds in (2, 0.1))
    early.get(TIMEOUT)

    after = job.apply_async(countdown=2)

    assert late.get(TIMEOUT) == after.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [early.id, after.id]


def test_a_call_to_another_queue_does_not_wait_for_the_first_queue(celery_setup):
    slow, fast = job.apply_async(queue="slow"), job.delay()
    celery_setup.start_worker()

    assert fast.get(TIMEOUT) == "done"

    celery_setup.app.control.add_consumer("slow")
    assert slow.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [fast.id]


def test_a_call_with_a_higher_priority_overtakes_and_the_job_runs_once(celery_setup):
    low, high = job.apply_async(priority=9), job.apply_async(priority=0)
    celery_setup.start_worker(concurrency=1)

    assert low.get(TIMEOUT) == high.get(TIMEOUT) == "done"
    assert [run.task_id for run in journal.runs()] == [high.id]


def test_a_call_does_not_expire_with_the_message_before_it(celery_setup):
    brief, lasting = job.apply_async(expires=0.2), job.delay()
    time.sleep(0.2)
    celery_setup.start_worker()

    assert lasting.get(TIMEOUT) == "done"
    assert brief.state == states.REVOKED


def test_a_call_that_wants_a_result_gets_one_behind_a_run_that_stores_none(celery_setup):
    celery_setup.start_worker()
    job.apply_async(["go"], ignore_result=True)
    journal.wait_started()

    wanted = job.delay("go")
    journal.open("go")

    assert wanted.get(TIMEOUT) == "done"
    assert journal.max_overlap() == 1
