"""What differs between brokers when a worker holds messages. ``Broker`` is the interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .base import Broker, Covers
from .rabbitmq import RabbitBroker
from .redis import RedisBroker

__all__ = ["Broker", "broker_of"]


def broker_of(
    consumer: Any, covers: Covers, *, lease: float, on_recovered: Callable[[str, int], None]
) -> Broker:
    """The broker of Celery's ``consumer``. Make one in a bootstep, for all its connections.

    ``covers`` is shown each kombu message before Celery is, and says whether to hold it. It must
    be cheap and must not raise.

    A worker that has been silent for ``lease`` seconds is dead, and its messages are back within
    5 s more. On Redis another worker sees to that, and calls ``on_recovered`` with the dead one's
    name and their number. That call comes from a background thread, or from a greenlet.
    """
    address = consumer.conninfo
    transport = address.transport
    if transport.driver_name == "py-amqp":
        return RabbitBroker(consumer, covers)
    if transport.driver_type == "redis" and address.transport_options.get("ack_emulation", True):
        return RedisBroker(consumer, covers, lease, on_recovered)
    return Broker(consumer, covers)
