"""One connection, which runs scripts in the current epoch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import redis

from .scripts import script
from .server import Server, info_of

_WORD = b"$%d\r\n%b\r\n"
#: Each new epoch costs a try. More than a few in a row is no restart, but servers that take turns.
_MOST_EPOCHS = 4
_IN_A_SCRIPT = re.compile(r"user_script|WRONGTYPE")
#: What a server says when it will not serve anyone, which can also come from inside a script.
_REFUSAL = re.compile(r"OOM|READONLY|NOPERM|ACL|MISCONF|NOREPLICAS|MASTERDOWN|BUSY|can't|allowed")


class ScriptError(Exception):
    """The server works, but a script failed on what it found."""


@lru_cache(maxsize=64)
def _template(name: str, loaded: bool, keys: int, epoch_key: bytes, epoch: bytes) -> bytes:
    """A script's request, with a gap for each of its keys and one for its arguments."""
    call = (b"EVALSHA", script(name).sha) if loaded else (b"EVAL", script(name).source)
    words = (*call, b"%d" % (keys + 1), epoch_key, *[None] * keys, epoch, None)
    packed = (_WORD % (len(w), w.replace(b"%", b"%%")) if w is not None else _WORD for w in words)
    return b"*%d\r\n%b" % (len(words), b"".join(packed))


class Connection:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.node = server.node = server.address.locate()
        self._redis = server.address.connection(self.node)
        self._loaded: set[str] = set()  # The scripts that the server has.
        self._unread = 0  # Replies that nobody has waited for.
        #: Seconds to wait for a reply, if that is to be less than the socket's timeout.
        self.reply_within: float | None = None

    @property
    def database(self) -> int:
        return int(self._redis.db or 0)

    def close(self) -> None:
        self._redis.disconnect()

    def read_epoch(self) -> None:
        self._skip_unread()
        self._server.read_epoch(self._redis)

    def check_epoch(self) -> None:
        """Greets the server again if it is another, or has lost the epoch. Behind a proxy, a
        failover leaves this connection open, and the new master has a copy of the old epoch."""
        server = self._server
        changed = self.command("HGET", server.epoch_key, "id") != server.epoch
        run_id = server.info.get("run_id")
        if changed or (run_id and info_of(self._redis, "server").get("run_id") != run_id):
            self.read_epoch()

    def command(self, *words: bytes | str | int) -> Any:
        self._skip_unread()
        self._redis.send_command(*words)
        return self._read()

    def run(
        self, name: str, keys: Sequence[str], arguments: bytes, wait: bool
    ) -> bytes | ScriptError:
        """A script's reply. Without ``wait`` it is only sent, and may be lost."""
        server = self._server
        gaps: list[int | bytes] = []
        for key in map(server.key, keys):
            gaps += (len(key), key)
        for _ in range(_MOST_EPOCHS):
            loaded = name in self._loaded
            template = _template(name, loaded, len(keys), server.epoch_key, server.epoch)
            self._redis.send_packed_command([template % (*gaps, len(arguments), arguments)], False)
            if loaded and not wait:
                self._unread += 1
                return b""
            self._skip_unread()
            try:
                reply: bytes | None = self._read()
            except redis.ResponseError as error:
                if type(error) is not redis.ResponseError or not _is_scripts_fault(str(error)):
                    raise
                return ScriptError(error)
            self._loaded.add(name)
            if reply is not None:
                return reply
            self.read_epoch()
        raise redis.ResponseError("the epoch keeps changing")

    def _read(self) -> Any:
        if self.reply_within and not self._redis.can_read(self.reply_within):
            raise redis.TimeoutError(f"no reply within {self.reply_within:.1f} s")
        return self._redis.read_response()

    def _skip_unread(self) -> None:
        while self._unread:
            self._unread -= 1
            try:
                self._redis.read_response()
            except redis.ResponseError:
                self._loaded.clear()


def _is_scripts_fault(message: str) -> bool:
    return bool(_IN_A_SCRIPT.search(message) and not _REFUSAL.search(message))
