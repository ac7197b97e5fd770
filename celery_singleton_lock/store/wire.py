"""One connection. redis-py opens it; scripts are packed and read here, which is cheaper."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import redis
from redis.connection import DefaultParser

from .scripts import script
from .server import Server

_WORD = b"$%d\r\n%b\r\n"
#: What a script can answer: JSON, which has no line break; nil; or an error.
_REPLY = re.compile(rb"\$\d+\r\n(.*)\r\n|\$-1\r\n|-(.*)\r\n")


@lru_cache(maxsize=64)
def _template(name: str, loaded: bool, keys: int, epoch_key: bytes, epoch: bytes) -> bytes:
    """A script's request, with a gap for each of its keys and one for its arguments."""
    call = (b"EVALSHA", script(name).sha) if loaded else (b"EVAL", script(name).source)
    words = (*call, b"%d" % (keys + 1), epoch_key, *[None] * keys, epoch, None)
    packed = (_WORD % (len(w), w.replace(b"%", b"%%")) if w is not None else _WORD for w in words)
    return b"*%d\r\n%b" % (len(words), b"".join(packed))


class Wire:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.node = server.node = server.address.locate()
        self.connection = server.address.connection(self.node)
        self._loaded: set[str] = set()  # the scripts that the server has
        self._unread = 0  # replies that nobody has waited for
        self._received = b""

    def greet(self) -> None:
        self._skip_unread()
        self._server.greet(self.connection)

    def command(self, *words: bytes | str | int) -> Any:
        self._skip_unread()
        self.connection.send_command(*words)
        return self.connection.read_response()

    def run(self, name: str, keys: Sequence[str], arguments: bytes, wait: bool) -> bytes:
        """A script's reply. Without ``wait`` it is only sent, and may be lost."""
        server = self._server
        gaps: list[int | bytes] = []
        for key in map(server.key, keys):
            gaps += (len(key), key)
        for _ in range(4):
            loaded = name in self._loaded
            template = _template(name, loaded, len(keys), server.epoch_key, server.epoch)
            request = template % (*gaps, len(arguments), arguments)
            self.connection.send_packed_command([request], False)
            if loaded and not wait:
                self._unread += 1
                return b""
            if self._unread:
                self._skip_unread()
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
                self._read()
            except redis.ResponseError:
                self._loaded.clear()

    def _read(self) -> bytes | None:
        if not self._server.address.is_plain:
            return cast("bytes | None", self.connection.read_response())
        received = self._received
        while not (reply := received.endswith(b"\n") and _REPLY.match(received)):
            if not (more := self.connection._sock.recv(65536)):
                raise redis.ConnectionError("Connection closed by server.")
            received += more
        self._received = received[reply.end() :]
        if reply[2] is not None:
            error = reply[2].decode(errors="replace")
            raise DefaultParser.parse_error(error)  # type: ignore[no-untyped-call]
        return reply[1]
