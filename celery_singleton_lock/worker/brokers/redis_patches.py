"""Checks that kombu's Redis transport is as ``RedisBroker`` expects it, and patches it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import kombu.transport.redis

#: The methods, by their path from the transport's class, that decide how a message is stored,
#: fetched and acknowledged. A subclass may change anything else, such as how it connects.
_RELIED_ON = (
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
#: What else is used of a channel.
_USED = (
    "_fanout_queues",
    "_get_message_priority",
    "_get_pool",
    "_in_poll",
    "_q_for_pri",
    "active_fanout_queues",
    "connection._callbacks",
    "qos.can_consume_max_estimate",
)


class PatchError(Exception):
    """A patch cannot take hold. The text says which, as a reason for the plain path."""


def unknown_part_of(transport: Any) -> str | None:
    """The reason why a transport of this class cannot be patched, or None if it can."""
    for path in _RELIED_ON:
        own = _find(kombu.transport.redis.Transport, path)
        if own is None:
            return f"this version of kombu has no {path} in its Redis transport"
        if _find(type(transport), path) is not own:
            return f"its transport, {type(transport).__name__}, replaces kombu's {path}"
    return None


def _find(root: Any, path: str) -> Any:
    try:
        return attrgetter(path)(root)
    except AttributeError:
        return None


class ChannelPatches:
    """The patches of one connection. A wrapper gets the original as its first argument."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], None]] = []

    def start(self, channel: Any) -> None:
        """Checks a new channel. The patches of the one before stay on it."""
        self._undos = []
        for path in _USED:
            try:
                attrgetter(path)(channel)
            except AttributeError:
                raise PatchError(f"kombu's Redis channel has no {path}") from None

    def wrap(self, root: Any, path: str, wrapper: Callable[..., Any]) -> Any:
        """Replaces the method at that dotted path on its one object, and returns the original."""
        owner_path, _, name = path.rpartition(".")
        try:
            owner = attrgetter(owner_path)(root) if owner_path else root
            original = getattr(owner, name)
            setattr(owner, name, patch := partial(wrapper, original))
        except AttributeError:
            raise PatchError(f"{path} of {type(root).__name__} cannot be replaced") from None
        self._undos.append(partial(setattr, owner, name, original))
        if _find(root, path) is not patch:
            raise PatchError(f"{path} of {type(root).__name__} ignores its replacement")
        return original

    def wrap_handler(self, channel: Any, command: str, wrapper: Callable[..., Any]) -> None:
        """Replaces what kombu's poller calls when the reply to ``command`` has arrived."""
        handlers = getattr(channel, "handlers", {})
        if command not in handlers:
            raise PatchError(f"kombu's Redis channel has no handler for {command}")
        original, handlers[command] = handlers[command], partial(wrapper, handlers[command])
        self._undos.append(partial(handlers.update, {command: original}))

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()
