"""Between attempts a job holds no lock and counts as queued. No call cuts its backoff short."""

import pytest
from celery import chain, shared_task, states, uuid

from celery_singleton_lock import DuplicateTask, SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)

BACKOFF = 2


def body(task, backoff=BACKOFF):
    journal.work(gate="go")
    if len(journal.runs("job")) == 1:
        raise task.retry(countdown=backoff)
    return "done"


@shared_task(base=SingletonTask, bind=True)
def flaky(self):
    return body(self)


@shared_task(base=SingletonTask, bind=True, on_duplicate="raise", locks=["printer"])
def strict(self):
    return body(self, 600)


@shared_task(base=SingletonTask, locks=["printer"])
def neighbour():
    return "done"


@shared_task(base=SingletonTask, autoretry_for=[ValueError], max_retries=1, default_retry_delay=0)
def hopeless():
    journal.work(gate="go")
    raise ValueError("no such account")


@shared_task
def tail(value):
    return value


def backing_off(task):
    journal.open("go")
    result = task.delay()
    wait_until(lambda: result.state == states.RETRY, "the first attempt to end")
    return result


def running_with_a_follower(celery_setup, task):
    first = task.delay()
    journal.wait_started()
    follower = task.apply_async(task_id=uuid())
    wait_in_line(celery_setup, follower)
    return first, follower


def assert_one_job_with_its_whole_backoff(result):
    first, second = journal.runs("job")
    assert (first.task_id, second.task_id, second.retries) == (result.id, result.id, 1)
    assert second.start - first.end >= BACKOFF - 0.05


@pytest.mark.core
@pytest.mark.settings(singleton_lock_ttl=BACKOFF * 0.75)
def test_calls_join_a_backoff_that_is_longer_than_the_lease(celery_setup, redis_server):
    first, calls = backing_off(flaky), []

    def call_until_it_retries():
        calls.append(flaky.delay())
        return len(journal.runs()) == 2

    journal.close("go")
    wait_until(call_until_it_retries, "the retry", interval=0.1)
    journal.open("go")

    assert calls[0].joined
    assert {call.get(TIMEOUT) for call in calls} == {"done"}
    wait_until_settled(redis_server)
    assert_one_job_with_its_whole_backoff(first)


def test_followers_that_come_during_a_backoff_wait_for_the_retry(celery_setup):
    first = backing_off(flaky)
    journal.close("go")

    followers = [
        flaky.apply_async(task_id=uuid()),
        celery_setup.app.send_task(flaky.name),
        chain(flaky.s(), tail.s()).delay(),
        flaky.apply_async(priority=3),
    ]
    wait_in_line(celery_setup, *followers[:2], followers[2].parent)
    journal.open("go")

    assert [follower.get(TIMEOUT) for follower in followers] == ["done"] * 4
    assert_one_job_with_its_whole_backoff(first)


def test_a_follower_of_an_attempt_that_retries_waits_for_the_retry(celery_setup):
    first, follower = running_with_a_follower(celery_setup, flaky)

    journal.open("go")

    assert follower.get(TIMEOUT) == "done"
    assert_one_job_with_its_whole_backoff(first)


def test_a_follower_shares_the_last_failure_and_does_not_retry_it(celery_setup):
    first, follower = running_with_a_follower(celery_setup, hopeless)

    journal.open("go")

    with pytest.raises(ValueError, match="no such account"):
        follower.get(TIMEOUT)
    assert [run.task_id for run in journal.runs()] == [first.id] * 2


@pytest.mark.leaves_keys
def test_a_job_in_backoff_counts_as_queued_and_holds_no_lock(celery_setup):
    first = backing_off(strict)

    with pytest.raises(DuplicateTask) as raised:
        strict.delay()

    assert raised.value.task_id == first.id
    assert neighbour.delay().get(TIMEOUT) == "done"


@pytest.mark.leaves_keys
def test_a_call_runs_at_once_after_a_job_is_revoked_in_its_backoff(celery_setup):
    first = backing_off(strict)

    first.revoke()

    assert strict.delay().get(TIMEOUT) == "done"


@pytest.mark.leaves_keys
def test_a_call_that_wants_no_result_is_not_dropped_for_a_revoked_retry(celery_setup):
    first = backing_off(strict)
    first.revoke()

    second = strict.apply_async(ignore_result=True)

    assert journal.wait_ended(count=2)[-1].task_id == second.id


@pytest.mark.leaves_keys
def test_a_follower_runs_itself_once_the_job_is_revoked_in_its_backoff(celery_setup):
    first = backing_off(strict)
    follower = strict.apply_async(task_id=uuid())
    wait_in_line(celery_setup, follower)

    first.revoke()

    assert follower.get(TIMEOUT) == "done"
