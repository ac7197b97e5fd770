"""RabbitMQ, which itself requeues what a closed connection held."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from amqp import RecoverableConnectionError, spec
from celery.app.defaults import DEFAULTS

from ...runtime import threads
from .base import Broker, Covers, Ending, Message
from .prefetch import Window, window_of

#: Seconds. ``consumer_timeout`` is 30 minutes by default, was 15 once, and no client can read it.
_LONGEST_HOLD = 600.0
_TIMED_OUT = re.compile(r"timed out\W+Timeout (?:value )?used: (\d+) ms")

#: RabbitMQ drops a silent connection within this many heartbeats. That should take no more than a
#: lease and this many seconds.
_SILENT_BEATS, _GRACE = 3, 4

#: A quorum queue drops a message that has come back too often, by default 20 times. A policy can
#: lower that unseen, so one that has come back this often is replaced by a copy as it arrives.
_MOST_RETURNS = 5

#: A classic queue takes a time to requeue a message that grows with those requeued before it,
#: unless they come in one transaction: 50,000 take many minutes. This many still take no time.
_MANY = 100

#: Seconds to wait for the broker to confirm that it has stopped delivering.
_TIMEOUT = 2


class RabbitBroker(Broker):
    holds = True
    longest_hold = _LONGEST_HOLD

    def __init__(self, consumer: Any, covers: Covers, lease: float) -> None:
        super().__init__(consumer, covers)
        self._errors = (OSError, *consumer.connection_errors, *consumer.channel_errors)
        self._window: Window
        self._reject: Callable[..., Any]
        self._closed = False
        #: Whether the channel needs a commit after each request. That cannot be undone.
        self._in_transactions = False
        # A greenlet that does not yield would stop the heartbeat, and cost the connection.
        if consumer.amqheartbeat == DEFAULTS["broker_heartbeat"] and not threads.green():
            heartbeat = max(int((lease + _GRACE) / _SILENT_BEATS), 1)
            consumer.connect = partial(self._connect, consumer.connect, heartbeat)

    def _connect(self, connect: Callable[[], Any], heartbeat: int) -> Any:
        """Only the connection that holds the messages needs the quicker heartbeat."""
        usual = self._consumer.amqheartbeat
        self._consumer.amqheartbeat = min(usual, heartbeat)
        try:
            return connect()
        finally:
            self._consumer.amqheartbeat = usual

    def _show_life(self) -> None:
        with suppress(*self._errors):
            if (connection := self._channel.connection) and connection.heartbeat:
                connection.send_heartbeat()
                connection.last_heartbeat_received = time.monotonic()  # Nobody is reading them.

    def _channel_closed(
        self, on_close: Callable[..., None], code: int, text: str, *more: Any
    ) -> None:
        """Celery exits if a message outlasts ``consumer_timeout``. One that only this library has
        kept so long must cost no more than the connection, and only once."""
        if self._held and (timeout := _TIMED_OUT.search(text)):
            self._keep_under(int(timeout[1]))
            raise RecoverableConnectionError(text)
        on_close(code, text, *more)

    def _keep_under(self, milliseconds: float) -> None:
        self.longest_hold = min(self.longest_hold, milliseconds / 1000 / 3)

    def close(self) -> None:
        with self._mutex:
            super().close()
            self._closed = True

    def _connected(self) -> None:
        channel = self._channel
        self._window = window = window_of(self._consumer, self._on_loop)
        self._reject = channel.basic_reject
        channel.basic_ack = partial(self._settle, window, channel.basic_ack)
        channel.basic_reject = partial(self._settle, window, channel.basic_reject)
        for queue in self._consumer.task_consumer.queues:
            if milliseconds := (queue.queue_arguments or {}).get("x-consumer-timeout"):
                self._keep_under(milliseconds)
        on_close = channel._callbacks[spec.Channel.Close]
        channel._callbacks[spec.Channel.Close] = partial(self._channel_closed, on_close)

    def _settle(
        self, window: Window, send: Callable[..., Any], tag: int, *args: Any, **options: Any
    ) -> None:
        """Every acknowledgement and rejection on the channel, also of messages that aren't held."""
        with self._mutex:
            window.settled(tag)
            send(tag, *args, **options)
            if self._in_transactions:
                self._channel.send_method(spec.Tx.Commit)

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
            if ending == "give_back" and len(messages) > _MANY and self._may_use_transactions():
                self._requeue_together(messages)
                return
            for message in messages:
                if ending == "acknowledge":
                    self._channel.basic_ack(message.delivery_tag)
                else:
                    self._channel.basic_reject(message.delivery_tag, requeue=ending != "reject")

    def _may_use_transactions(self) -> bool:
        """Only at a shutdown, when nothing else will be published on the channel."""
        return self._loop_thread is None and not self._channel._confirm_selected

    def _requeue_together(self, messages: list[Message]) -> None:
        self._in_transactions = True
        self._channel.send_method(spec.Tx.Select)
        latest: dict[str, object] = {}
        for message in messages:
            # RabbitMQ takes a transaction's subscriptions in an order of its own.
            source = self._window.subscription_of(message.delivery_tag)
            if latest.get(message.singleton_queue, source) is not source:
                self._channel.send_method(spec.Tx.Commit)
            latest[message.singleton_queue] = source
            self._reject(message.delivery_tag, requeue=True)
        self._channel.send_method(spec.Tx.Commit)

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
                connection.drain_events(timeout=_TIMEOUT)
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
