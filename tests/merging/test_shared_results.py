"""Several callers can hold one id, and none spoils the result for the others."""

import gc

import pytest
from celery import shared_task, states, uuid
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import ResultSet

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import stored_state, wait_until_settled

pytestmark = [pytest.mark.settings(singleton_lock_ttl=600), pytest.mark.worker(concurrency=2)]


@shared_task(base=SingletonTask)
def job(value):
    journal.work(gate="go")
    return value


@pytest.mark.core
def test_forget_leaves_a_result_that_another_call_shares(celery_setup, redis_server):
    first, joined = job.delay(7), job.delay(7)
    journal.open("go")
    wait_until_settled(redis_server)

    joined.forget()
    assert stored_state(first) == states.SUCCESS

    first.forget()
    assert joined.get(TIMEOUT) == 7


def test_forget_leaves_a_result_that_a_follower_has_yet_to_read(celery_setup):
    first, follower = job.delay(7), job.apply_async([7], task_id=uuid(), queue="spare")
    journal.open("go")
    first.get(TIMEOUT)

    first.forget()
    celery_setup.app.control.add_consumer("spare")

    assert follower.get(TIMEOUT) == 7
    assert len(journal.runs()) == 1


def test_forget_deletes_a_result_that_nobody_shares(celery_setup, redis_server):
    alone = job.delay(7)
    journal.open("go")
    wait_until_settled(redis_server)

    alone.forget()

    assert stored_state(alone) == states.PENDING


def test_forget_deletes_a_followers_own_copy_of_the_result(celery_setup, redis_server):
    first = job.delay(7)
    journal.wait_started()
    follower = job.apply_async([7], task_id=uuid())
    journal.open("go")
    wait_until_settled(redis_server)

    follower.forget()

    assert stored_state(follower) == states.PENDING
    assert first.get(TIMEOUT) == 7


@pytest.mark.core
def test_a_result_set_gives_a_value_for_each_result_that_shares_an_id(celery_setup):
    # A set asks only its first result how to join, so each kind of result has a turn at that.
    own, joined, other = job.delay(1), job.delay(1), job.delay(2)
    journal.open("go")

    assert ResultSet([own, joined, other]).get(TIMEOUT) == [1, 1, 2]
    assert ResultSet([joined, other, own]).get(TIMEOUT) == [1, 2, 1]


def test_join_gives_every_value_of_a_set_that_starts_with_an_ordinary_result(celery_setup):
    results = [celery_setup.app.send_task(job.name, [0]), job.delay(1), job.delay(1)]
    journal.open("go")

    assert ResultSet(results).join(TIMEOUT, interval=0.05) == [0, 1, 1]


def test_a_joined_result_that_times_out_or_is_dropped_leaves_the_first_callers_alone(celery_setup):
    first, joined = job.delay(7), job.delay(7)

    with pytest.raises(ResultTimeout):
        joined.get(0.05)
    del joined
    gc.collect()
    journal.open("go")

    assert first.get(TIMEOUT) == 7
