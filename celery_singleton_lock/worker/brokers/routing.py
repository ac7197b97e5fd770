"""Whether a direct or a topic exchange has put one message into several queues.

Each of those deliveries is to run, as in plain Celery, and must not be taken for a copy of another.
A client cannot ask RabbitMQ for an exchange's bindings, so this goes by the queues that the app
declares, also those that this worker does not consume.
"""

from __future__ import annotations

import re
from typing import Any

from ..patches.kombu_messages import KombuMessage

#: What the wildcards of a topic's binding match, in a routing key with a dot before each word.
_WILDCARDS = {"*": r"\.[^.]*", "#": r"(?:\..*)?"}


def reaches_several_queues(app: Any, message: KombuMessage) -> bool:
    """False for a message that was sent straight to its queue, as Celery does by default."""
    exchange, key = message.delivery_info.get("exchange"), message.delivery_info.get("routing_key")
    if not exchange:
        return False
    return sum(_is_bound(queue, exchange, key or "") for queue in app.amqp.queues.values()) > 1


def _is_bound(queue: Any, exchange: str, key: str) -> bool:
    """A kombu ``Queue`` has an exchange and a routing key, and so has each of its ``bindings``."""
    return any(
        _matches(each.exchange.type, each.routing_key or "", key)
        for each in (queue, *queue.bindings)
        if each.exchange and each.exchange.name == exchange
    )


def _matches(exchange_type: str, binding_key: str, key: str) -> bool:
    """Whether a binding takes this routing key. It is false for any other type of exchange:
    ``main/exchanges.py`` deals with fanouts, and a headers exchange is not recognised."""
    if exchange_type != "topic":
        return exchange_type == "direct" and binding_key == key
    words = [_WILDCARDS.get(word) or re.escape(f".{word}") for word in binding_key.split(".")]
    return bool(re.fullmatch("".join(words), f".{key}"))
