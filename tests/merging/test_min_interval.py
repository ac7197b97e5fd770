"""``min_interval``: for a while from a good run's start, calls still join it."""

import itertools

import pytest
from celery import shared_task

from celery_singleton_lock import DuplicateTask, SingletonTask
from tests.support import TIMEOUT, journal, wait_until

PERIOD = 1.5


@shared_task(base=SingletonTask, min_interval=600, unique_on=[])
def report(fails=False):
    journal.work()
    if fails:
        raise ValueError("no data yet")
    return len(journal.runs())


@shared_task(base=SingletonTask, min_interval=600, on_duplicate="raise")
def strict_report():
    journal.work()


@shared_task(base=SingletonTask, min_interval=PERIOD * 0.9)
def tick():
    journal.work()


def test_a_call_within_the_interval_gets_the_result_of_the_run_that_has_ended(celery_setup):
    first = report.delay()
    assert first.get(TIMEOUT) == 1

    again = report.delay()
    assert (again.id, again.joined, again.get(TIMEOUT)) == (first.id, True, 1)
    assert celery_setup.app.send_task(report.name).get(TIMEOUT) == 1
    assert len(journal.runs()) == 1


def test_under_raise_a_call_within_the_interval_raises(celery_setup):
    first = strict_report.delay()
    first.get(TIMEOUT)

    with pytest.raises(DuplicateTask) as caught:
        strict_report.delay()
    assert caught.value.task_id == first.id


def test_a_failed_run_does_not_start_the_interval(celery_setup):
    for _ in range(3):
        with pytest.raises(ValueError, match="no data yet"):
            report.delay(fails=True).get(TIMEOUT)

    assert report.delay().get(TIMEOUT) == 4


def test_two_beat_schedulers_give_one_run_per_period(celery_setup):
    schedule = {"tick": {"task": tick.name, "schedule": PERIOD}}
    beats = [celery_setup.start_beat(schedule) for _ in range(2)]
    wait_until(lambda: all(beat.logs().count("Sending due task") >= 3 for beat in beats))
    journal.wait_started(count=3)
    for beat in beats:
        beat.stop()
    tick.delay().get(TIMEOUT)  # This runs the claim of a beat that was killed before it published.

    # A fence is the server's time of the grant, in microseconds, and the interval counts from it.
    gaps = [(b.fence - a.fence) / 1e6 for a, b in itertools.pairwise(journal.runs())]
    assert min(gaps) >= PERIOD * 0.9 - 0.002
    assert "Traceback" not in celery_setup.logs()
