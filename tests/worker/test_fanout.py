"""Each queue of a fanout exchange gets a job of its own, and runs it once."""

import os

import pytest
from celery import shared_task, signals
from kombu import Exchange, Queue

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.stories import ran_on, wait_for_delivery, work
from tests.worker.brokers.probe import wait_for_pong

pytestmark = pytest.mark.worker(count=0, concurrency=2)


def fed_queue(name):
    return Queue(name, Exchange("news", type="fanout"), routing_key="news")


@signals.celeryd_init.connect
def listen(conf, **_):
    if name := os.environ.get("FED_QUEUE"):
        conf.task_queues = [Queue("celery"), fed_queue(name)]


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[])
def in_turn(label, gate=None):
    return work(label, gate)


def start_workers(celery_setup, *queues):
    workers = [celery_setup.start_worker(env={"FED_QUEUE": name}, wait=False) for name in queues]
    return [worker.wait_ready() and worker for worker in workers]


def publish(*args):
    queue = fed_queue("shared")
    return in_turn.apply_async(args, exchange=queue.exchange, routing_key="news", queue=queue)


@on_brokers("classic")
def test_a_job_of_a_shared_queue_runs_once_though_another_worker_gets_it_again(
    celery_setup, broker
):
    (first,) = start_workers(celery_setup, "shared")
    result = publish("job", "go")
    journal.wait_started("job")
    # Only the second worker is to get the message again.
    celery_setup.app.control.cancel_consumer("shared", reply=True, limit=1, timeout=TIMEOUT)
    (second,) = start_workers(celery_setup, "shared")

    broker.cut()
    wait_for_delivery(second, result)
    wait_until(lambda: first.logs().count("Connected to amqp") > 1, "the first to reconnect")
    journal.open("go")

    broker.wait_for(ready=0, unacknowledged=0, queue="shared")
    assert ran_on("job") == [first.hostname()]


@pytest.mark.parametrize(
    ("broker_server", "other_queue"),
    [("classic", "another"), ("redis", "shared")],  # On Redis even one queue is a broadcast.
    indirect=["broker_server"],
)
def test_each_worker_that_gets_its_own_delivery_runs_it(celery_setup, broker, other_queue):
    workers = start_workers(celery_setup, "shared", other_queue)
    for worker in workers:  # A worker subscribes in its loop's first turn.
        wait_for_pong(worker)

    publish("job")

    journal.wait_ended("job", count=2)
    assert sorted(ran_on("job")) == sorted(worker.hostname() for worker in workers)
    assert in_turn.delay("later").get(TIMEOUT) == "later"
