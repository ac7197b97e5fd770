"""A message that had to wait arrives as it was sent, and on the queue that it was sent to."""

import time

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.lines import LONG_TTL, in_line
from tests.support.stories import ran_on, shut_down, wait_until_empty, work

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=1)]

#: The default from RabbitMQ 4.0.
DELIVERY_LIMIT = 20


def describe(request):
    properties = ("app_id", "message_id", "delivery_mode", "priority", "reply_to")
    headers = ("tenant", "headers", "argsrepr", "parent_id", "retries", "timelimit")
    return {
        **{name: request.properties.get(name) for name in properties},
        **{name: request.get(name) for name in headers},
        "routing_key": request.delivery_info["routing_key"],
    }


@shared_task(base=SingletonTask, bind=True, locks=["printer"])
def with_a_lock(self, label):
    work(label)
    return describe(self.request)


@shared_task(base=SingletonTask, bind=True)
def with_no_lock(self, label):
    work(label)
    return describe(self.request)


def send(task, label, **options):
    return task.apply_async(
        [label],
        headers={"tenant": "north", "headers": {"sentry-trace": "1"}},
        app_id="shop",
        message_id="order 7",
        delivery_mode=1,
        priority=3,
        argsrepr="(hidden)",
        time_limit=100,
        **options,
    )


def test_a_message_arrives_as_sent_after_a_line_a_restart_or_an_outage(
    celery_setup, broker, lock_proxy
):
    as_sent = send(with_a_lock, "at once").get(TIMEOUT)
    assert (as_sent["tenant"], as_sent["app_id"], as_sent["delivery_mode"]) == ("north", "shop", 1)

    with hold("printer"):
        restarted = in_line(celery_setup, send(with_a_lock, "restart"))
        shut_down(celery_setup.worker)
        celery_setup.start_worker()
        lined_up = in_line(celery_setup, send(with_a_lock, "line"))
    assert restarted.get(TIMEOUT) == as_sent
    assert lined_up.get(TIMEOUT) == as_sent

    lock_proxy.refuse()
    delayed = in_line(celery_setup, send(with_no_lock, "outage"))
    lock_proxy.heal()
    assert delayed.get(TIMEOUT) == as_sent

    wait_until_empty(broker)
    assert sorted(run.label for run in journal.runs()) == ["at once", "line", "outage", "restart"]


LIMITED = {"queue_arguments": {"x-queue-type": "quorum", "x-delivery-limit": DELIVERY_LIMIT}}


@pytest.mark.worker(count=0)
@pytest.mark.settings(task_queues={"celery": LIMITED | {"routing_key": "celery"}})
@on_brokers("quorum")
def test_a_waiter_is_not_lost_to_the_delivery_limit(celery_setup, broker):
    restarts = 3
    with hold("printer"):
        result = with_a_lock.delay("waiter")
        with celery_setup.app.connection_for_read() as connection:  # as earlier deploys did
            channel = connection.default_channel
            for _ in range(DELIVERY_LIMIT + 1 - restarts):
                message = wait_until(lambda: channel.basic_get("celery"), "the message")
                channel.basic_reject(message.delivery_tag, requeue=True)
        for _ in range(restarts):
            worker = celery_setup.start_worker()
            worker.wait_for_log(f"[{result.id}] received")
            shut_down(worker)
    celery_setup.start_worker()

    result.get(TIMEOUT)
    wait_until_empty(broker)
    assert len(journal.runs()) == 1


#: With a topic exchange, Celery has the broker hold a message that has a countdown.
TOPIC = LIMITED | {"exchange": "tasks", "exchange_type": "topic"}


@pytest.mark.worker(count=0)
@pytest.mark.settings(task_queues={q: TOPIC | {"routing_key": q} for q in ("celery", "gpu")})
@on_brokers("quorum")
def test_a_waiter_stays_on_its_own_queue(celery_setup, broker, lock_proxy):
    gpu = celery_setup.start_worker(args=["--queues=gpu"])
    celery_setup.start_worker(args=["--queues=celery"])
    with hold("printer"):
        lined_up = in_line(celery_setup, with_a_lock.apply_async(["line"], queue="gpu"))
        lock_proxy.refuse()
        delayed = in_line(celery_setup, with_no_lock.apply_async(["outage"], queue="gpu"))
        time.sleep(2)  # for the worker to publish them again with a countdown, if it does
        lock_proxy.heal()
        delayed.get(TIMEOUT)
    lined_up.get(TIMEOUT)

    assert ran_on("line") == ran_on("outage") == [gpu.hostname()]
