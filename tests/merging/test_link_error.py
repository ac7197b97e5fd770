"""``link_error`` changes nothing about which calls run."""

import pytest
from celery import shared_task

from celery_singleton_lock import DuplicateTask, SingletonTask
from tests.support import journal
from tests.support.deliveries import wait_in_line, wait_until_settled
from tests.support.lines import LONG_TTL

pytestmark = pytest.mark.settings(singleton_lock_ttl=LONG_TTL)


@shared_task(base=SingletonTask, ignore_result=True)
def fails_unstored(size):
    journal.work(f"body {size}", gate=f"go {size}")
    raise KeyError("x" * size, 7)


@shared_task(base=SingletonTask, on_duplicate="raise")
def refuses():
    pass


@shared_task
def alert(request, exc, traceback):
    journal.work("alert", id=request.id, error=type(exc).__name__, error_args=exc.args)


def test_a_failure_that_no_backend_stores_is_one_run_and_an_errback_for_each_call(
    celery_setup, redis_server
):
    def errors_of_three_duplicates(size):
        fails_unstored.delay(size)
        journal.wait_started(f"body {size}")
        before = len(journal.runs("alert"))
        followers = [fails_unstored.apply_async([size], link_error=alert.s()) for _ in range(3)]
        wait_in_line(celery_setup, *followers)
        journal.open(f"go {size}")
        alerts = [run.details for run in journal.wait_ended("alert", count=before + 3)[before:]]
        assert len(journal.runs(f"body {size}")) == 1
        assert {each["id"] for each in alerts} == {each.id for each in followers}
        return [(each["error"], each["error_args"]) for each in alerts]

    assert errors_of_three_duplicates(1) == [("KeyError", ["x", 7])] * 3
    assert errors_of_three_duplicates(100_000) == [("KeyError", ["('" + "x" * 298])] * 3
    wait_until_settled(redis_server)


@pytest.mark.leaves_keys
def test_under_raise_a_duplicate_with_an_errback_is_refused(app, redis_server):
    first = refuses.apply_async(link_error=alert.s())

    with pytest.raises(DuplicateTask, match=first.id):
        refuses.apply_async(link_error=alert.s())
    assert redis_server.client.llen("celery") == 1
