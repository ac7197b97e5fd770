"""One failed run is reported once, however many calls share it."""

import pytest
from celery import shared_task, uuid

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_in_line, wait_until_settled

FOLLOWERS = 5


@shared_task(base=SingletonTask, throws=(KeyError,))
def fails(gate):
    journal.work(gate=gate)
    raise ValueError("no such account")


@shared_task
def alert(request, exc, traceback):
    journal.work("alert", id=request.id)


# Sentry must be set up before Celery's consumer is imported. Another environment gives the worker
# a new interpreter, in place of a fork that has imported it.
@pytest.mark.worker(env={"TEST_TRACER": "sentry"})
@pytest.mark.worker(app="tests.support.sentry_app:app", pool="threads", concurrency=3)
def test_a_failed_run_is_one_sentry_event_and_one_traceback(celery_setup, redis_server):
    first = fails.delay("go")
    journal.wait_started()
    followers = [
        fails.apply_async(["go"], task_id=uuid(), link_error=alert.s()) for _ in range(FOLLOWERS)
    ]
    wait_in_line(celery_setup, *followers)

    journal.open("go")
    wait_until_settled(redis_server)
    later = fails.delay("go")

    for result in (first, *followers, later):
        with pytest.raises(ValueError, match="no such account"):
            result.get(TIMEOUT)
    wait_until_settled(redis_server)
    assert [run.details["id"] for run in journal.runs("sentry")] == [first.id, later.id]
    assert celery_setup.logs().count("Traceback (most recent call last)") == 2
    assert {run.details["id"] for run in journal.runs("alert")} == {each.id for each in followers}
    assert fails.throws == (KeyError,)
