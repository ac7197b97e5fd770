"""``min_interval`` also holds for calls with a countdown, and for followers that need no value."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import shared_task, uuid

from celery_singleton_lock import DuplicateTask, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]

SOON = 0.2


@shared_task(base=SingletonTask, min_interval=120)
def report(label):
    journal.work(label)
    return label


@shared_task(base=SingletonTask, min_interval=120, on_duplicate="raise")
def strict():
    journal.work("strict")


@shared_task(base=SingletonTask, min_interval=0.5)
def brief():
    journal.work("brief")


@shared_task(base=SingletonTask, min_interval=120, ignore_result=True)
def quiet(label):
    journal.work(label)
    return label


@shared_task
def note(*args):
    journal.work("note", args=args)


def test_a_call_for_later_joins_if_it_falls_due_inside_the_interval(celery_setup, redis_server):
    def eta():
        return datetime.now(timezone.utc) + timedelta(seconds=SOON)

    calls = {
        "countdown": lambda label: report.apply_async([label], countdown=SOON),
        "eta": lambda label: report.apply_async([label], eta=eta()),
        "own id": lambda label: report.apply_async([label], countdown=SOON, task_id=uuid()),
        "send_task": lambda label: celery_setup.app.send_task(report.name, [label], countdown=SOON),
    }
    for _ in range(3):
        results = [call(label) for label, call in calls.items()]
        assert [result.get(TIMEOUT) for result in results] == list(calls)
        wait_until_settled(redis_server)
    assert {label: len(journal.runs(label)) for label in calls} == dict.fromkeys(calls, 1)

    strict.delay().get(TIMEOUT)
    with pytest.raises(DuplicateTask):
        strict.apply_async(countdown=SOON)

    first = brief.delay()
    first.get(TIMEOUT)
    outside = brief.apply_async(countdown=0.6)
    outside.get(TIMEOUT)
    assert [run.task_id for run in journal.runs("brief")] == [first.id, outside.id]


@pytest.mark.core
def test_a_follower_that_needs_no_value_does_not_run_inside_the_interval(
    celery_setup, redis_server
):
    calls = {
        "link_error": lambda label: quiet.apply_async([label], link_error=note.s()),
        "own id": lambda label: quiet.apply_async([label], task_id=uuid()),
        "send_task": lambda label: celery_setup.app.send_task(quiet.name, [label]),
        "countdown": lambda label: quiet.apply_async([label], countdown=SOON, link_error=note.s()),
        "ignored by the call": lambda label: report.apply_async(
            [label], ignore_result=True, link_error=note.s()
        ),
        "immutable link": lambda label: quiet.apply_async([label], link=note.si("went on")),
    }
    for _ in range(3):
        for label, call in calls.items():
            call(label)
        quiet.apply_async(["the value"], link=note.s())
        wait_until_settled(redis_server)

    assert {label: len(journal.runs(label)) for label in calls} == dict.fromkeys(calls, 1)
    # Every workflow goes on, with the value if it needs one, and no errback is called.
    notes = sorted(run.details["args"] for run in journal.wait_ended("note", count=6))
    assert notes == [["the value"]] * 3 + [["went on"]] * 3
