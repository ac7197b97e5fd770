"""However an attempt ends, its lock is released. A job is never its own duplicate."""

import pytest
from celery import shared_task
from celery.exceptions import Ignore, Reject

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import library_keys


class Forgetful(SingletonTask):
    """Overrides every hook, and never calls ``super()``."""

    def before_start(self, *args, **kwargs):
        pass

    def on_success(self, *args, **kwargs):
        pass

    def on_failure(self, *args, **kwargs):
        pass

    def on_retry(self, *args, **kwargs):
        pass

    def after_return(self, *args, **kwargs):
        journal.work("after_return")


@shared_task(base=SingletonTask, bind=True)
def retries_twice(self):
    with journal.record():
        if self.request.retries < 2:
            raise self.retry(countdown=0)
    return "done"


@shared_task(base=SingletonTask, bind=True)
def lingers_after_retry(self):
    with journal.record():
        if self.request.retries < 2:
            retry = self.retry(countdown=0, throw=False)
            journal.work("lingering", seconds=0.3)  # the retry reaches a free slot meanwhile
            raise retry
    return "done"


@shared_task(base=SingletonTask)
def ends_with(outcome):
    with journal.record():
        raise {"ignore": Ignore(), "reject": Reject(), "failure": ValueError()}[outcome]


@shared_task(base=SingletonTask, acks_late=True)
def requeues_once():
    with journal.record():
        if len(journal.runs()) == 1:
            raise Reject(requeue=True)
    return "done"


@shared_task(base=SingletonTask, bind=True, unique_on=[])
def replaces_itself(self, times):
    with journal.record():
        return self.replace(replaces_itself.s(times - 1)) if times else "done"


@shared_task(base=SingletonTask, bind=True)
def delegates(self):
    with journal.record():
        return self.replace(replaces_itself.s(0))


@shared_task(base=SingletonTask)
def schedules_itself(options):
    with journal.record():
        if len(journal.runs()) < 3:
            schedules_itself.apply_async([options], **options)


@shared_task(base=Forgetful)
def forgetful(fail):
    journal.work()
    if fail:
        raise ValueError


@pytest.fixture
def wait_until_free(redis_server):
    return lambda: wait_until(lambda: not library_keys(redis_server.client), "the lock's release")


@pytest.mark.core
@pytest.mark.parametrize("task", ["retries_twice", "lingers_after_retry"])
def test_a_retry_is_never_a_duplicate(celery_setup, task, wait_until_free):
    result = celery_setup.app.tasks[f"{__name__}.{task}"].delay()

    assert result.get(TIMEOUT) == "done"
    runs = journal.runs("job")
    assert [(run.task_id, run.retries) for run in runs] == [(result.id, n) for n in range(3)]
    assert journal.max_overlap("job") == 1
    wait_until_free()


@pytest.mark.core
@pytest.mark.parametrize("outcome", ["ignore", "reject", "failure"])
def test_the_lock_is_free_after_an_attempt_that_raises(celery_setup, outcome, wait_until_free):
    first = ends_with.delay(outcome)
    journal.wait_ended()
    wait_until_free()

    second = ends_with.delay(outcome)

    assert [run.task_id for run in journal.wait_ended(count=2)] == [first.id, second.id]
    assert first.id != second.id


def test_a_message_that_is_rejected_and_requeued_runs_again(celery_setup):
    assert requeues_once.delay().get(TIMEOUT) == "done"
    assert [run.error for run in journal.runs()] == ["Reject", None]
    assert journal.max_overlap() == 1


@pytest.mark.core
def test_a_job_can_replace_itself_with_the_same_job(celery_setup):
    assert replaces_itself.delay(2).get(TIMEOUT) == "done"
    assert len(journal.runs()) == 3
    assert journal.max_overlap() == 1


def test_the_lock_is_free_after_a_job_is_replaced_by_another(celery_setup, wait_until_free):
    assert delegates.delay().get(TIMEOUT) == "done"
    wait_until_free()

    assert delegates.delay().get(TIMEOUT) == "done"
    assert len(journal.runs()) == 4


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"countdown": 0.2}], ids=["now", "later"])
def test_a_body_that_schedules_itself_again_has_a_successor(celery_setup, options):
    schedules_itself.delay(options)

    assert len({run.task_id for run in journal.wait_ended(count=3)}) == 3
    assert journal.max_overlap() == 1


@pytest.mark.parametrize("fail", [False, True], ids=["success", "failure"])
def test_a_subclass_that_forgets_super_still_releases(celery_setup, fail, wait_until_free):
    for count in (1, 2):
        forgetful.delay(fail)
        journal.wait_ended("after_return", count)
        wait_until_free()

    assert len(journal.runs("job")) == 2
