"""A copy of a delivered message. It is published on kombu's channel and not through Celery, whose
routers and signal receivers could change it, and which would lose some of its properties."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from kombu import compression, serialization

#: The prefixes of the headers in which RabbitMQ notes earlier deliveries. A copy leaves them out,
#: or RabbitMQ could take it for a message in a cycle of dead-letter exchanges, and drop it.
_DELIVERY_HEADERS = (
    "x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-",
)  # fmt: skip
#: A copy leaves out these headers, by which RabbitMQ would route it to further queues.
_ROUTING_HEADERS = {"CC", "BCC"}

#: The properties that a copy leaves out.
_DELIVERY_PROPERTIES = {
    # Kombu sets these itself as it publishes the copy.
    *("application_headers", "content_type", "content_encoding", "priority"),
    *("body_encoding", "delivery_info", "delivery_tag"),
    # RabbitMQ would silently drop the copy at this age. Celery's header "expires" stays, so a
    # worker still discards a job that has not started in time.
    "expiration",
    # By these, SQS would drop the copy as a duplicate, or delay it again.
    *("MessageDeduplicationId", "DelaySeconds", "delay_seconds"),
}


@dataclass(slots=True)
class MessageCopy:
    """All that is needed to publish a message again, to ``queue``. A worker publishes one on the
    plain path, and to move a message on RabbitMQ. Giving a message back on Redis needs none."""

    queue: str
    body: bytes | str
    content_type: str
    content_encoding: str | None
    priority: int | None
    headers: dict[str, Any]
    properties: dict[str, Any]

    @classmethod
    def of(
        cls, message: Any, queue: str, more_headers: Mapping[str, Any], countdown: float = 0
    ) -> MessageCopy:
        """Copies a kombu message, whose body must not have been dropped. A ``countdown`` becomes
        the copy's ``eta``: the broker delivers the copy at once, and the worker that gets it waits
        for that time."""
        headers = {
            name: value
            for name, value in message.headers.items()
            if not name.startswith(_DELIVERY_HEADERS) and name not in _ROUTING_HEADERS
        } | dict(more_headers)
        properties = {
            name: value
            for name, value in message.properties.items()
            if name not in _DELIVERY_PROPERTIES
        }
        body = message.body
        if countdown:
            # Celery's native delayed delivery is not used, since it routes by pattern and so could
            # send the copy to other queues as well.
            eta = (datetime.now(timezone.utc) + timedelta(seconds=countdown)).isoformat()
            if "task" in headers:
                headers["eta"] = eta
            else:  # Celery's message protocol 1 has the eta in the body.
                serializer = serialization.registry.type_to_name[message.content_type]
                *_, body = serialization.dumps(message.payload | {"eta": eta}, serializer)
        priority = message.properties.get("priority")
        kind, encoding = message.content_type, message.content_encoding
        return cls(queue, body, kind, encoding, priority, headers, properties)

    def publish(self, connection: Any, timeout: float) -> None:
        """Sends the copy through a ``kombu.Connection`` straight to its queue, by the default
        exchange. On RabbitMQ this does not wait for the confirmation: ``AmqpPublisher`` does."""
        body, properties = self.body, dict(self.properties)
        if properties.get("user_id") not in (None, connection.userid):
            del properties["user_id"]  # RabbitMQ lets nobody publish in another's name.
        if self.queue.endswith(".fifo") and connection.transport.driver_type == "sqs":
            # SQS delivers nothing else of a group while a worker waits for the copy's eta, so the
            # copy gets a group of its own.
            properties["MessageGroupId"] = uuid.uuid4().hex
        if isinstance(body, str):  # Kombu has decoded the body on arrival.
            body = body.encode(self.content_encoding or "utf-8")
        if method := self.headers.get("compression"):  # Kombu has decompressed it on arrival.
            body, _ = compression.compress(body, method)
        channel = connection.default_channel
        message = channel.prepare_message(
            body, self.priority, self.content_type, self.content_encoding, self.headers, properties
        )
        channel.basic_publish(
            message, exchange="", routing_key=self.queue, mandatory=True, timeout=timeout
        )
