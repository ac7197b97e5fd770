"""RabbitMQ, which itself requeues what a closed connection held."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .base import Broker, Covers, Ending, Message
from .prefetch import Window, window_of

#: Seconds. ``consumer_timeout`` is 30 minutes by default, was 15 once, and no client can read it.
_LONGEST_HOLD = 600.0

#: A quorum queue drops a message that has come back too often, by default 20 times. A policy can
#: lower that unseen, so one that has come back this often is replaced by a copy as it arrives.
_MOST_RETURNS = 5

#: Seconds to wait for the broker to confirm that it has stopped delivering.
_PATIENCE = 2


class RabbitBroker(Broker):
    holds = True
    longest_hold = _LONGEST_HOLD

    def __init__(self, consumer: Any, covers: Covers) -> None:
        super().__init__(consumer, covers)
        self._errors = (OSError, *consumer.connection_errors, *consumer.channel_errors)
        self._window: Window
        self._closed = False

    def close(self) -> None:
        with self._mutex:
            super().close()
            self._closed = True

    def _connected(self) -> None:
        channel = self._channel
        self._window = window = window_of(self._consumer, self._on_loop)
        channel.basic_ack = partial(self._settle, window, channel.basic_ack)
        channel.basic_reject = partial(self._settle, window, channel.basic_reject)
        for queue in self._consumer.task_consumer.queues:
            if milliseconds := (queue.queue_arguments or {}).get("x-consumer-timeout"):
                self.longest_hold = min(self.longest_hold, milliseconds / 1000 / 3)

    def _settle(
        self, window: Window, send: Callable[..., Any], tag: int, *args: Any, **options: Any
    ) -> None:
        """Every acknowledgement and rejection on the channel, also of messages that aren't held."""
        with self._mutex:
            window.settled(tag)
            send(tag, *args, **options)

    def _deliver(self, to_celery: Callable[..., Any], queue: str, acks: bool, raw: Any) -> None:
        if acks:
            with self._mutex:
                self._window.delivered(raw.delivery_tag, raw.delivery_info["consumer_tag"])
        super()._deliver(to_celery, queue, acks, raw)
        with self._mutex:
            self._window.adjust(queue)

    def _arrived(self, message: Message, queue: str, wanted: bool) -> bool:
        if wanted:
            self._hold(message)
            if self._is_worn(message, queue) and self.publish_again(message, {}):
                self._end([message], "acknowledge")
                return False
        return True

    def _is_worn(self, message: Message, queue: str) -> bool:
        if not (returns := message.headers.get("x-delivery-count")) or message.errors:
            return False
        declared = self._consumer.app.amqp.queues.get(queue)
        limit = (getattr(declared, "queue_arguments", None) or {}).get("x-delivery-limit", -1)
        return bool(returns >= _MOST_RETURNS or 0 <= limit // 2 <= returns)

    def _move(self, message: Message, aside: bool) -> None:
        self._window.move(message.delivery_tag, aside)

    def _ended(self, messages: list[Message], ending: Ending) -> None:
        with suppress(*self._errors):  # The loop will find the connection broken.
            for message in messages:
                if ending == "acknowledge":
                    self._channel.basic_ack(message.delivery_tag)
                else:
                    self._channel.basic_reject(message.delivery_tag, requeue=ending != "reject")

    def _set_paused(self, paused: bool) -> None:
        if self._loop_thread is not None:
            self._window.set_paused(paused)

    def _stop_fetching(self, lost: bool) -> None:
        connection = self._channel.connection
        if lost or not connection:
            self._window.close()
            for message in list(self._held.values()):
                self._forget(message)
            return
        self._window.set_paused(True)
        self._window.close()
        with suppress(*self._errors):
            while self._window.is_cancelling():
                connection.drain_events(timeout=_PATIENCE)
        if self._consumer.hub and connection.heartbeat:
            threading.Thread(target=self._stay_connected, args=[connection], daemon=True).start()

    def _stay_connected(self, connection: Any) -> None:
        """Celery's heartbeats can end with its loop, and RabbitMQ would requeue what runs."""
        with suppress(*self._errors):
            while True:
                time.sleep(connection.heartbeat / 2)
                with self._mutex:
                    if self._closed:
                        return
                    connection.send_heartbeat()
