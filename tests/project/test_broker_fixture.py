"""The ``broker`` fixture gives a test the broker that it names, and counts its messages."""

import pytest
from celery import shared_task
from celery.worker.control import inspect_command

from tests.support import TIMEOUT, journal


@shared_task(acks_late=True)
def job():
    journal.work(gate="go")


@inspect_command()
def prefetch_is_global(state):
    return state.consumer.qos_global


@pytest.mark.worker(concurrency=1, args=["--prefetch-multiplier=2"])
def test_messages_are_counted(celery_setup, broker):
    results = [job.delay() for _ in range(5)]
    broker.wait_for(ready=3, unacknowledged=2)
    if broker.kind in {"quorum", "per-consumer"}:
        (reply,) = celery_setup.app.control.broadcast(
            "prefetch_is_global", reply=True, limit=1, timeout=TIMEOUT
        )
        assert list(reply.values()) == [False]
    journal.open("go")
    for result in results:
        result.get(TIMEOUT)
    broker.wait_for(ready=0, unacknowledged=0)
