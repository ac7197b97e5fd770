"""Calls inside kombu's ``producer.batch()``, where a publish is only buffered."""

from contextlib import suppress

import pytest
from celery import shared_task
from kombu import Producer

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_until_settled

pytestmark = [
    pytest.mark.core,
    pytest.mark.worker(count=0),
    pytest.mark.skipif(not hasattr(Producer, "batch"), reason="kombu has batches from 5.7 on"),
]


@shared_task(base=SingletonTask, unique_on=["job"])
def work(job, label=None):
    journal.work(label or job)
    return label or job


def test_a_discarded_batch_leaves_nothing_to_join_replace_or_wait_for(celery_setup, redis_server):
    older = work.apply_async(["latest", "older"], on_duplicate="latest")
    with suppress(KeyError), celery_setup.app.producer_or_acquire() as producer, producer.batch():
        for policy in ("join", "latest", "wait"):
            work.apply_async([policy, "discarded"], on_duplicate=policy, producer=producer)
        raise KeyError
    again = [work.apply_async([policy], on_duplicate=policy) for policy in ("join", "wait")]

    assert [result.joined for result in again] == [False, False]
    celery_setup.start_worker()
    assert [result.get(TIMEOUT) for result in (older, *again)] == ["older", "join", "wait"]
    wait_until_settled(redis_server)
    assert journal.runs("discarded") == []


@pytest.mark.leaves_keys
def test_a_call_can_be_joined_once_its_batch_is_flushed(app):
    with app.producer_or_acquire() as producer, producer.batch() as batch:
        flushed = work.apply_async(["flushed"], producer=producer)
        batch.flush()
        assert work.delay("flushed").id == flushed.id
        with producer.batch():
            nested = work.apply_async(["nested"], producer=producer)
            work.apply_async(["buffered"], producer=producer)
        assert not work.delay("buffered").joined

    assert work.delay("nested").id == nested.id


@pytest.mark.leaves_keys
@on_brokers("classic")
def test_a_broker_that_does_not_buffer_has_the_message_at_once(app, broker):
    with suppress(KeyError), app.producer_or_acquire() as producer, producer.batch():
        sent = work.apply_async(["job"], producer=producer)
        raise KeyError

    assert work.delay("job").id == sent.id
    broker.wait_for(ready=1, unacknowledged=0)
