"""Replaces an app's broker, result backend and clock with ones in memory, for a test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from celery import Celery
from celery.backends.base import DisabledBackend
from celery.backends.cache import CacheBackend
from kombu import Connection, Message, Producer, serialization, uuid

from ..patches import app_doubles, internals


class _Producer(Producer):
    """Serializes a message as kombu would, and passes it to ``receive`` in place of a broker."""

    def __init__(self, connection: Connection, receive: Callable[[Message], None]) -> None:
        super().__init__(connection, auto_declare=False)
        self._receive = receive

    def publish(self, body: Any, serializer: str, headers: dict[str, Any], **how: Any) -> None:
        content_type, encoding, data = serialization.dumps(body, serializer)
        route = {name: how.get(name) for name in ("exchange", "routing_key")}
        properties = {name: how.get(name) for name in ("correlation_id", "reply_to", "priority")}
        message = Message(
            data,
            content_type=content_type,
            content_encoding=encoding,
            headers=headers,
            delivery_info=route,
            properties={**properties, "delivery_tag": uuid()},
        )
        self._receive(message)


@contextmanager
def rewired(
    app: Celery, receive: Callable[[Message], None], now: Callable[[], float]
) -> Iterator[None]:
    """For the block, the app's messages go to ``receive``, its results stay in memory, and its
    clock is ``now``, in seconds since 1970.
    """
    with ExitStack() as undo:
        undo.enter_context(internals.as_current(app))  # The current app sends a chord's callback.
        producer = _Producer(undo.enter_context(Connection("memory://")), receive)
        undo.enter_context(
            app_doubles.replaced_producer_and_clock(
                app, producer, lambda: datetime.fromtimestamp(now(), app.timezone)
            )
        )
        for name in ("task_always_eager", "task_send_sent_event"):
            undo.callback(app.conf.update, {name: app.conf[name]})
            app.conf[name] = False
        if not isinstance(app.backend, DisabledBackend):
            in_memory = CacheBackend(app, backend="memory")
            undo.enter_context(app_doubles.replaced_backend(app, in_memory))
        yield
