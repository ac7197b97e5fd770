"""A beat job that is slower than its period neither overlaps nor piles up."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import journal, wait_until
from tests.support.leaks import undelivered

PERIOD, BODY = 0.3, 1.2


@shared_task(base=SingletonTask)
def slow():
    journal.work(seconds=BODY)


@shared_task(base=SingletonTask, on_duplicate="raise")
def slow_and_strict():
    journal.work(seconds=BODY)


@pytest.mark.parametrize(
    ("task", "beat_settings"),
    [
        pytest.param("slow", {}, id="join", marks=pytest.mark.core),
        pytest.param("slow_and_strict", {}, id="raise"),
        pytest.param("slow", {"imports": []}, id="not registered in beat"),
    ],
)
def test_a_slow_beat_job_has_no_overlap_backlog_or_traceback(
    celery_setup, redis_server, task, beat_settings
):
    entry = {"task": f"{__name__}.{task}", "schedule": PERIOD}
    beat = celery_setup.start_beat({"tick": entry}, **beat_settings)
    journal.wait_started(count=3)
    beat.stop()
    started = len(journal.runs())
    wait_until(
        lambda: not undelivered(redis_server.client) and not journal.running(), "the work to drain"
    )

    assert beat.logs().count("Sending due task tick") >= 2 * started
    assert len(journal.runs()) <= started + 1  # a tick may have been on its way
    assert journal.max_overlap() == 1
    assert {run.error for run in journal.runs()} == {None}
    assert "Traceback" not in celery_setup.logs()
