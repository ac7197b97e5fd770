"""Celery calls an errback on the spot. One that needs a taken lock runs later, as a job."""

import os
import signal

import pytest
from billiard import current_process
from celery import shared_task
from celery.exceptions import WorkerLostError

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import is_alive, wait_until_settled
from tests.support.lines import LONG_TTL
from tests.support.time_limits import AwaitsTheBody

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=1)]


@shared_task(base=SingletonTask, locks=["account"], time_limit=0.5, Request=AwaitsTheBody)
def hangs(order):
    journal.work("hangs", gate="never")


@shared_task(base=SingletonTask, locks=["account"])
def fails_under_the_lock(order):
    raise ValueError(f"no order {order}")


@shared_task
def fails(order):
    raise ValueError(f"no order {order}")


@shared_task
def dies(order):
    os.kill(os.getpid(), signal.SIGKILL)


@shared_task
def other():
    return "ran"


def note(label, request, exc, traceback, **more):
    failure = {"id": request.id, "task": request.task, "args": request.args}
    error = {"error": type(exc).__name__, "error_args": exc.args, "traceback": traceback}
    journal.work(label, **failure, **error, **more)


@shared_task(base=SingletonTask, locks=["account"])
def clean_up(request, exc, traceback, reason=None):
    note("clean up", request, exc, traceback, reason=reason)


@shared_task(base=SingletonTask, locks=["account"], unique_on=[])
def one_job_for_all(request, exc, traceback):
    note("one job", request, exc, traceback)


def identity_that_kills_a_child():
    """The first pool child that asks dies, and so has not yet been granted the job's lock."""
    if current_process().name.startswith("ForkPoolWorker") and not journal.runs("death"):
        journal.work("death")
        os.kill(os.getpid(), signal.SIGKILL)
    return "the same"


@shared_task(base=SingletonTask, unique_on=identity_that_kills_a_child)
def dies_before_its_grant():
    return "ran"


@shared_task
def slow_errback(request, exc, traceback):
    journal.work("errback", gate="go")


def failures(label):
    return {run.details["id"]: run.details for run in journal.ended(label)}


def test_an_errback_after_a_time_limit_runs_once_the_killed_body_has_let_go(
    celery_setup, redis_server
):
    result = hangs.apply_async([7], link_error=clean_up.s())
    (body,) = journal.wait_started("hangs")

    wait_until(lambda: not is_alive(body.pid), "the time limit to end the body")
    assert other.delay().get(TIMEOUT) == "ran"
    journal.wait_ended("clean up")
    wait_until_settled(redis_server)

    for run in journal.runs("clean up"):  # Celery itself may call the errback twice.
        assert run.pid != celery_setup.worker.pid
        assert run.fence > body.fence
        assert (run.details["id"], run.details["task"]) == (result.id, hangs.name)
        assert (run.details["args"], run.details["error"]) == ([7], "TimeLimitExceeded")


def test_errbacks_wait_for_another_holder_without_blocking_the_worker(celery_setup, redis_server):
    with hold("account", app=celery_setup.app):
        in_a_child = [
            fails.apply_async([order], link_error=[clean_up.s(reason="mine"), one_job_for_all.s()])
            for order in (1, 2)
        ]
        assert other.delay().get(TIMEOUT) == "ran"
        in_the_main_process = dies.apply_async([3], link_error=clean_up.s("positional"))
        wait_until(in_the_main_process.ready, "the death to be noticed")
        assert other.delay().get(TIMEOUT) == "ran"
        assert journal.runs("clean up") == journal.runs("one job") == []
    wait_until(lambda: len(failures("clean up")) == 3, "an errback for each failure")
    wait_until_settled(redis_server)

    for order, result in enumerate(in_a_child, 1):
        seen = failures("clean up")[result.id]
        assert (seen["args"], seen["reason"]) == ([order], "mine")
        assert (seen["error"], seen["error_args"]) == ("ValueError", [f"no order {order}"])
        assert "in fails" in seen["traceback"]
    seen = failures("clean up")[in_the_main_process.id]
    assert (seen["error"], seen["reason"]) == ("WorkerLostError", "positional")
    # Errbacks are never merged, even where their identity is the same.
    assert set(failures("one job")) == {result.id for result in in_a_child}


def test_an_errback_on_the_failed_jobs_own_lock_runs_once(celery_setup, redis_server):
    result = fails_under_the_lock.apply_async([7], link_error=clean_up.s())
    journal.wait_ended("clean up")
    wait_until_settled(redis_server)

    (run,) = journal.runs("clean up")
    assert (run.details["id"], run.details["error_args"]) == (result.id, ["no order 7"])


def test_no_call_joins_a_job_that_failed_before_its_grant_while_its_errback_runs(celery_setup):
    failed = dies_before_its_grant.apply_async(link_error=slow_errback.s())
    with pytest.raises(WorkerLostError):
        failed.get(TIMEOUT)
    journal.wait_started("errback")

    again = dies_before_its_grant.delay()
    journal.open("go")

    assert again.get(TIMEOUT) == "ran"
