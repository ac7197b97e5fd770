"""One connection to the locks' Redis. It sends the server's epoch with each script, and reads the
epoch again when a script finds that it has changed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import redis

from .scripts import ScriptRunner, script
from .server import Server, info_of

#: One word of a request in Redis's protocol: its length, and its bytes.
_WORD = b"$%d\r\n%b\r\n"
#: How often a script is sent before giving up, if it finds another epoch each time. One restart
#: changes the epoch once. More changes in a row mean that one address leads to several servers.
_MOST_EPOCHS = 4
#: Matches the text of an error that was raised inside a script.
_IN_A_SCRIPT = re.compile(r"user_script|WRONGTYPE")
#: Matches the text of an error by which the server refuses a command, whatever the keys hold. That
#: is an outage and no ``ScriptError``, even if the command was a script's.
_REFUSAL = re.compile(r"OOM|READONLY|NOPERM|ACL|MISCONF|NOREPLICAS|MASTERDOWN|BUSY|can't|allowed")


class ScriptError(Exception):
    """The server works, but a script failed on what it found in its keys."""


@lru_cache(maxsize=64)
def _template(name: str, by_hash: bool, keys: int, epoch_key: bytes, epoch: bytes) -> bytes:
    """A script's request, packed in advance as a ``%`` format. The caller fills in the length and
    the bytes of each of the ``keys`` keys, and then those of the encoded arguments."""
    call = script(name).command(by_hash)
    words = (*call, b"%d" % (keys + 1), epoch_key, *[None] * keys, epoch, None)
    packed = (_WORD % (len(w), w.replace(b"%", b"%%")) if w is not None else _WORD for w in words)
    return b"*%d\r\n%b" % (len(words), b"".join(packed))


class Connection:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.node = server.node = server.address.locate()
        self._redis = server.address.connection(self.node)
        # NOSCRIPT can be the only sign that a proxy has switched to another server. So it is raised
        # to the pool, which then opens a new connection and reads the epoch again.
        self._scripts = ScriptRunner(resend=False)
        #: How many replies are still to be read, to scripts that were sent without ``wait``.
        self._unread = 0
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
        """Reads the epoch again if the stored one has changed, or another server answers. Behind
        a proxy, a failover leaves this connection open and the new master has a copy of the old
        epoch, so that only its ``run_id`` shows the change."""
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
        """Runs a script and returns its reply. Without ``wait`` it may return ``b""`` as soon as
        the script is sent, and the caller never learns whether the script ran."""
        fields: list[int | bytes] = []
        for key in self._server.keys(keys):
            fields += (len(key), key)
        fields += (len(arguments), arguments)
        for _ in range(_MOST_EPOCHS):
            try:
                reply = self._scripts.run(name, self._send, len(keys), tuple(fields), wait)
            except redis.ResponseError as error:
                if type(error) is not redis.ResponseError or not _is_scripts_fault(str(error)):
                    raise
                return ScriptError(error)
            if reply is not None:  # A script returns nil if it was sent with an old epoch.
                return reply
            self.read_epoch()
        raise redis.ResponseError("the epoch keeps changing")

    def _send(
        self, name: str, by_hash: bool, keys: int, fields: tuple[int | bytes, ...], wait: bool
    ) -> bytes | None:
        """A script that is sent by source is always waited for, to know that the server has it."""
        template = _template(name, by_hash, keys, self._server.epoch_key, self._server.epoch)
        self._redis.send_packed_command([template % fields], False)
        if by_hash and not wait:
            self._unread += 1
            return b""
        if self._unread:
            self._skip_unread()
        reply: bytes | None = self._read()
        return reply

    def _read(self) -> Any:
        if self.reply_within and not self._redis.can_read(self.reply_within):
            raise redis.TimeoutError(f"no reply within {self.reply_within:.1f} s")
        return self._redis.read_response()

    def _skip_unread(self) -> None:
        while self._unread:
            self._unread -= 1
            try:
                self._redis.read_response()
            except redis.ResponseError:  # It may be NOSCRIPT.
                self._scripts.forget_cache()


def _is_scripts_fault(message: str) -> bool:
    return bool(_IN_A_SCRIPT.search(message) and not _REFUSAL.search(message))
