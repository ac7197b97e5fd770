"""``self.lease`` is the real lease or an error, and a body's threads count as that body."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonError, SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.apps import make_app
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]

REFUSED = "refused"


def look(task):
    try:
        return {"held": task.lease.held, "fence": task.lease.fence}
    except SingletonError:
        return REFUSED


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function, *args).result()


@shared_task(base=SingletonTask, bind=True)
def looks(self, name=None, together=1):
    with journal.record("looks"):
        journal.wait_started("looks", count=together)
        seen = look(self), in_a_thread(look, self)
        journal.work("has looked")
        journal.wait_started("has looked", count=together)
    return seen


@shared_task(base=SingletonTask, bind=True, max_hold=0.2, lock_ttl=1, on_lock_lost="continue")
def looks_too_late(self):
    wait_until(lambda: not self.lease.held, "the lease to end")
    return look(self), in_a_thread(look, self)


@shared_task(base=SingletonTask, bind=True)
def bare(self):
    return look(self)


@shared_task(base=SingletonTask)
def looks_at_another_task():
    return look(bare)


@shared_task(base=SingletonTask, bind=True)
def goes_on(self):
    journal.work("goes on")
    if len(journal.runs("goes on")) == 1:
        return in_a_thread(lambda: self.delay().id)
    return "the successor ran"


@shared_task(base=SingletonTask, bind=True, on_duplicate="raise", ignore_result=True)
def goes_on_strictly(self):
    journal.work("strictly")
    if len(journal.runs("strictly")) == 1:
        in_a_thread(self.delay)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_helper_thread_gets_its_own_runs_lease_or_an_error(celery_setup):
    side_by_side = [looks.delay(name, together=2) for name in "ab"]
    seen = [result.get(TIMEOUT) for result in [*side_by_side, looks_too_late.delay()]]

    assert [in_the_body["held"] for in_the_body, _ in seen] == [True, True, False]
    for in_the_body, in_the_thread in seen:
        assert in_the_thread in (in_the_body, REFUSED)
    assert looks_at_another_task.delay().get(TIMEOUT) == REFUSED


def test_a_thread_of_a_direct_call_gets_its_lease_or_an_error(app):
    in_the_body, in_the_thread = looks()

    assert in_the_body["held"]
    assert in_the_thread in (in_the_body, REFUSED)


def test_outside_any_body_there_is_no_lease(app):
    assert look(bare) == REFUSED
    assert bare()["held"]
    assert look(bare) == bare.run() == REFUSED


def test_eager_mode_has_a_stand_in():
    make_app({"broker_url": "memory://", "task_always_eager": True})

    assert bare.delay().get()["held"]


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_call_from_a_thread_of_a_body_is_not_merged_into_that_run(celery_setup):
    first = goes_on.delay()
    successor = first.get(TIMEOUT)

    assert successor != first.id
    assert goes_on.AsyncResult(successor).get(TIMEOUT) == "the successor ran"

    goes_on_strictly.delay()
    journal.wait_ended("strictly", count=2)
