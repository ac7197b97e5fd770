"""A second delivery of one message runs only if the first one's worker died."""

import pytest
from celery import shared_task, states
from celery.exceptions import TimeLimitExceeded

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import deliver_again, stored_state, wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)


def body(fail=False):
    journal.work(gate=None if journal.runs() else "go")
    if fail:
        raise ValueError("no such account")
    return "done"


for policy, options in {
    "join": {},
    "rerun": {},
    "latest": {},
    "wait": {},
    "allow": {"locks": ["printer"]},
}.items():
    shared_task(
        name=f"redelivered {policy}",
        base=SingletonTask,
        acks_late=True,
        on_duplicate=policy,
        **options,
    )(body)


@shared_task(base=SingletonTask, acks_late=True, track_started=True)
def tracked(fail):
    return body(fail)


@shared_task(base=SingletonTask, acks_late=True, bind=True)
def retries_once(self):
    body()
    if not self.request.retries:
        raise self.retry(countdown=0)
    return "done"


@shared_task
def callback(value):
    journal.work("callback")


@pytest.mark.parametrize(
    "name", [pytest.param("join", marks=pytest.mark.core), "rerun", "latest", "wait", "allow"]
)
def test_a_running_message_that_is_delivered_again_runs_once(celery_setup, redis_server, name):
    result = celery_setup.app.tasks[f"redelivered {name}"].apply_async(link=callback.s())
    journal.wait_started()
    deliver_again(celery_setup, result)
    wait_in_line(celery_setup, result)

    journal.open("go")

    celery_setup.wait_for_record("copy")
    journal.wait_ended("callback")
    wait_until_settled(redis_server)
    assert result.get(TIMEOUT) == "done"
    assert [run.label for run in journal.runs()] == ["job", "callback"]


def test_a_copy_of_a_send_task_message_is_dropped(celery_setup):
    result = celery_setup.app.send_task("redelivered join")
    journal.wait_started()
    deliver_again(celery_setup, result)
    wait_in_line(celery_setup, result)

    journal.open("go")

    celery_setup.wait_for_record("copy")
    assert result.get(TIMEOUT) == "done"
    assert len(journal.runs()) == 1


@pytest.mark.core
def test_a_copy_is_dropped_once_celery_has_failed_the_first_delivery(celery_setup, redis_server):
    result = celery_setup.app.tasks["redelivered join"].apply_async(time_limit=2)
    journal.wait_started()
    deliver_again(celery_setup, result)

    with pytest.raises(TimeLimitExceeded):
        result.get(TIMEOUT)
    wait_until_settled(redis_server)
    assert len(journal.runs()) == 1


def test_a_copy_of_an_attempt_that_retries_does_not_fork_the_job(celery_setup, redis_server):
    result = retries_once.delay()
    journal.wait_started()
    deliver_again(celery_setup, result)
    wait_in_line(celery_setup, result)

    journal.open("go")

    assert result.get(TIMEOUT) == "done"
    wait_until_settled(redis_server)
    assert [run.retries for run in journal.runs()] == [0, 1]


@pytest.mark.core
@pytest.mark.worker(concurrency=1)
@pytest.mark.parametrize("outcome", [states.SUCCESS, states.FAILURE])
def test_four_copies_of_a_countdown_job_give_one_run_and_leave_its_result(
    celery_setup, redis_server, outcome
):
    result = tracked.apply_async([outcome == states.FAILURE], countdown=2)
    for _ in range(3):
        deliver_again(celery_setup, result)
    journal.open("go")  # Until now the message is held, even if its countdown has run out.

    journal.wait_ended()
    wait_until_settled(redis_server)

    assert len(journal.runs()) == 1
    assert stored_state(result) == outcome


def test_track_started_shows_the_run_and_not_a_message_that_waits(celery_setup):
    leader = tracked.delay(False)
    (run,) = journal.wait_started()
    follower = tracked.apply_async([False], task_id="follower")
    wait_in_line(celery_setup, follower)

    assert (leader.state, leader.info["pid"]) == (states.STARTED, run.pid)
    assert follower.state == states.PENDING
