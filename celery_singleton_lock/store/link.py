"""Runs scripts on connections that are kept at hand, which is much cheaper than redis-py's pool."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import redis

from .scripts import script
from .server import Server, Unavailable


class _Wire:
    """One connection."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.node = server.node = server.address.locate()
        self.connection = server.address.connection(self.node)
        self._loaded: set[str] = set()
        self._unread = 0  # replies that nobody has waited for

    def greet(self) -> None:
        self._skip_unread()
        self._server.greet(self.connection)

    def command(self, *words: bytes | str | int) -> Any:
        self.connection.send_command(*words)
        return self._read()

    def run(self, name: str, keys: Sequence[bytes], arguments: bytes, wait: bool) -> Any:
        server = self._server
        for _ in range(4):
            loaded = name in self._loaded
            call = (b"EVALSHA", script(name).sha) if loaded else (b"EVAL", script(name).source)
            words = (*call, b"%d" % (len(keys) + 1), server.epoch_key, *keys)
            words += (server.epoch, arguments)
            packed = b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])
            self.connection.send_packed_command([b"*%d\r\n%b" % (len(words), packed)], False)
            if loaded and not wait:
                self._unread += 1
                return b""
            reply = self._read()
            self._loaded.add(name)
            if reply is not None:
                return reply
            self.greet()
        raise redis.ResponseError("the epoch keeps changing")

    def _skip_unread(self) -> None:
        while self._unread:
            self._unread -= 1
            try:
                self.connection.read_response()
            except redis.ResponseError:
                self._loaded.clear()

    def _read(self) -> Any:
        self._skip_unread()
        return self.connection.read_response()


class Link:
    """Safe to share between threads or greenlets. It takes no lock, so a fork cannot strand one.

    A ``background`` link belongs to one thread, which has the time to keep trying a server that
    is down and to ask Sentinel where the master is. Others learn of both through the ``Server``.
    """

    def __init__(self, server: Server, *, background: bool = False) -> None:
        self._server = server
        self._background = background
        self._located_at = monotonic()
        #: One entry for each connection that may be opened, with the last used on top. By process
        #: id, because uWSGI forks without Python's hooks.
        self._idle: dict[int, list[_Wire | None]] = {}

    def run(self, name: str, keys: Sequence[bytes], arguments: bytes, wait: bool = True) -> Any:
        """A script's reply. Without ``wait`` it is only sent, and may be lost."""
        return self._use(_Wire.run, name, keys, arguments, wait)

    def command(self, *words: bytes | str | int) -> Any:
        return self._use(_Wire.command, *words)

    def greet(self) -> None:
        """Reads the server's facts anew."""
        self._use(_Wire.greet)

    def _use(self, action: Callable[..., Any], *arguments: Any) -> Any:
        server, pid = self._server, os.getpid()
        if (idle := self._idle.get(pid)) is None:
            idle = self._idle.setdefault(pid, [None] * server.address.max_connections)
        while True:
            if self._background:
                self._follow_master()
            elif server.resting_until and monotonic() < server.resting_until:
                raise Unavailable(server.failure)
            try:
                wire = idle.pop()
                break
            except IndexError:
                time.sleep(0.001)
        started, sound = monotonic(), None
        try:
            if wire and wire.node == server.node:
                try:
                    result = action(wire, *arguments)
                    sound = wire
                except redis.TimeoutError:
                    raise
                except (redis.RedisError, OSError):
                    # It may be closed, lead to a former master, or have lost its scripts. A new
                    # one gets a try, as every script is safe to run twice.
                    wire.connection.disconnect()
            if not sound:
                wire = _Wire(server)
                wire.greet()
                result = action(wire, *arguments)
                sound = wire
        except (redis.RedisError, OSError) as error:
            raise server.failed(error, monotonic() - started) from None
        finally:
            if wire and not sound:  # It may have a reply on its way.
                wire.connection.disconnect()
            idle.append(sound)
        server.resting_until = 0
        return result

    def _follow_master(self) -> None:
        if self._server.address.moves and monotonic() - self._located_at > 0.5:
            with suppress(redis.RedisError):
                self._server.node = self._server.address.locate()
            self._located_at = monotonic()
