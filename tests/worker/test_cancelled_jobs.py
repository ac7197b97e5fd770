"""At a cold shutdown Celery cancels the running jobs. Each still ends with its own outcome."""

import os
import signal
import time

import pytest
from celery import shared_task, signals

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal


def shut_down_in(place, here):
    """A signal's handler runs in whichever greenlet is running, and a cold shutdown kills it."""
    if place == here and not journal.is_open("once"):
        journal.open("once")
        os.kill(os.getpid(), signal.SIGQUIT)
        time.sleep(TIMEOUT)


@shared_task(base=SingletonTask, acks_late=True)
def job(place):
    journal.work("body")
    shut_down_in(place, "body")
    return place


@shared_task
def callback(value):
    return value


def between_the_body_and_its_result(sender, body, **_):
    if sender == f"{__name__}.callback":
        shut_down_in(body[0][0], "callbacks")


@signals.worker_init.connect
def listen(sender, **_):
    if __name__ in sender.app.conf.imports:
        signals.before_task_publish.connect(between_the_body_and_its_result)


@pytest.mark.worker(pool="gevent")
@pytest.mark.parametrize("place", ["body", "callbacks"])
def test_a_job_that_is_killed_before_its_result_is_stored_runs_again(celery_setup, place):
    """The gevent pool kills the job's greenlet, and then reports it as a success."""
    result = job.apply_async([place], link=callback.s())
    celery_setup.worker.wait()
    celery_setup.start_worker(pool="prefork")

    assert result.get(TIMEOUT / 2) == place
    assert len(journal.runs("body")) == 2


@shared_task(base=SingletonTask)
def fails():
    journal.work("fails", gate="fail")
    raise ValueError("its own failure")


@pytest.mark.leaves_keys
@pytest.mark.worker(pool="prefork")
@pytest.mark.settings(worker_soft_shutdown_timeout=3)
def test_a_job_that_fails_during_a_soft_shutdown_keeps_its_failure(celery_setup):
    """The main process sleeps meanwhile, and then cancels a job that it takes to be running."""
    result = fails.delay()
    journal.wait_started("fails")
    celery_setup.worker.begin_cold_shutdown()
    celery_setup.wait_for_log("Initiating Soft Shutdown")

    journal.open("fail")
    celery_setup.worker.wait()

    assert result.state == "FAILURE"
