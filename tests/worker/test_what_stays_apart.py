"""What belongs to one task, one app or one format does not spill over to the rest of a worker."""

import json
import time
import uuid

import pytest
from celery import shared_task
from kombu import serialization

from celery_singleton_lock import SingletonTask, hold
from tests.support import LONG_TTL, TIMEOUT, journal, wait_until
from tests.support.lines import in_line
from tests.support.stories import deliveries, work

pytestmark = pytest.mark.worker(concurrency=1)


@shared_task(base=SingletonTask, lock_ttl=1)
def never_called():
    pass


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"])
def print_page(name):
    return work(name)


@shared_task
def ordinary(name, gate=None):
    return work(name, gate)


def test_a_tasks_short_lease_is_not_its_workers(celery_setup, redis_server):
    client = redis_server.client
    with hold("printer"):
        result = in_line(celery_setup, print_page.delay("page"))
        ((_, counts_as_dead_at),) = client.zrange("unacked.holders", 0, -1, withscores=True)
        state = json.loads(client.hget("{singleton}:1:lock:printer", "state"))
        (tickets_lapse_at,) = state["waiters"].values()

        for deadline in (counts_as_dead_at, tickets_lapse_at):
            assert deadline / 1000 - time.time() > LONG_TTL / 2

    assert result.get(TIMEOUT) == "page"


BARRED = "application/x-barred"


def load_barred(body):
    journal.work("deserialized")
    return json.loads(body)


serialization.register("barred", json.dumps, load_barred, BARRED)


@pytest.mark.core
def test_a_protocol_1_message_is_read_only_in_a_format_that_the_app_accepts(celery_setup):
    def send(task, name, content_type):
        body = json.dumps({"task": task.name, "id": uuid.uuid4().hex, "args": [name]})
        with celery_setup.app.producer_or_acquire() as producer:
            producer.publish(body, "celery", exchange="", content_type=content_type)

    with hold("printer"):
        for task in (print_page, ordinary):
            send(task, "barred", BARRED)
        send(print_page, "accepted", "application/json")
        celery_setup.wait_for_record("waiting")

    journal.wait_ended("accepted")
    assert [run.label for run in journal.runs()] == ["accepted"]
    assert "Refusing to deserialize untrusted content" in celery_setup.logs()


@pytest.mark.parametrize(
    "apart", [["broker_url", "singleton_lock_url"], ["broker_url"]], ids="+".join
)
def test_a_job_is_not_given_back_for_an_idle_worker_of_another_app(
    celery_setup, redis_server, apart
):
    def announced_as_idle():
        return redis_server.client.pubsub_channels("*:idle:*")

    settings = {"singleton_lock_url": redis_server.url}
    settings |= dict.fromkeys(apart, redis_server.url.removesuffix("/0") + "/1")
    with hold("printer"):
        result = in_line(celery_setup, print_page.delay("page"))
        ordinary.delay("long", gate="go")
        journal.wait_started("long")
        wait_until(lambda: not announced_as_idle(), "the worker to be busy")
        celery_setup.start_worker(settings=settings)
        wait_until(announced_as_idle, "the other app's worker to be idle")
    looks = redis_server.client.info("commandstats").get("cmdstat_publish", {"calls": 0})["calls"]
    wait_until(
        lambda: redis_server.client.info("commandstats")["cmdstat_publish"]["calls"] > looks + 10,
        "the busy worker to look for an idle one several times",
    )
    journal.open("go")

    assert result.get(TIMEOUT) == "page"
    assert deliveries(celery_setup, result) == 1
