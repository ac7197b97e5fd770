"""A duplicate call joins the job that is already there, or raises."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task

from celery_singleton_lock import DuplicateTask, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.records import logged

no_worker = pytest.mark.worker(count=0)


@shared_task(base=SingletonTask)
def sync(account, gate=None):
    journal.work(account, gate=gate)
    return f"synced {account}"


@shared_task(base=SingletonTask)
def audit(account, gate=None):
    journal.work(account, gate=gate)


@shared_task(base=SingletonTask, on_duplicate="raise")
def strict(gate=None):
    journal.work(gate=gate)


@shared_task(base=SingletonTask)
def failing(gate):
    journal.work(gate=gate)
    raise ValueError("no such account")


def from_four_threads(function, items):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(function, items))


@pytest.mark.core
@no_worker
def test_200_calls_from_4_threads_while_queued_or_running_give_one_run(celery_setup):
    def call_25_times(_):
        return [sync.delay("a", "go") for _ in range(25)]

    batches = from_four_threads(call_25_times, range(4))
    celery_setup.start_worker()
    journal.wait_started()
    batches += from_four_threads(call_25_times, range(4))
    journal.open("go")

    values = [result.get(TIMEOUT) for batch in batches for result in batch]
    assert values == ["synced a"] * 200
    assert len(journal.runs()) == 1


@pytest.mark.core
@no_worker
def test_a_duplicate_of_a_queued_job_sends_no_message(celery_setup):
    first, second = sync.delay("a"), sync.delay("a")

    assert second.id == first.id
    assert second.joined
    assert not getattr(first, "joined", False)
    assert len(celery_setup.queued()) == 1

    celery_setup.start_worker()
    assert second.get(TIMEOUT) == first.get(TIMEOUT) == "synced a"


def test_a_duplicate_of_a_running_job_sends_no_message(celery_setup, redis_server, lock_server):
    first = sync.delay("a", "go")
    journal.wait_started()
    pushes = redis_server.client.info("commandstats")["cmdstat_lpush"]["calls"]

    second = sync.delay("a", "go")

    assert (second.id, second.joined) == (first.id, True)
    assert redis_server.client.info("commandstats")["cmdstat_lpush"]["calls"] == pushes
    journal.open("go")
    assert second.get(TIMEOUT) == "synced a"


def test_other_arguments_and_other_tasks_are_other_jobs(celery_setup):
    results = [sync.delay("a", "go"), sync.delay("b", "go"), audit.delay("a", "go")]

    assert {run.task_id for run in journal.wait_started(count=3)} == {r.id for r in results}
    assert journal.max_overlap() == 3


def test_a_call_that_joins_shares_the_runs_failure(celery_setup):
    first = failing.delay("go")
    journal.wait_started()
    second = failing.delay("go")
    journal.open("go")

    for result in (first, second):
        with pytest.raises(ValueError, match="no such account"):
            result.get(TIMEOUT)
    assert len(journal.runs()) == 1


@pytest.mark.core
@no_worker
def test_raise_names_the_job_while_it_is_queued_or_running(celery_setup):
    first = strict.delay("go")
    with pytest.raises(DuplicateTask) as while_queued:
        strict.delay("go")
    assert len(celery_setup.queued()) == 1

    celery_setup.start_worker()
    journal.wait_started()
    with pytest.raises(DuplicateTask) as while_running:
        strict.delay("go")

    assert while_queued.value.task_id == while_running.value.task_id == first.id
    journal.open("go")
    first.get(TIMEOUT)
    strict.delay("go").get(TIMEOUT)
    assert len(journal.runs()) == 2


@pytest.mark.leaves_keys
def test_each_merge_logs_one_info_line_that_names_the_job_it_joined(app, caplog):
    caplog.set_level(logging.INFO, logger="celery_singleton_lock")
    first = sync.delay("a")
    caplog.clear()

    for _ in range(3):
        sync.delay("a")

    records = logged(caplog)
    assert [(r.levelname, r.action, r.into) for r in records] == [("INFO", "merged", first.id)] * 3
    assert all(first.id in record.message for record in records)


@pytest.mark.core
def test_a_call_made_after_the_result_can_be_read_runs_again(celery_setup):
    for _ in range(150):
        assert sync.delay("a").get(TIMEOUT) == "synced a"

    assert len({run.task_id for run in journal.runs()}) == len(journal.runs()) == 150
    assert journal.max_overlap() == 1


@pytest.mark.core
@pytest.mark.leaves_keys
def test_a_call_for_now_is_not_merged_into_a_call_for_later(celery_setup):
    later = sync.apply_async(["a"], countdown=600)
    now = sync.delay("a")

    assert now.get(TIMEOUT) == "synced a"
    assert now.id != later.id
    assert [run.task_id for run in journal.runs()] == [now.id]
