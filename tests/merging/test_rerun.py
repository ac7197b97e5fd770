"""``on_duplicate="rerun"``: a call during a run queues one follow-up, so no update is missed."""

import random
import time

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import undelivered
from tests.support.lines import in_line


@shared_task(base=SingletonTask, on_duplicate="rerun", unique_on=[])
def reindex(name, fails=False):
    journal.work(name, gate=name)
    if fails:
        raise ValueError(name)
    return name


@shared_task(base=SingletonTask, on_duplicate="rerun")
def quick(document):
    journal.work(document, seconds=0.01)


@shared_task(base=SingletonTask, on_duplicate="rerun", ignore_result=True, locks=["index"])
def quick_with_a_lock(document):
    journal.work(document, seconds=0.01)


@pytest.mark.core
def test_twenty_calls_during_a_run_give_exactly_one_follow_up(celery_setup):
    first = reindex.delay("first")
    journal.wait_started()
    calls = [reindex.delay("follow-up") for _ in range(10)]
    in_line(celery_setup, calls[0])
    calls += [reindex.delay("follow-up") for _ in range(10)]
    journal.open_all()

    assert first.get(TIMEOUT) == "first"
    assert {call.get(TIMEOUT) for call in calls} == {"follow-up"}
    assert [call.joined for call in calls] == [False] + [True] * 19
    assert [run.task_id for run in journal.runs()] == [first.id, calls[0].id]
    assert journal.max_overlap() == 1


def test_a_call_during_the_follow_up_queues_another_also_after_a_failure(celery_setup):
    reindex.delay("first", fails=True)
    journal.wait_started()
    reindex.delay("second")
    journal.open("first")
    journal.wait_started("second")
    third = reindex.delay("third")
    journal.open_all()

    assert third.get(TIMEOUT) == "third"
    assert [run.label for run in journal.runs()] == ["first", "second", "third"]
    assert journal.max_overlap() == 1


@pytest.mark.worker(count=0)
def test_calls_join_a_job_that_is_still_queued(celery_setup):
    assert len({reindex.delay("queued").id for _ in range(5)}) == 1
    assert len(celery_setup.queued()) == 1
    journal.open_all()
    celery_setup.start_worker()
    journal.wait_ended()


@pytest.mark.worker(count=2, concurrency=2)
@pytest.mark.parametrize("name", ["quick", "quick_with_a_lock"])
def test_however_calls_race_with_the_end_of_a_run_a_run_starts_after_the_last(
    celery_setup, redis_server, name
):
    task, chance, last_call = celery_setup.app.tasks[f"{__name__}.{name}"], random.Random(1), {}
    for document in range(30):
        for call in range(4):
            time.sleep(chance.uniform(0, 0.015))
            last_call[document] = time.monotonic()
            if (document + call) % 3:
                task.delay(document)
            else:
                celery_setup.app.send_task(task.name, (document,))

    def missed():
        started = {run.label: run.start for run in journal.runs()}
        return [document for document, at in last_call.items() if started.get(document, 0) < at]

    wait_until(lambda: not missed(), lambda: f"a run after the last call for {missed()}")
    wait_until(lambda: not undelivered(redis_server.client) and not journal.running())
    assert {journal.max_overlap(document) for document in last_call} == {1}
