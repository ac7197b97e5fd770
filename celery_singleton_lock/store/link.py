"""Runs scripts on connections that are kept at hand, which is much cheaper than redis-py's pool."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from time import monotonic
from typing import Any, TypeVar

import redis

from .scripts import script
from .server import Server, Unavailable

T = TypeVar("T")

_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _leave_connections_to_the_parent() -> None:
    for link in _links:
        link.reset()


os.register_at_fork(after_in_child=_leave_connections_to_the_parent)


class _Wire:
    """A connection, and how many replies on it nobody has waited for."""

    def __init__(self, server: Server) -> None:
        self.node = server.node = server.address.locate()
        self.connection = server.address.connection(self.node)
        self.unread = 0

    def read(self) -> Any:
        while self.unread:
            self.unread -= 1
            with suppress(redis.ResponseError):
                self.connection.read_response()
        return self.connection.read_response()


class Link:
    """Safe to share between threads or greenlets.

    A ``background`` link belongs to one thread, which has the time to keep trying a server that
    is down and to ask Sentinel where the master is. Others learn of both through the ``Server``.
    """

    def __init__(self, server: Server, *, background: bool = False) -> None:
        self._server = server
        self._background = background
        self._located_at = monotonic()
        self.reset()
        _links.add(self)

    def reset(self) -> None:
        self._idle: list[_Wire] = []
        self._loaded: set[str] = set()
        self._slots: AbstractContextManager[Any] = nullcontext()
        if not self._background:
            self._slots = threading.Semaphore(self._server.address.max_connections)

    def run(
        self, name: str, keys: Sequence[bytes], arguments: bytes, *, wait: bool = True
    ) -> bytes:
        """A script's reply. Without ``wait`` it is only sent, and may be lost."""
        server = self._server

        def send(wire: _Wire) -> bytes:
            for _ in range(4):
                known = name in self._loaded
                call = (b"EVALSHA", script(name).sha) if known else (b"EVAL", script(name).source)
                words = (
                    *call,
                    b"%d" % (len(keys) + 1),
                    server.epoch_key,
                    *keys,
                    server.epoch,
                    arguments,
                )
                packed = b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])
                wire.connection.send_packed_command([b"*%d\r\n%b" % (len(words), packed)], False)
                if known and not wait:
                    wire.unread += 1
                    return b"{}"
                try:
                    reply: bytes | None = wire.read()
                except redis.exceptions.NoScriptError:
                    self._loaded.clear()
                    continue
                self._loaded.add(name)
                if reply is not None:
                    return reply
                server.greet(wire.connection)
            raise redis.ResponseError("the epoch keeps changing")

        return self._use(send)

    def command(self, *words: bytes | str | int) -> Any:
        def send(wire: _Wire) -> Any:
            wire.connection.send_command(*words)
            return wire.read()

        return self._use(send)

    def greet(self) -> None:
        """Reads the server's facts anew."""
        self._idle.clear()
        self.command("PING")

    def _use(self, action: Callable[[_Wire], T]) -> T:
        server = self._server
        with self._slots:
            started = monotonic()
            if self._background:
                self._follow_master(started)
            elif started < server.resting_until:
                raise Unavailable(server.failure)
            while True:
                wire, reused = None, False
                try:
                    with suppress(IndexError):
                        wire = self._idle.pop()
                    reused = wire is not None and wire.node == server.node
                    if wire is None or not reused:
                        wire = _Wire(server)
                        self._loaded.clear()
                        server.greet(wire.connection)
                    result = action(wire)
                except BaseException as error:
                    if wire:  # It may have a reply on its way.
                        wire.connection.disconnect()
                    if not isinstance(error, (redis.RedisError, OSError)):
                        raise
                    self._idle.clear()
                    # A kept connection may be closed, or lead to a former master. Every script
                    # is safe to run twice, so a new one gets a try.
                    if not reused or isinstance(error, redis.TimeoutError):
                        raise server.failed(error, monotonic() - started) from None
                else:
                    server.resting_until = 0
                    self._idle.append(wire)
                    return result

    def _follow_master(self, now: float) -> None:
        if self._server.address.moves and now - self._located_at > 0.5:
            with suppress(redis.RedisError):
                self._server.node = self._server.address.locate()
            self._located_at = monotonic()
