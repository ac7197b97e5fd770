"""The publisher of copies, with the test in the place of the worker."""

import queue

from celery import Celery
from kombu import Queue

from celery_singleton_lock.worker.brokers import publisher
from celery_singleton_lock.worker.brokers.copies import MessageCopy
from celery_singleton_lock.worker.brokers.rabbitmq.publisher import AmqpPublisher
from tests.support import TIMEOUT, wait_until
from tests.support.brokers import on_brokers


@on_brokers("redis", "classic")
def test_it_recovers_while_copies_keep_coming(broker, monkeypatch):
    """A worker whose copy has failed soon tries again, so the publisher may never be idle."""

    def is_confirmed():
        outcomes = queue.SimpleQueue()
        copies.publish(MessageCopy("copies", b"", "text/plain", None, None, {}, {}), outcomes.put)
        return outcomes.get(timeout=TIMEOUT)

    monkeypatch.setattr(publisher, "_TRY_AGAIN", 1)
    app = Celery(broker=broker.url(broker.proxy.port), set_as_current=False)
    with app.connection_for_write() as connection:
        Queue("copies")(connection.default_channel).queue_declare()
        is_amqp = connection.transport.driver_type == "amqp"
    copies = (AmqpPublisher if is_amqp else publisher.Publisher)(app)
    try:
        broker.proxy.refuse()
        assert not is_confirmed()

        broker.proxy.heal()

        wait_until(is_confirmed, "a confirmed copy", timeout=10, interval=0.05)
    finally:
        copies.close()
        with app.connection_for_write() as connection:
            Queue("copies")(connection.default_channel).purge()
