"""To cancel a task, the gevent pool kills its greenlet, and then reports it as a success."""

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
    result = job.apply_async([place], link=callback.s())
    celery_setup.worker.wait()
    celery_setup.start_worker(pool="prefork")

    assert result.get(TIMEOUT / 2) == place
    assert len(journal.runs("body")) == 2
