"""A worker whose kombu is not as the brokers' patches expect says so once, and still works."""

import os

import kombu
import pytest
from celery import shared_task, signals
from celery.worker.consumer import Consumer

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal
from tests.support.brokers import on_brokers
from tests.support.stories import shut_down, values, wait_for_delivery

pytestmark = pytest.mark.worker(count=0, concurrency=2)


def consume_past_the_patch(queue, consumer_tag="", callback=None, no_ack=None, nowait=False):
    """As a later kombu might, it does not look ``basic_consume`` up on the channel itself."""
    return type(queue.channel).basic_consume(
        queue.channel,
        queue=queue.name,
        no_ack=queue.no_ack if no_ack is None else no_ack,
        consumer_tag=consumer_tag,
        callback=callback,
        nowait=nowait,
    )


@signals.celeryd_init.connect
def change_kombu(**_):
    change = os.environ.get("CHANGE_KOMBU")
    if change == "bypass":
        kombu.Queue.consume = consume_past_the_patch
    elif change == "removed name":
        del Consumer.cancel_task_queue


@shared_task(base=SingletonTask, locks=["printer"])
def job(number):
    journal.work()
    return number


@shared_task
def ordinary():
    return "done"


def assert_takes_the_plain_path(celery_setup, broker, change, cause):
    worker = celery_setup.start_worker(env={"CHANGE_KOMBU": change})
    with hold("printer"):
        results = [job.delay(number) for number in range(2)]
        wait_for_delivery(celery_setup, *results, count=2)  # Each has been published again.
        assert ordinary.delay().get(TIMEOUT) == "done"
        assert journal.runs() == []

    assert values(results) == [0, 1]
    broker.wait_for(ready=0, unacknowledged=0)
    shut_down(worker)
    assert len(journal.runs()) == 2
    (warning,) = worker.records("plain_path")
    assert cause in warning.message
    assert not worker.records("bug")


@on_brokers("redis", "classic")
def test_deliveries_that_bypass_the_library(celery_setup, broker):
    assert_takes_the_plain_path(celery_setup, broker, "bypass", "without calling it")


@on_brokers("classic")
def test_a_name_that_is_gone(celery_setup, broker):
    assert_takes_the_plain_path(celery_setup, broker, "removed name", "has no cancel_task_queue")
