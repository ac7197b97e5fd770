"""Publishing a delivered message again as it came, below Celery's routing and signals."""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from kombu import compression, serialization

from ...runtime import report

#: Seconds to wait for each answer of the broker.
_TIMEOUT = 5

#: RabbitMQ's record of earlier deliveries, by which it would drop the copy as part of a cycle,
#: and further queues to route to.
_SPENT_HEADERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-")
_ROUTING_HEADERS = {"CC", "BCC"}

_SPENT_PROPERTIES = {
    # Kombu sets these itself.
    *("application_headers", "content_type", "content_encoding", "priority"),
    *("body_encoding", "delivery_info", "delivery_tag"),
    # By these, SQS would drop the copy as a duplicate, or delay it again.
    *("MessageDeduplicationId", "DelaySeconds"),
}


class Publisher:
    """Has a connection of its own, since those in Celery's pool do not ask for confirmation."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._connection: Any = None
        self._mutex = threading.Lock()

    def publish(
        self, message: Any, queue: str, headers: Mapping[str, Any], countdown: float
    ) -> bool:
        with self._mutex:
            for _ in range(2):  # An idle connection may have died unnoticed.
                try:
                    self._send(message, queue, headers, countdown)
                except Exception as error:  # Each transport has errors of its own.
                    cause = type(error).__name__
                    self.close()
                else:
                    return True
        text = "A message cannot be published to %s again: the broker gave %s"
        report.log(logging.WARNING, "not_published", text, queue, cause)
        return False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):
                connection.collect(socket_timeout=_TIMEOUT)

    def _connect(self) -> Any:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT)
        options = {**timeouts, **self._app.conf.broker_transport_options, "confirm_publish": True}
        connection = self._app.connection_for_write(transport_options=options)
        return connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)

    def _send(self, message: Any, queue: str, extra: Mapping[str, Any], countdown: float) -> None:
        connection = self._connection = self._connection or self._connect()
        headers = {
            name: value
            for name, value in message.headers.items()
            if not name.startswith(_SPENT_HEADERS) and name not in _ROUTING_HEADERS
        } | dict(extra)
        properties = {
            name: value
            for name, value in message.properties.items()
            if name not in _SPENT_PROPERTIES
        }
        if properties.get("user_id") not in (None, connection.userid):
            del properties["user_id"]  # RabbitMQ lets nobody publish in another's name.
        body = message.body
        if countdown:
            # Native delayed delivery routes by pattern, and so could reach other queues as well.
            eta = (datetime.now(timezone.utc) + timedelta(seconds=countdown)).isoformat()
            if "task" in headers:
                headers["eta"] = eta
            else:  # Celery's message protocol 1
                serializer = serialization.registry.type_to_name[message.content_type]
                *_, body = serialization.dumps(message.payload | {"eta": eta}, serializer)
            if queue.endswith(".fifo") and connection.transport.driver_type == "sqs":
                # While a worker waits for the eta, SQS delivers nothing else of the same group.
                properties["MessageGroupId"] = uuid.uuid4().hex
        if isinstance(body, str):  # Kombu has decoded and decompressed it.
            body = body.encode(message.content_encoding or "utf-8")
        if method := headers.get("compression"):
            body, _ = compression.compress(body, method)
        channel = connection.default_channel
        priority = message.properties.get("priority")
        copy = channel.prepare_message(
            body, priority, message.content_type, message.content_encoding, headers, properties
        )
        channel.basic_publish(
            copy, exchange="", routing_key=queue, mandatory=True, timeout=_TIMEOUT
        )
