"""Acknowledgements and requeues on one AMQP channel, and how to know that RabbitMQ has them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ...patches import kombu_amqp
from .prefetch import Window

#: The most messages that are requeued one by one at a shutdown. In a classic queue each requeue
#: takes longer the more were requeued before it, so that 50,000 take many minutes. In one
#: transaction they do not.
_MOST_SINGLE_REQUEUES = 100


class Acknowledgements:
    """``send`` takes the broker's ``mutex`` itself. Callers of the other methods must hold it."""

    def __init__(self, channel: Any, window: Window, mutex: AbstractContextManager[Any]) -> None:
        self._channel, self._window, self._mutex = channel, window, mutex
        #: The channel's own method, from before it is patched to go through ``send``.
        self._reject_without_commit = channel.basic_reject
        #: Whether each acknowledgement needs a commit. AMQP has no way to leave this mode again.
        self._uses_transactions = False
        #: What ``confirm`` has yet to call, by the consumer tag in its request.
        self._unconfirmed: dict[str, Callable[[], None]] = {}

    def send(self, method: Callable[..., Any], tag: int, *args: Any, **options: Any) -> None:
        """Wraps the channel's ``basic_ack`` and ``basic_reject``, for ordinary tasks too."""
        with self._mutex:
            self._window.acknowledged(tag)
            method(tag, *args, **options)
            if self._uses_transactions:
                kombu_amqp.send_commit(self._channel)

    def requeue(self, tags: Sequence[int], is_shutting_down: bool) -> None:
        """Requeues the messages in the given order. Many go in a transaction, but only during a
        shutdown, because whatever Celery later published on the channel would need a commit too.
        The channel then stays in that mode, and ``send`` commits each later acknowledgement."""
        channel, is_many = self._channel, len(tags) > _MOST_SINGLE_REQUEUES
        if not (is_many and is_shutting_down and kombu_amqp.can_use_transactions(channel)):
            for tag in tags:
                channel.basic_reject(tag, requeue=True)
            return
        self._uses_transactions = True
        kombu_amqp.send_start_transactions(channel)
        last_subscription: dict[str, object] = {}  # by queue
        for tag in tags:
            # Within a transaction, RabbitMQ keeps the order only among the messages of one
            # subscription. So a queue's next subscription gets a transaction of its own.
            subscription = self._window.subscription_of(tag)
            if last_subscription.get(subscription.queue, subscription) is not subscription:
                kombu_amqp.send_commit(channel)
            last_subscription[subscription.queue] = subscription
            self._reject_without_commit(tag, requeue=True)
        kombu_amqp.send_commit(channel)

    def confirm(self, then: Callable[[], None]) -> None:
        """Calls ``then`` once RabbitMQ has handled every acknowledgement so far.

        AMQP has no reply to an acknowledgement, but a channel handles its requests in order. So
        this cancels a subscription that does not exist, which has a reply and no other effect.
        """
        tag = f"singleton.{uuid.uuid4().hex}"
        kombu_amqp.send_cancel(self._channel, tag)
        self._unconfirmed[tag] = then

    def on_cancel_ok(self, consumer_tag: str) -> None:
        """RabbitMQ has replied to a cancellation, which may be one that ``confirm`` sent."""
        if then := self._unconfirmed.pop(consumer_tag, None):
            then()

    def lose_connection(self) -> None:
        """No reply will come any more, so ``wait_for_replies`` must not wait for one. The callbacks
        of ``confirm`` are never called, and the markers that they would have deleted expire."""
        self._unconfirmed.clear()

    def wait_for_replies(self, timeout: float) -> None:
        """Reads the connection until every ``confirm`` and commit has been answered. Celery closes
        the channel next, and a reply to a commit must not reach a channel that is closing."""
        if self._uses_transactions:
            self.confirm(lambda: None)
        while self._unconfirmed and (connection := self._channel.connection):
            connection.drain_events(timeout=timeout)
