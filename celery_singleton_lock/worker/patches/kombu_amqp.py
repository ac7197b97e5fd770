"""Py-amqp's channel, and the subscriptions of kombu's consumer on it. For RabbitMQ only."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import amqp
import kombu
from amqp import spec

from ...patches.checks import expect_attributes, expect_module_to_use, replace
from . import patch


@patch("kombu's AMQP consumer and channel")
def check_private_names() -> None:
    """Kombu and py-amqp wait for the reply to each request. Waiting reads the socket, which would
    deliver messages in the middle of the caller's work. So the functions at the end of this module
    send requests without waiting, and keep kombu's private table of subscriptions in step.

    If either changes: the worker takes the plain path.
    """
    channel = amqp.Channel(amqp.Connection())
    expect_attributes(kombu.Consumer(None), "_active_tags", "_basic_consume", "_queues")
    expect_attributes(channel, "_callbacks", "_confirm_selected", "callbacks", "send_method")
    expect_module_to_use("amqp.connection", "last_heartbeat_received")


@patch("the AMQP channel's prefetch count")
def intercept_prefetch(
    consumer: Any, on_subscribe: Callable[[str, str], None], set_count: Callable[[int], None]
) -> None:
    """The library raises the prefetch count for the messages that it holds, and Celery must not set
    it back. So Celery's changes go to ``set_count``. A subscription can keep the count that it
    started with, so ``on_subscribe`` is told each new one's consumer tag and queue.

    If Celery or kombu changes it: the worker takes the plain path.
    """

    def tell_and_consume(basic_consume: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Tells first, because a delivery can come before ``basic_consume`` has returned."""
        if tag := options.get("consumer_tag"):
            on_subscribe(tag, options.get("queue", ""))
        return basic_consume(*args, **options)

    expect_module_to_use("kombu.common", "callback")
    channel = consumer.task_consumer.channel
    replace(channel, "basic_consume", lambda old: partial(tell_and_consume, old))
    replace(consumer.qos, "callback", lambda _: set_count)


@patch("the AMQP channel's acknowledgements")
def intercept_acks(channel: Any, wrapper: Callable[..., None]) -> None:
    """To know how full the prefetch window is, the library must see ordinary tasks' messages leave
    it too. ``wrapper`` is called with ``basic_ack`` or ``basic_reject``, and then its arguments. It
    is ``Acknowledgements.send``, and must itself call that method.

    If py-amqp changes it: the worker takes the plain path.
    """
    for name in ("basic_ack", "basic_reject"):
        replace(channel, name, lambda old: partial(wrapper, old))


@patch("the AMQP channel's handlers")
def listen_to_broker(
    channel: Any, on_close: Callable[[str], None], on_cancel_ok: Callable[[str], None]
) -> None:
    """Py-amqp has no hook for two things that the broker sends. ``on_close`` gets the broker's
    reason for closing the channel, and may raise another error before py-amqp raises its own.
    ``on_cancel_ok`` gets the consumer tag of each cancellation that the broker has confirmed. By
    the first, Celery reconnects after a ``consumer_timeout`` and does not exit. The second serves
    ``Acknowledgements.confirm``.

    If py-amqp changes it: the worker takes the plain path.
    """
    handlers = channel._callbacks
    close, cancel_ok = handlers[spec.Channel.Close], handlers[spec.Basic.CancelOk]

    def tell_and_close(code: int, reason: str, *more: Any) -> None:
        """If ``on_close`` raises, py-amqp's own handler does not run."""
        on_close(reason)
        close(code, reason, *more)

    def cancel_and_tell(tag: str) -> None:
        """Py-amqp first forgets the subscription, and ignores a tag that it does not know."""
        cancel_ok(tag)
        on_cancel_ok(tag)

    handlers.update({spec.Channel.Close: tell_and_close, spec.Basic.CancelOk: cancel_and_tell})


@patch("Consumer.add_task_queue and cancel_task_queue")
def after_queues_change(
    consumer: Any, after_add: Callable[[], None], after_cancel: Callable[[], None]
) -> None:
    """``celery control add_consumer`` and ``cancel_consumer`` change the worker's queues, and send
    no signal. The worker must then also start or stop consuming that queue's holding queue.

    If Celery changes it: the worker takes the plain path.
    """

    def change_and_tell(
        change: Callable[..., None], after: Callable[[], None], /, *args: Any, **options: Any
    ) -> None:
        change(*args, **options)
        after()

    expect_module_to_use("celery.worker.control", "add_task_queue", "cancel_task_queue")
    replace(consumer, "add_task_queue", lambda old: partial(change_and_tell, old, after_add))
    replace(consumer, "cancel_task_queue", lambda old: partial(change_and_tell, old, after_cancel))


# The names that ``check_private_names`` has found. ``tasks`` is Celery's ``task_consumer``.


def declaration_of(tasks: Any, queue: str) -> Any:
    """The ``kombu.Queue`` of this name, or None if the worker does not consume that queue."""
    return tasks._queues.get(queue)


def consumer_tag_of(tasks: Any, queue: str) -> Any:
    """The tag of the queue's current subscription, or None if it has none, as during a pause."""
    return tasks._active_tags.get(queue)


def forget_subscription(tasks: Any, queue: str) -> Any:
    """Makes kombu forget the queue's subscription, and returns its tag or None. Nothing is sent."""
    return tasks._active_tags.pop(queue, None)


def send_subscribe(tasks: Any, queue: str) -> None:
    """Starts a subscription to the queue, unless kombu knows of one."""
    tasks._basic_consume(tasks._queues[queue], no_ack=tasks.no_ack, nowait=True)


def send_cancel(channel: Any, consumer_tag: str) -> None:
    """Asks for a reply. Until that comes, py-amqp still delivers the subscription's messages."""
    channel.send_method(spec.Basic.Cancel, "sb", (consumer_tag, False))


def is_subscribed(channel: Any, consumer_tag: str) -> bool:
    """True until the broker has confirmed the subscription's cancellation."""
    return consumer_tag in channel.callbacks


def send_prefetch_count(channel: Any, count: int, is_global: bool) -> None:
    """Sends ``basic.qos``, where 0 means no limit. ``is_global`` asks for one count for the whole
    channel, and not for each subscription that starts later."""
    channel.send_method(spec.Basic.Qos, "lBb", (0, count, is_global))


def can_use_transactions(channel: Any) -> bool:
    """AMQP allows no transaction on a channel that has asked for publisher confirms."""
    return not channel._confirm_selected


def send_start_transactions(channel: Any) -> None:
    """From now until the channel closes, its acknowledgements, rejections and publishes take effect
    only at a ``send_commit``. A shutdown uses that to requeue many messages quickly."""
    channel.send_method(spec.Tx.Select)


def send_commit(channel: Any) -> None:
    """Commits the channel's transaction. ``Acknowledgements.wait_for_replies`` reads the reply
    later."""
    channel.send_method(spec.Tx.Commit)


def assume_heartbeat_received(connection: Any) -> None:
    """Keeps py-amqp from closing a connection because nobody has read the broker's heartbeats. It
    is for the time that a solo job blocks the loop, in which a dead broker therefore goes
    unnoticed."""
    connection.last_heartbeat_received = time.monotonic()
