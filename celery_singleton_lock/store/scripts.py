"""The Lua scripts: how each is run on a server. ``lua_source.py`` puts them together."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from redis.exceptions import NoScriptError

from .lua_source import text_of

Reply = TypeVar("Reply")


class Script(NamedTuple):
    source: bytes
    sha: bytes

    @classmethod
    def of(cls, text: str) -> Script:
        source = text.encode()
        return cls(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())

    def command(self, by_hash: bool) -> tuple[bytes, bytes]:
        """The first two words of a request that runs this script."""
        return (b"EVALSHA", self.sha) if by_hash else (b"EVAL", self.source)


@cache
def script(name: str, package: str = __package__) -> Script:
    return Script.of(text_of(name, package))


class ScriptRunner:
    """Runs scripts on one server: by source the first time, which makes the server cache the
    script, and from then on by hash.

    A server loses its cache at a restart or a failover, and then answers NOSCRIPT. With ``resend``
    the script is sent again by source. Without it ``NoScriptError`` is raised, for a caller that
    must first find out what else the server has lost.
    """

    def __init__(self, *, resend: bool) -> None:
        self._resend = resend
        #: The names of the scripts that the server is believed to have in its cache.
        self._cached: set[str] = set()

    def run(self, name: str, send: Callable[..., Reply], *arguments: Any) -> Reply:
        """Returns ``send(name, by_hash, *arguments)``, which must make the request that starts with
        ``Script.command(by_hash)``."""
        try:
            reply = send(name, name in self._cached, *arguments)
        except NoScriptError:
            self.forget_cache()
            if not self._resend:
                raise
            reply = send(name, False, *arguments)
        self._cached.add(name)
        return reply

    def forget_cache(self) -> None:
        """Has the next run of each script send its source."""
        self._cached.clear()
