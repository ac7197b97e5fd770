"""On a broker that cannot take a message back, such as SQS, no waiter is held.

Everything here talks to a moto server of the test's own.
"""

import os
import sys
import time

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from harness import Process, release_port, reserve_port
from harness.ports import HOST
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line
from tests.support.lines import LONG_TTL
from tests.support.stories import numbers_run, values, work

pytestmark = pytest.mark.worker(concurrency=2)

REGION = "us-east-1"
VISIBILITY_TIMEOUT = 2
#: A message that is held soon comes again on the first, and blocks all behind it on the second.
QUEUES = {
    "jobs": {"VisibilityTimeout": str(VISIBILITY_TIMEOUT)},
    "jobs.fifo": {"VisibilityTimeout": "600", "FifoQueue": "true"},
}


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"])
def print_page(number):
    return work(number)


@shared_task(base=SingletonTask)
def long_job():
    return work("long", gate="go")


@shared_task
def unrelated():
    return work("unrelated")


@pytest.fixture
def sqs(monkeypatch):
    """A client of a new moto server. No process of the test can find a real account."""
    import boto3

    port = reserve_port()
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "--host", HOST, "--port", port]
    with Process(command, name="moto", ready_line="Running on"):
        yield boto3.Session().client("sqs", endpoint_url=f"http://{HOST}:{port}")
    release_port(port)


@pytest.fixture(params=QUEUES)
def queue_url(request, sqs):
    url = sqs.create_queue(QueueName=request.param, Attributes=QUEUES[request.param])["QueueUrl"]
    assert url.startswith(f"{sqs.meta.endpoint_url}/")  # A worker sends its requests to this URL.
    return url


@pytest.fixture
def extra_settings(sqs, queue_url, redis_server):
    name = queue_url.rpartition("/")[2]
    return {
        "broker_url": sqs.meta.endpoint_url.replace("http://", "sqs://test:test@"),
        "broker_transport_options": {
            "region": REGION,
            "is_secure": False,
            "predefined_queues": {name: {"url": queue_url}},
            "wait_time_seconds": 1,
            "polling_interval": 0.1,
        },
        "task_default_queue": name,
        "worker_enable_remote_control": False,
        "singleton_lock_url": redis_server.url,
    }


def messages(sqs, queue_url):
    counts = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=["All"])["Attributes"]
    return sum(int(count) for name, count in counts.items() if name.startswith("Approximate"))


def test_waiters_block_nothing_and_each_job_runs_once(celery_setup, sqs, queue_url):
    running = long_job.delay()
    journal.wait_started("long")
    with hold("printer", ttl=LONG_TTL):
        results = [print_page.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)

        assert unrelated.delay().get(TIMEOUT) == "unrelated"
        time.sleep(2 * VISIBILITY_TIMEOUT)
    journal.open("go")

    assert values([running, *results]) == ["long", 0, 1, 2]
    wait_until(lambda: not messages(sqs, queue_url), "the queue to empty", interval=0.2)
    assert sorted(numbers_run()) == [0, 1, 2]
    assert len(journal.runs("long")) == len(journal.runs("unrelated")) == 1
