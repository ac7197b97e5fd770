"""A copy arrives as the original was sent, in the same queue only."""

import time
from datetime import datetime

import pytest
from celery import signals
from kombu import Exchange, Queue

from harness import Proxy
from tests.support import journal, wait_until
from tests.support.brokers import on_brokers
from tests.worker.brokers.probe import (
    SETTINGS,
    arrivals,
    ask,
    pause,
    replace_with_copy,
    send_waiters,
    waiter,
)

pytestmark = [
    pytest.mark.settings(
        imports=[*SETTINGS["imports"], __name__],
        probe_keeps_bodies=True,
        accept_content=["json", "pickle"],
    ),
    pytest.mark.worker(count=0, concurrency=1),
    pytest.mark.leaves_keys,
]


def note_publish(headers, **_):
    if headers.get("watched"):
        journal.work("published")


@signals.worker_init.connect
def listen(sender, **_):
    if __name__ in sender.app.conf.imports:
        signals.before_task_publish.connect(note_publish)


def copies_queue(broker):
    return "celery" if broker.kind == "redis" else "celery.singleton"


def take(app, queue):
    with app.connection_for_write() as connection:
        source = Queue(queue, no_declare=True)(connection.default_channel)
        return wait_until(lambda: source.get(no_ack=True, accept=["json", "pickle"]), "a message")


def described(message):
    varying = {"delivery_tag", "delivery_info", "application_headers", "expiration"}
    varying |= {"x-delivery-count", "singleton_moved"}
    properties = {key: value for key, value in message.properties.items() if key not in varying}
    headers = {key: value for key, value in message.headers.items() if key not in varying}
    return message.payload, message.content_type, headers, properties


@on_brokers("redis", "classic", "quorum")
def test_a_copy_has_everything_and_goes_to_one_queue(celery_setup, broker):
    app, worker = celery_setup.app, celery_setup.start_worker()
    topic = Exchange("everything", "topic")
    with app.connection_for_write() as connection:
        other = Queue("other", topic, "#")(connection.default_channel)
        other.declare()
        app.amqp.queues["celery"](connection.default_channel).bind_to(topic, "#")
        waiter.apply_async(
            ["é", b"\xff"],
            task_id="sent",
            exchange=topic,
            exchange_type="topic",
            routing_key="a.b",
            declare=[topic],
            serializer="pickle",
            compression="gzip",
            priority=3,
            app_id="shop",
            message_id="m1",
            delivery_mode=1,
            expiration=600,
            headers={"headers": {"trace": "t"}, "watched": True},
        )
    payload, content_type, headers, properties = described(take(app, "other"))
    arrivals(worker, 1)
    pause(worker)

    assert replace_with_copy(worker, "sent", {"new": 1})

    copy = take(app, copies_queue(broker))
    assert described(copy) == (payload, content_type, headers | {"new": 1}, properties)
    assert "expiration" not in copy.properties
    broker.wait_for(ready=0, unacknowledged=0)
    assert broker.counts("other") == (0, 0)
    assert journal.runs("published") == []  # No receiver in the worker has had a say.


def close_connections_that_ask_for_confirms(broker):
    closed = broker.control.evaluate(
        '[rabbit_networking:close_connection(Connection, "by a test") || '
        "[{_, Connection}, {_, true}, {_, Vhost}] <- "
        f'rabbit_channel:info_all([connection, confirm, vhost]), Vhost =:= <<"{broker.vhost}">>]'
    )
    assert closed == "[ok]"


@on_brokers("redis", "classic")
def test_it_survives_a_dead_connection(celery_setup, broker):
    with Proxy(broker.proxy.target_port) as writing:
        worker = celery_setup.start_worker(settings={"broker_write_url": broker.url(writing.port)})
        first, second = send_waiters(2)
        arrivals(worker, 2)
        pause(worker)
        assert replace_with_copy(worker, first)
        writing.cut()
        if broker.kind != "redis":
            close_connections_that_ask_for_confirms(broker)
        assert replace_with_copy(worker, second, countdown=50)

    assert take(celery_setup.app, copies_queue(broker)).headers["eta"] is None
    eta = datetime.fromisoformat(take(celery_setup.app, copies_queue(broker)).headers["eta"])
    assert 0 < eta.timestamp() - time.time() <= 50


@on_brokers("classic")
def test_a_message_is_kept_if_the_broker_refuses_its_copy(celery_setup, broker):
    worker = celery_setup.start_worker()
    ids = send_waiters(2)
    arrivals(worker, 2)
    pause(worker)
    broker.set_policy("singleton$", max_length=1, overflow="reject-publish")

    assert [replace_with_copy(worker, each) for each in ids] == [True, False]
    assert ask(worker, "has", *ids) == [False, True]
    assert len(worker.records("not_published")) == 1


@on_brokers("quorum")
@pytest.mark.settings(task_default_exchange_type="topic")
def test_a_copy_of_a_natively_delayed_message_forgets_that_way(celery_setup, broker):
    worker = celery_setup.start_worker()
    waiter.apply_async(task_id="sent", countdown=1.5)
    arrivals(worker, 1)
    pause(worker)

    assert replace_with_copy(worker, "sent")

    assert not [
        name for name in take(celery_setup.app, "celery.singleton").headers if "death" in name
    ]
