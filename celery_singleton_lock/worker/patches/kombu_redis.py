"""Kombu's Redis transport, which has no hooks for how it fetches and stores a message."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import kombu.transport.redis
from celery.concurrency.solo import TaskPool as SoloPool
from redis import ConnectionError as RedisConnectionError

from ...patches.checks import Changed, expect_attributes, expect_module_to_use, replace
from . import patch
from .kombu_messages import KombuMessage

#: A message as it lies in a queue's list, decoded from JSON.
Payload = dict[str, Any]
#: Replaces a method of one of kombu's objects. It is called with that method and then the method's
#: own arguments, and decides whether to call it. ``RedisBroker`` and ``Brpop`` supply these.
Wrapper = Callable[..., Any]

#: The methods, by their path from the transport's class, that decide how a message is stored,
#: fetched and acknowledged. A subclass may change anything else, such as how it connects.
_MUST_BE_KOMBUS = (
    "_deliver",
    "Channel._brpop_read",
    "Channel._brpop_start",
    "Channel._create_client",
    "Channel._get_client",
    "Channel._put",
    "Channel.basic_consume",
    "Channel.QoS.ack",
    "Channel.QoS.append",
    "Channel.QoS.can_consume",
    "Channel.QoS.restore_by_tag",
)


@patch("the broker's transport")
def check_transport(connection: Any) -> None:
    """The library writes held messages to Redis in kombu's format, and moves them between kombu's
    keys. That is right only while the transport stores and fetches them with kombu's own code.

    If kombu changes it, or a subclass does: the worker takes the plain path.
    """
    transport = type(connection.transport)
    if not connection.transport_options.get("ack_emulation", True):
        raise Changed("the transport option ack_emulation is off")
    for path in _MUST_BE_KOMBUS:
        if attrgetter(path)(transport) is not attrgetter(path)(kombu.transport.redis.Transport):
            raise Changed(f"{transport.__name__} replaces kombu's {path}")
    expect_module_to_use("kombu.transport.virtual.base", "_raw")


@patch("kombu's Redis channel")
def check_channel(channel: Any) -> None:
    """The functions at the end of this module read a channel's private state. Nothing is replaced.

    If kombu changes it: the worker takes the plain path.
    """
    expect_attributes(channel, "_get_message_priority", "_q_for_pri", "_get_pool", "_in_poll")
    expect_attributes(channel, "_fanout_queues", "active_fanout_queues")
    expect_attributes(channel.connection, "_callbacks")
    expect_attributes(channel.qos, "can_consume_max_estimate")


def _wrap(owner: Any, name: str, wrapper: Wrapper, undo: ExitStack) -> None:
    """Replaces a method of this one object until ``undo`` is closed."""
    original = getattr(owner, name)
    replace(owner, name, lambda _: partial(wrapper, original))
    undo.callback(setattr, owner, name, original)


@patch("kombu's QoS for Redis")
def intercept_qos(channel: Any, undo: ExitStack, append: Wrapper, can_consume: Wrapper) -> None:
    """``QoS.append`` writes a fetched message to ``unacked``, and counts it against the prefetch
    count until it is acknowledged. ``append`` keeps a held message from both: the library writes
    it, with the name of its worker. ``can_consume`` then decides whether kombu may fetch more.

    If kombu changes it: the worker takes the plain path, at the latest when a message arrives for
    which ``append`` was not called.
    """
    _wrap(channel.qos, "append", append, undo)
    _wrap(channel.qos, "can_consume", can_consume, undo)


@patch("kombu's BRPOP")
def intercept_brpop(
    channel: Any, undo: ExitStack, queues_to_poll: Wrapper, read_reply: Wrapper, route: Wrapper
) -> None:
    """Kombu cannot end a BRPOP early, and a message that it pops while the loop stands still is
    lost if the process dies. ``queues_to_poll`` adds a list by which the library can end a BRPOP.
    ``read_reply`` wraps the loop's reading of the reply, and ``route`` gets what was popped.

    If kombu changes it: the worker takes the plain path.
    """
    handlers = channel.handlers
    if "BRPOP" not in handlers:
        raise Changed("the channel has no handler for BRPOP")
    _wrap(channel._queue_cycle, "consume", queues_to_poll, undo)
    _wrap(channel.connection, "_deliver", route, undo)
    undo.callback(handlers.update, BRPOP=handlers["BRPOP"])
    handlers["BRPOP"] = partial(read_reply, handlers["BRPOP"])


@patch("Channel._create_client")
def fail_softly_when_closed(channel: Any, undo: ExitStack) -> None:
    """Celery 5.7 closes a lost connection, and then still acknowledges and restores ordinary
    messages on it. Kombu would raise an error that ends the worker. This raises a connection error
    instead, which Celery only logs.

    If kombu changes it: the worker takes the plain path.
    """

    def create_unless_closed(create_client: Callable[..., Any], **options: Any) -> Any:
        if not (channel.connection and channel.connection.client):
            raise RedisConnectionError("the connection is closed")
        return create_client(**options)

    _wrap(channel, "_create_client", create_unless_closed, undo)


@patch("the solo pool's on_apply")
def before_solo_jobs(pool: Any, step: Callable[[], None]) -> None:
    """A solo pool runs a job in the loop's own thread, so an open BRPOP must be ended first. Celery
    has no hook between the loop and that pool, so ``step`` runs from the pool's ``on_apply``. Other
    pools are left alone.

    If Celery changes it: the worker takes the plain path.
    """

    def step_and_run(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step()
        return run(*args, **kwargs)

    if isinstance(pool, SoloPool):
        replace(pool, "on_apply", lambda old: partial(step_and_run, old))


# The private state that ``check_transport`` and ``check_channel`` have found to exist


def payload_of(message: KombuMessage) -> Any:
    """The ``Payload`` that kombu made this message from, or None once its body is dropped."""
    return message._raw


def set_tag(message: KombuMessage, tag: str) -> None:
    """Changes the delivery tag of a message that is not in ``unacked`` yet, in its payload too."""
    message.delivery_tag = message._raw["properties"]["delivery_tag"] = tag


def list_of(channel: Any, payload: Payload, queue: str) -> str:
    """The list in which this message of ``queue`` waits. A queue has one for each priority step."""
    return str(channel._q_for_pri(queue, channel._get_message_priority(payload)))


def is_fanout(channel: Any, queue: str) -> bool:
    """Whether the queue is bound to a fanout exchange. It is then fed by PUBLISH, with no list."""
    return queue in channel._fanout_queues


def is_consumed(channel: Any, queue: str) -> bool:
    """False once Celery has cancelled its subscription to the queue."""
    return queue in channel.connection._callbacks


def brpop_connection(channel: Any) -> Any:
    """The redis-py connection with a BRPOP whose reply kombu has yet to handle, or else falsy. It
    stays set while kombu delivers the popped message, which ``Brpop.is_open`` allows for."""
    return channel._in_poll


def read_brpop_reply(channel: Any) -> None:
    """Reads the reply and routes its message, as kombu's loop would. Raises ``Empty`` for none."""
    channel._brpop_read()


def new_pool(channel: Any, timeout: float) -> Any:
    """A connection pool that kombu makes as it made the channel's own, but with this timeout. It
    stays open when the channel is closed, so ``BackgroundClient`` disconnects it."""
    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    settings = copy.copy(channel)
    vars(settings).update(timeouts, health_check_interval=0)  # A health check would add a PING.
    if given := getattr(channel, "sentinel_kwargs", None):
        # If these are given, redis-py does not apply the timeouts above to the Sentinels.
        settings.sentinel_kwargs = timeouts | given
    return settings._get_pool()
