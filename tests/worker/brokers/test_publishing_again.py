"""A copy arrives as the original was sent, in the same queue only."""

import time
from datetime import datetime

import pytest
from celery import signals
from kombu import Exchange, Queue

from harness import Proxy
from tests.support import journal, wait_until
from tests.support.brokers import on_brokers
from tests.worker.brokers.probe import SETTINGS, arrivals, ask, waiter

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


def take(app, queue="celery"):
    with app.connection_for_write() as connection:
        source = Queue(queue, no_declare=True)(connection.default_channel)
        return wait_until(lambda: source.get(no_ack=True, accept=["json", "pickle"]), "a message")


def described(message):
    varying = {"delivery_tag", "delivery_info", "application_headers"}
    properties = {key: value for key, value in message.properties.items() if key not in varying}
    headers = {key: value for key, value in message.headers.items() if key != "x-delivery-count"}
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
    ask(worker, "pause")

    assert ask(worker, "publish_again", "sent", headers={"new": 1}) == [True]

    assert described(take(app)) == (payload, content_type, headers | {"new": 1}, properties)
    assert broker.counts("other") == (0, 0)
    assert journal.runs("published") == []  # No receiver in the worker has had a say.


@on_brokers("redis", "classic")
def test_it_survives_a_dead_connection(celery_setup, broker):
    with Proxy(broker.proxy.target_port) as writing:
        worker = celery_setup.start_worker(settings={"broker_write_url": broker.url(writing.port)})
        celery_setup.app.send_task(waiter.name, task_id="sent", ignore_result=True)
        arrivals(worker, 1)
        ask(worker, "pause")
        assert ask(worker, "publish_again", "sent", headers={}) == [True]
        writing.cut()
        assert ask(worker, "publish_again", "sent", headers={}, countdown=50) == [True]

    assert take(celery_setup.app).headers["eta"] is None
    eta = datetime.fromisoformat(take(celery_setup.app).headers["eta"])
    assert 0 < eta.timestamp() - time.time() <= 50


@on_brokers("classic")
def test_a_copy_that_the_broker_refuses_is_not_called_published(celery_setup, broker):
    worker = celery_setup.start_worker()
    celery_setup.app.send_task(waiter.name, task_id="sent", ignore_result=True)
    arrivals(worker, 1)
    ask(worker, "pause")
    broker.control.evaluate(
        f'ok = rabbit_policy:set(<<"{broker.vhost}">>, <<"full">>, <<"^celery$">>, '
        '[{<<"max-length">>, 1}, {<<"overflow">>, <<"reject-publish">>}], 0, <<"queues">>, <<"t">>)'
    )

    assert ask(worker, "publish_again", "sent", "sent", headers={}) == [True, False]
    assert len(worker.records("not_published")) == 1


@on_brokers("quorum")
@pytest.mark.settings(task_default_exchange_type="topic")
def test_a_copy_of_a_natively_delayed_message_forgets_that_way(celery_setup, broker):
    worker = celery_setup.start_worker()
    waiter.apply_async(task_id="sent", countdown=1.5)
    arrivals(worker, 1)
    ask(worker, "pause")

    assert ask(worker, "publish_again", "sent", headers={}) == [True]

    assert not [name for name in take(celery_setup.app).headers if "death" in name]
