"""``task(...)`` and ``task.apply()`` take the lock and never merge; ``task.run()`` is bare."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.lines import in_line
from tests.support.records import logged

ways = pytest.mark.parametrize(
    "call",
    [lambda task, *args: task(*args), lambda task, *args: task.apply(args).get()],
    ids=["call", "apply"],
)


@shared_task(base=SingletonTask, unique_on=[])
def job(name, seconds=0):
    journal.work(name, gate=name, seconds=seconds)
    return name


@shared_task(base=SingletonTask, unique_on=[])
def count_down(number):
    return [number, *count_down(number - 1)] if number else []


@shared_task(base=SingletonTask)
def failing():
    journal.work()
    raise ValueError("no such account")


@pytest.mark.core
@ways
def test_calls_from_several_threads_all_run_one_at_a_time(app, call):
    journal.open_all()
    with ThreadPoolExecutor(3) as threads:
        values = list(threads.map(lambda name: call(job, name, 0.1), "abc"))

    assert values == list("abc")
    assert len(journal.runs()) == 3
    assert journal.max_overlap() == 1


@ways
def test_a_call_waits_for_a_workers_run_and_then_runs_itself(celery_setup, call, caplog):
    caplog.set_level("INFO", "celery_singleton_lock")
    job.delay("worker")
    journal.wait_started()
    journal.open("caller")

    with ThreadPoolExecutor() as threads:
        direct = threads.submit(call, job, "caller")
        wait_until(lambda: logged(caplog, "waiting", task_name=job.name), "the call to wait")
        assert not direct.done()
        journal.open("worker")
        assert direct.result(TIMEOUT) == "caller"
    assert journal.max_overlap() == 1


@ways
def test_a_worker_does_not_start_a_job_that_a_call_is_running(celery_setup, call):
    journal.open("worker")
    with ThreadPoolExecutor() as threads:
        direct = threads.submit(call, job, "caller")
        journal.wait_started()
        result = in_line(celery_setup, job.delay("worker"))
        journal.open("caller")

        assert direct.result(TIMEOUT) == "caller"
    assert result.get(TIMEOUT) in {"caller", "worker"}
    assert journal.max_overlap() == 1


@ways
def test_a_call_gives_up_after_a_bounded_wait(celery_setup, call):
    celery_setup.configure(singleton_lock_ttl=1)  # The wait is one lease. The worker's stays long.
    job.delay("worker")
    journal.wait_started()

    with pytest.raises(LockUnavailable):
        call(job, "caller")
    assert [run.label for run in journal.runs()] == ["worker"]


@ways
def test_a_call_that_fails_releases_its_lock(app, call):
    for _ in range(2):
        with pytest.raises(ValueError, match="no such account"):
            call(failing)

    assert len(journal.runs()) == 2


def test_run_is_the_bare_body(celery_setup):
    job.delay("worker")
    journal.wait_started()
    journal.open("caller")

    assert job.run("caller") == "caller"
    assert journal.max_overlap() == 2


def test_a_body_can_call_itself_directly(celery_setup):
    assert count_down(3) == [3, 2, 1]
    assert count_down.delay(3).get(TIMEOUT) == [3, 2, 1]
