"""A copy of a delivered message, made below Celery's routing and signals, so that it is whole."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from kombu import compression, serialization

#: RabbitMQ's record of earlier deliveries, by which it would drop the copy as part of a cycle.
_DELIVERY_HEADERS = (
    "x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-",
)  # fmt: skip
#: With these, RabbitMQ would route the copy to further queues.
_ROUTING_HEADERS = {"CC", "BCC"}

_DELIVERY_PROPERTIES = {
    # Kombu sets these itself.
    *("application_headers", "content_type", "content_encoding", "priority"),
    *("body_encoding", "delivery_info", "delivery_tag"),
    # RabbitMQ would drop the copy unseen at this age. Celery's own header still makes it expire.
    "expiration",
    # By these, SQS would drop the copy as a duplicate, or delay it again.
    *("MessageDeduplicationId", "DelaySeconds", "delay_seconds"),
}


@dataclass(slots=True)
class Copy:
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
    ) -> Copy:
        """A ``countdown`` becomes the copy's ``eta``, for which the next worker waits."""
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
            # Native delayed delivery routes by pattern, and so could reach other queues as well.
            eta = (datetime.now(timezone.utc) + timedelta(seconds=countdown)).isoformat()
            if "task" in headers:
                headers["eta"] = eta
            else:  # Celery's message protocol 1
                serializer = serialization.registry.type_to_name[message.content_type]
                *_, body = serialization.dumps(message.payload | {"eta": eta}, serializer)
        priority = message.properties.get("priority")
        kind, encoding = message.content_type, message.content_encoding
        return cls(queue, body, kind, encoding, priority, headers, properties)

    def publish(self, connection: Any, timeout: float) -> None:
        """Sends it through a ``kombu.Connection``, straight to its queue."""
        body, properties = self.body, dict(self.properties)
        if properties.get("user_id") not in (None, connection.userid):
            del properties["user_id"]  # RabbitMQ lets nobody publish in another's name.
        if self.queue.endswith(".fifo") and connection.transport.driver_type == "sqs":
            # While a worker waits for the eta, SQS delivers nothing else of the same group.
            properties["MessageGroupId"] = uuid.uuid4().hex
        if isinstance(body, str):  # Kombu has decoded and decompressed it.
            body = body.encode(self.content_encoding or "utf-8")
        if method := self.headers.get("compression"):
            body, _ = compression.compress(body, method)
        channel = connection.default_channel
        message = channel.prepare_message(
            body, self.priority, self.content_type, self.content_encoding, self.headers, properties
        )
        channel.basic_publish(
            message, exchange="", routing_key=self.queue, mandatory=True, timeout=timeout
        )
