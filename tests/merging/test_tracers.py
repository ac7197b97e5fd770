"""Tracers such as Sentry wrap tasks and add headers. Locking and merging must not notice."""

import functools
import os

import pytest
from celery import shared_task, signals

from celery_singleton_lock import SingletonTask
from celery_singleton_lock.config.headers import HEADER
from tests.merging.workers import frozen
from tests.support import TIMEOUT, journal, max_overlap
from tests.support.deliveries import wait_in_line

pytestmark = pytest.mark.core

NESTED = {"headers": {"trace": "1"}}


@shared_task(base=SingletonTask)
def job(label):
    journal.work(label, gate="go")


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], ignore_result=True)
def save(label):
    journal.work(label)


@shared_task(base=SingletonTask, ignore_result=True)
def quiet():
    journal.work("quiet")


def around(call):
    @functools.wraps(call)
    def traced(*args, **kwargs):
        journal.work("traced")
        return call(*args, **kwargs)

    return traced


@signals.worker_init.connect
def trace(sender, **_):
    cls = type(sender.app.tasks[job.name]) if "TRACE_BY" in os.environ else None
    if os.environ.get("TRACE_BY") == "wrapping":
        cls.__call__ = around(cls.__call__)
    elif cls:
        cls.add_around("__call__", around)


@pytest.mark.worker(count=0)
@pytest.mark.parametrize("how", ["wrapping", "annotation"])
def test_a_task_whose_call_is_wrapped_later_still_locks(celery_setup, how):
    celery_setup.start_worker(env={"TRACE_BY": how})
    first = celery_setup.app.send_task(job.name, ["job"])
    journal.wait_started("job")
    second = celery_setup.app.send_task(job.name, ["job"])
    wait_in_line(celery_setup, second)
    journal.open("go")

    assert (first.get(TIMEOUT), second.get(TIMEOUT)) == (None, None)
    assert journal.runs("traced")
    assert (len(journal.runs("job")), max_overlap(journal.runs("job"))) == (1, 1)


def test_a_header_named_headers_does_not_hide_the_envelope(celery_setup):
    with frozen(celery_setup.worker):
        save.apply_async(["old"], countdown=1, headers=NESTED)
        newest = save.apply_async(["new"], countdown=2, headers=NESTED)

    assert [run.task_id for run in journal.wait_ended()] == [newest.id]


def test_a_message_that_lost_its_envelope_does_not_join_its_own_claim(celery_setup):
    def strip(headers, **_):
        headers.pop(HEADER)

    signals.before_task_publish.connect(strip)
    try:
        celery_setup.worker.freeze()  # until the claim is confirmed
        quiet.delay()
        celery_setup.worker.thaw()
    finally:
        signals.before_task_publish.disconnect(strip)

    assert len(journal.wait_ended("quiet")) == 1
