"""What differs between brokers when a worker holds messages. ``Broker`` is the interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kombu.transport.pyamqp
import kombu.transport.redis

from ..patches import kombu_amqp, kombu_redis, patches_of
from .base import Broker, ShouldHold
from .rabbitmq import holding_queues
from .rabbitmq.broker import RabbitBroker
from .rabbitmq.moved import was_moved
from .redis.broker import RedisBroker

__all__ = ["Broker", "broker_of", "holding_queues", "was_moved"]


def broker_of(
    consumer: Any,
    should_hold: ShouldHold,
    *,
    lease: float,
    on_recovered: Callable[[str, int], None],
) -> Broker:
    """Makes the ``Broker`` for Celery's ``consumer``. A bootstep makes one for all its connections.

    ``should_hold`` is called with each kombu message before Celery sees it. It must be cheap and
    must not raise.

    The other two arguments are for Redis. A worker that has been silent there for ``lease`` seconds
    counts as dead, and within 5 s more another worker gives its messages back. That worker then
    calls ``on_recovered`` with the dead worker's name and the number of messages, from a background
    thread or a greenlet. This lease covers only messages: a dead worker's locks lapse by their own
    leases.
    """
    transport, patches = consumer.conninfo.transport, patches_of(consumer.controller)
    # The class decides, because other packages' transports report kombu's ``driver_type`` too.
    if isinstance(transport, kombu.transport.pyamqp.Transport):
        if patches.apply(kombu_amqp.check_private_names):
            return RabbitBroker(consumer, should_hold)
    elif isinstance(transport, kombu.transport.redis.Transport):
        if patches.apply(kombu_redis.check_transport, consumer.conninfo):
            return RedisBroker(consumer, should_hold, lease, on_recovered)
    else:
        name = f"{type(transport).__module__}.{type(transport).__name__}"
        patches.failures["the broker's transport"] = (
            f"{name} is not kombu's own for Redis or RabbitMQ"
        )
    patches.warn_of_failures()
    return Broker(consumer, should_hold)
