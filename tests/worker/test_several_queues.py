"""A direct or a topic exchange can put one message into several queues, and each delivery runs."""

import pytest
from celery import shared_task, signals
from kombu import Exchange, Queue

from celery_singleton_lock import SingletonTask, hold
from tests.support import journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.stories import shut_down, wait_until_empty

ORDERS = Exchange("orders", type="topic")
QUEUES = [Queue("billing", ORDERS, "order.*"), Queue("audit", ORDERS, "#")]


@signals.celeryd_init.connect
def listen(conf, **_):
    if __name__ in conf.imports:
        conf.task_queues = QUEUES


@shared_task(base=SingletonTask, on_duplicate="wait", locks=["ledger"], ignore_result=True)
def book():
    journal.work("book")


@on_brokers("redis", "classic")
@pytest.mark.worker(concurrency=2)
def test_both_deliveries_run_once_though_they_wait_through_a_deploy(celery_setup, broker):
    with hold("ledger"):
        book.apply_async(exchange=ORDERS, routing_key="order.paid", queue=QUEUES[0])
        wait_until(lambda: celery_setup.logs().count("] received") == 2, "both deliveries")
        shut_down(celery_setup.worker)
    celery_setup.start_worker()

    journal.wait_ended("book", count=2, timeout=10)
    for queue in QUEUES:
        wait_until_empty(broker, queue.name)
    assert (len(journal.runs("book")), journal.max_overlap()) == (2, 1)
