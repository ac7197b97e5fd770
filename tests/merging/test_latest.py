"""``on_duplicate="latest"``: the newest call replaces the one that is queued."""

import pytest
from celery import chain, chord, shared_task
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError

from celery_singleton_lock import SingletonTask
from tests.merging.workers import frozen
from tests.support import TIMEOUT, journal
from tests.support.lines import in_line


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[])
def save(text, gate=None):
    journal.work(text, gate=gate)
    return text


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], locks=["disk"])
def save_with_a_lock(text, gate=None):
    journal.work(text, gate=gate)
    return text


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], bind=True)
def flaky(self, text, failures=0, countdown=0, gate=None):
    journal.work(text, gate=gate)
    if self.request.retries < failures:
        raise self.retry(countdown=countdown)
    return text


@shared_task
def echo(value):
    return value


def labels():
    return [run.label for run in journal.runs()]


def assert_replaced(*results):
    for result in results:
        with pytest.raises(TaskRevokedError):
            result.get(TIMEOUT)
        assert result.state == "REVOKED"


@pytest.mark.core
def test_ten_calls_with_a_countdown_give_one_run_with_the_last_arguments(celery_setup):
    with frozen(celery_setup.worker):
        *older, newest = [save.apply_async((f"draft {n}",), countdown=1) for n in range(10)]

    assert newest.get(TIMEOUT) == "draft 9"
    assert_replaced(*older)
    assert labels() == ["draft 9"]


@pytest.mark.parametrize("name", ["save", "save_with_a_lock"])
def test_calls_during_a_run_give_one_follow_up_with_the_last_arguments(celery_setup, name):
    task = celery_setup.app.tasks[f"{__name__}.{name}"]
    running = task.delay("running", gate="go")
    journal.wait_started()
    *older, newest = [in_line(celery_setup, task.delay(f"draft {n}")) for n in range(4)]
    journal.open("go")

    assert (running.get(TIMEOUT), newest.get(TIMEOUT)) == ("running", "draft 3")
    assert_replaced(*older)
    assert labels() == ["running", "draft 3"]
    assert journal.max_overlap() == 1


def test_a_replaced_call_ends_without_waiting_for_the_run_in_its_way(celery_setup):
    save.delay("running", gate="go")
    journal.wait_started()
    older = in_line(celery_setup, save.delay("older"))
    save.delay("newer")

    with pytest.raises(TaskRevokedError):
        older.get(10)


@pytest.mark.worker(count=0)
def test_if_the_newest_publish_fails_the_older_call_still_runs(celery_setup, monkeypatch):
    def refuse(*args, **kwargs):
        raise OperationalError("the broker is down")

    older = save.delay("older")
    with monkeypatch.context() as patch:
        patch.setattr(celery_setup.app.amqp, "send_task_message", refuse)
        with pytest.raises(OperationalError):
            save.delay("newer")
    celery_setup.start_worker()

    assert older.get(TIMEOUT) == "older"
    assert labels() == ["older"]


def test_the_newest_calls_time_counts_whether_it_is_sooner_or_later(celery_setup):
    with frozen(celery_setup.worker):
        for_later = save.apply_async(("for later",), countdown=1.5)
        for_now = save.delay("for now")
    assert for_now.get(TIMEOUT) == "for now"
    assert_replaced(for_later)

    with frozen(celery_setup.worker):
        soon = save.apply_async(("soon",), countdown=0.8)
        less_soon = save.apply_async(("less soon",), countdown=1.2)
    assert less_soon.get(TIMEOUT) == "less soon"
    assert_replaced(soon)
    assert labels() == ["for now", "less soon"]


def test_a_retry_runs_when_no_newer_call_has_come(celery_setup):
    assert flaky.delay("only", failures=2).get(TIMEOUT) == "only"
    assert [run.retries for run in journal.runs()] == [0, 1, 2]


def test_a_retry_does_not_displace_a_call_made_during_its_first_attempt(celery_setup):
    older = flaky.delay("older", failures=1, gate="go")
    journal.wait_started()
    newer = in_line(celery_setup, flaky.delay("newer"))
    journal.open("go")

    assert newer.get(TIMEOUT) == "newer"
    assert_replaced(older)
    assert labels() == ["older", "newer"]


def test_a_retry_does_not_overwrite_a_call_that_ran_during_its_backoff(celery_setup):
    older = flaky.delay("older", failures=1, countdown=2)
    celery_setup.wait_for_log(f"[{older.id}] retry")

    assert flaky.delay("newer").get(TIMEOUT) == "newer"
    assert_replaced(older)
    assert labels() == ["older", "newer"]


@pytest.mark.worker(count=0)
def test_workflow_steps_are_never_replaced(celery_setup):
    chained = chain(save.s("in a chain"), echo.s()).delay()
    gathered = chord([save.s("part 1"), save.s("part 2")], echo.s()).delay()
    newest = save.delay("newest")
    celery_setup.start_worker()

    assert chained.get(TIMEOUT) == "in a chain"
    assert gathered.get(TIMEOUT) == ["part 1", "part 2"]
    assert newest.get(TIMEOUT) == "newest"
    assert journal.max_overlap() == 1


@pytest.mark.parametrize("position", ["last step", "callback"])
def test_the_end_of_a_workflow_is_never_replaced(celery_setup, position):
    save.delay("running", gate="go")
    journal.wait_started()
    if position == "callback":
        step = save.s()
        result = step.freeze()
        echo.apply_async(("step",), link=step)
    else:
        result = chain(echo.s("step"), save.s()).delay()
    in_line(celery_setup, result)
    newest = save.delay("newest")
    journal.open("go")

    assert (result.get(TIMEOUT), newest.get(TIMEOUT)) == ("step", "newest")


def test_the_retry_of_a_workflow_step_is_never_replaced(celery_setup):
    chained = chain(flaky.s("step", failures=1, gate="go"), echo.s()).delay()
    journal.wait_started()
    newer = in_line(celery_setup, flaky.delay("newer"))
    journal.open("go")

    assert (chained.get(TIMEOUT), newer.get(TIMEOUT)) == ("step", "newer")
