"""``"restart"``: a new call stops the running body, and starts only once that has stopped."""

import asyncio
import sys
import time

import pytest
from celery import chain, shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal
from tests.support.command_line import cli

RESTART = {"base": SingletonTask, "on_duplicate": "restart", "unique_on": [], "bind": True}
pytestmark = pytest.mark.worker(concurrency=3)


@shared_task(**RESTART, autoretry_for=(Exception,), default_retry_delay=0, on_lock_lost="continue")
def build(self, commit, checks=False):
    with journal.record("build", commit=commit):
        try:
            while not journal.is_open("done"):
                if checks:
                    self.lease.check()
                time.sleep(0.02)
        except Exception:
            journal.work("swallowed")
        finally:
            journal.work("cleaning", seconds=0.2)
    return commit


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_each_push_stops_the_build_and_the_last_one_finishes(celery_setup, pool):
    results = [build.delay(0, pool == "threads")]
    for commit in (1, 2):
        journal.wait_started("build", count=commit)
        results.append(build.delay(commit, pool == "threads"))
    results += [build.delay(commit, pool == "threads") for commit in range(3, 8)]
    for result in results[:-1]:
        with pytest.raises(TaskRevokedError):
            result.get(TIMEOUT)
    journal.open("done")

    assert results[-1].get(TIMEOUT) == 7
    builds = journal.wait_ended("build", count=len(journal.runs("build")))
    assert journal.max_overlap("build") == 1
    assert {run.retries for run in builds} == {0}
    assert len(journal.ended("cleaning")) == len(builds)
    assert journal.runs("swallowed") == []


@shared_task(**RESTART)
def checks_first(self, commit):
    with journal.record("build"):
        try:
            while self.lease.held and not commit:  # It never yields, so no interruption gets in.
                pass
            self.lease.check()
        finally:
            journal.work("cleaning", seconds=0.2)


@pytest.mark.worker(pool="gevent")
def test_a_body_that_has_checked_is_not_stopped_again_in_its_cleanup(celery_setup):
    checks_first.delay(0)
    journal.wait_started("build")

    checks_first.delay(1).get(TIMEOUT)

    assert [run.error for run in journal.runs("cleaning")] == [None, None]


def test_a_step_of_a_workflow_is_not_stopped(celery_setup):
    step = chain(build.si("step")).apply_async(link=build.si("next"))
    journal.wait_started("build")
    newer = build.delay("newer")
    celery_setup.wait_for_record("waiting", task_id=newer.id)
    time.sleep(1)  # A body is stopped within this time.
    journal.open("done")

    assert step.get(TIMEOUT) == "step"


@shared_task(**RESTART)
def stubborn(self, how):
    async def in_a_task_group():
        async def part():
            while True:
                self.lease.check()
                await asyncio.sleep(0.02)

        async with asyncio.TaskGroup() as parts:
            parts.create_task(part())

    journal.work(how)
    if how == "holds":
        with hold("taken", wait=600):
            pass
    elif how == "group":
        asyncio.run(in_a_task_group())


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs asyncio.TaskGroup")
@pytest.mark.parametrize(("pool", "how"), [("prefork", "holds"), ("threads", "group")])
def test_a_body_is_stopped_while_it_waits_for_a_lock_or_a_task_group(celery_setup, how):
    with hold("taken"):
        first = stubborn.delay(how)
        journal.wait_ended(how)
        stubborn.delay("ends").get(TIMEOUT)

    with pytest.raises(TaskRevokedError):
        first.get(TIMEOUT)


def test_neither_a_call_that_asks_for_latest_nor_one_to_a_paused_task_stops_it(celery_setup):
    first = build.delay(0)
    journal.wait_started("build")
    build.apply_async([1], on_duplicate="latest")
    time.sleep(1)  # A body is stopped within this time.
    cli(celery_setup.app, "pause", build.name)
    last = build.delay(2)
    time.sleep(1)
    journal.open("done")

    assert first.get(TIMEOUT) == 0
    cli(celery_setup.app, "resume", build.name)
    assert last.get(TIMEOUT) == 2
