"""What differs between brokers when a worker holds messages. ``Broker`` is the interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kombu.transport.pyamqp
import kombu.transport.redis

from .base import Broker, Covers
from .plain_path import warn_of_plain_path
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
    transport = consumer.conninfo.transport
    # Only the class tells: other packages' transports give the same ``driver_type`` as kombu's.
    if isinstance(transport, kombu.transport.pyamqp.Transport):
        if not (reason := RabbitBroker.unsupported(consumer)):
            return RabbitBroker(consumer, covers)
    elif isinstance(transport, kombu.transport.redis.Transport):
        if not (reason := RedisBroker.unsupported(consumer)):
            return RedisBroker(consumer, covers, lease, on_recovered)
    else:
        name = f"{type(transport).__module__}.{type(transport).__name__}"
        reason = f"its transport, {name}, is not kombu's own for Redis or RabbitMQ"
    warn_of_plain_path(reason)
    return Broker(consumer, covers)
