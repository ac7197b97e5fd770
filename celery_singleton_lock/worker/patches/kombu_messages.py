"""Kombu's messages, and their way from a channel to Celery. These patches are for any transport."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import kombu

from ...patches.checks import Changed, expect_attributes, expect_module_to_use, replace
from . import patch

#: A ``kombu.Message``, which has no type annotations.
KombuMessage = Any
#: Is called with the function that passes a message on to Celery, the name of the queue, whether
#: the broker expects an acknowledgement, and the message in the transport's own form.
Deliver = Callable[[Callable[[KombuMessage], None], str, bool, Any], None]


@patch("Channel.basic_consume")
def intercept_deliveries(task_consumer: Any, deliver: Deliver) -> None:
    """A message must be held before Celery sees it, and does not say which queue it came from. Only
    ``basic_consume`` is told both a queue and the callback for its messages. So each subscription
    of Celery's ``task_consumer`` gets ``deliver`` as its callback. This is for one connection.

    If kombu changes it: the worker takes the plain path, at the latest when ``notice_bypass`` sees
    the first message.
    """

    def consume(basic_consume: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Changes the callback only for a subscription of ``task_consumer``."""
        # Other consumers can share the channel, such as the one for remote control commands.
        if (callback := options.get("callback")) == task_consumer._receive_callback:
            options["callback"] = partial(
                deliver, callback, options["queue"], not options["no_ack"]
            )
        return basic_consume(*args, **options)

    def convert_once(convert: Callable[[Any], KombuMessage], raw: Any) -> KombuMessage:
        """``deliver`` has already converted the message that it passes to kombu's callback."""
        return raw if isinstance(raw, kombu.Message) else convert(raw)

    expect_attributes(task_consumer, "_receive_callback")
    replace(task_consumer.channel, "message_to_python", lambda old: partial(convert_once, old))
    replace(task_consumer.channel, "basic_consume", lambda old: partial(consume, old))


def pass_to_celery(task_consumer: Any, message: KombuMessage) -> None:
    """Gives Celery a message as though the broker had just delivered it, so that it makes a new
    request. ``Broker._deliver`` does not see it again."""
    task_consumer._receive_callback(message)


@patch("Consumer.create_task_handler")
def notice_bypass(consumer: Any, on_bypass: Callable[[KombuMessage], None]) -> None:
    """Only a real delivery shows that kombu still goes through ``intercept_deliveries``. So each
    message is looked at as it reaches Celery's handler. If it lacks the ``singleton_queue`` that
    the library gives every delivery, ``on_bypass`` is called first.

    If Celery changes it: the worker takes the plain path.
    """

    def create_checked(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Celery's loop makes its handler anew for each connection."""
        handle = create(*args, **options)

        def check_and_handle(message: KombuMessage) -> Any:
            if not hasattr(message, "singleton_queue"):
                on_bypass(message)
            return handle(message)

        return check_and_handle

    expect_module_to_use("celery.worker.loops", "create_task_handler")
    replace(consumer, "create_task_handler", lambda old: partial(create_checked, old))


def find_queue_of(task_consumer: Any, message: KombuMessage) -> str | None:
    """The queue of a message that bypassed ``intercept_deliveries``, if that can be told: from its
    consumer tag in AMQP, or from its routing key if it was sent straight to a queue. With None,
    ``Broker.replace_with_copy`` fails for the message."""
    route = message.delivery_info or {}
    queues = {tag: queue for queue, tag in getattr(task_consumer, "_active_tags", {}).items()}
    direct = None if route.get("exchange") else route.get("routing_key")
    queue: str | None = queues.get(route.get("consumer_tag"), direct)
    return queue


@patch("kombu.Message")
def check_message_class() -> None:
    """The functions below change single messages: they replace ``channel`` to get the message's
    acknowledgement, and empty a waiting message to save memory. Kombu has no interface for either.

    If kombu changes it: the worker takes the plain path.
    """
    endings: list[tuple[Any, ...]] = []
    sample = kombu.Message(body=b"", delivery_tag="tag")
    expect_attributes(sample, "_decoded_cache", "_state")
    set_channel(sample, AckReceiver(lambda *ending: endings.append(ending)))
    drop_body(sample, "queue")
    sample.ack()
    allow_another_ack(sample)
    sample.reject(requeue=True)
    if endings != [("tag", "acknowledge"), ("tag", "requeue")]:
        raise Changed("a message is not acknowledged through its channel")


class AckReceiver:
    """Takes the place of a message's channel. When the message's ``ack()``, ``reject()`` or
    ``requeue()`` is called, it calls ``on_ending`` with the delivery tag and "acknowledge",
    "reject" or "requeue", and sends nothing to the broker."""

    #: ``Message.ack()`` reads this of its channel.
    no_ack_consumers = None

    def __init__(self, on_ending: Callable[[Any, Any], None]) -> None:
        self._on_ending = on_ending

    def basic_ack(self, tag: Any, multiple: bool = False) -> None:
        """Kombu's ``Message.ack()`` calls this. ``multiple`` is ignored, as Celery never sets
        it."""
        self._on_ending(tag, "acknowledge")

    def basic_reject(self, tag: Any, requeue: bool = False) -> None:
        """Kombu's ``Message.reject()`` and ``Message.requeue()`` call this."""
        self._on_ending(tag, "requeue" if requeue else "reject")


def set_channel(message: KombuMessage, channel: Any) -> None:
    """Sends the message's later ``ack()`` or ``reject()`` to this channel or ``AckReceiver``."""
    message.channel = channel


def allow_another_ack(message: KombuMessage) -> None:
    """Makes a message forget its ``ack()``, since kombu raises an error at a second one. Give it a
    channel that ignores the second first, or the broker would get both."""
    message._state = "RECEIVED"


def drop_body(message: KombuMessage, queue: str) -> None:
    """Frees all of a message but what is needed to acknowledge it, and its ``singleton_queue``."""
    message.body = message._decoded_cache = None
    message.headers = message.properties = message.delivery_info = None
    message.content_type = message.content_encoding = None
    message.__dict__ = _attributes_without_body(queue)


@cache
def _attributes_without_body(queue: str) -> dict[str, Any]:
    """One ``__dict__`` for all of a queue's messages whose bodies were dropped, which saves a dict
    for each. Kombu keeps the delivery tag and the channel in slots, so those are not shared. Any
    other attribute that is set on one such message is set on all of them."""
    return {"_raw": None, "singleton_queue": queue}
