"""A soft time limit is meant for a body, but it can fire before one starts or after it ends."""

import pytest
from celery import shared_task, signals
from celery.exceptions import Ignore

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import library_keys

pytestmark = pytest.mark.worker(concurrency=1)


SLOW_TO_GIVE_UP = pytest.mark.settings(singleton_lock_options={"socket_timeout": 20})


@signals.task_prerun.connect
def pause_before_the_locks(task, **_):
    if task.name == f"{__name__}.paused":
        journal.work("delivered", gate="start")


@shared_task(base=SingletonTask, soft_time_limit=3)
def paused():
    journal.work(gate="go")
    return "done"


# With no result to show, it asks nothing of Redis between its body and its release.
@shared_task(base=SingletonTask, ignore_result=True, soft_time_limit=3)
def unwatched(skips_after_return):
    journal.work(gate="go")
    if skips_after_return:
        raise Ignore


# A job that keeps its slot tries again each second, so this is halfway between two tries.
@shared_task(base=SingletonTask, soft_time_limit=1.5)
def job():
    journal.work()
    return "done"


@pytest.fixture
def hang_until_the_limit(celery_setup, lock_proxy):
    """Lets the job on through a gate, to a request that hangs until the limit has fired."""

    def hang(gate):
        lock_proxy.blackhole()
        journal.open(gate)
        celery_setup.wait_for_log("Soft time limit (3s) exceeded")
        # The signal follows the log line, and is sent before the worker's loop does anything else.
        assert celery_setup.app.control.ping(limit=1, timeout=TIMEOUT)
        lock_proxy.cut()  # or the interrupted request would arrive late
        lock_proxy.heal()

    return hang


@SLOW_TO_GIVE_UP
def test_a_job_whose_acquire_is_interrupted_is_put_off(celery_setup, hang_until_the_limit):
    journal.open("go")
    result = paused.delay()
    journal.wait_started("delivered")

    hang_until_the_limit("start")

    assert result.get(TIMEOUT) == "done"
    assert len(journal.runs("job")) == 1


@SLOW_TO_GIVE_UP
def test_a_body_that_ended_in_time_keeps_its_result(celery_setup, hang_until_the_limit):
    journal.open("start")
    result = paused.delay()
    journal.wait_started("job")

    hang_until_the_limit("go")

    assert result.get(TIMEOUT) == "done"


@SLOW_TO_GIVE_UP
@pytest.mark.parametrize("skips_after_return", [False, True])
def test_an_interrupted_release_is_made_up_for(
    celery_setup, lock_store, hang_until_the_limit, skips_after_return
):
    unwatched.delay(skips_after_return)
    journal.wait_started()

    hang_until_the_limit("go")

    assert [run.error for run in journal.runs()] == [None]
    wait_until(lambda: not library_keys(lock_store.client), "the release")
