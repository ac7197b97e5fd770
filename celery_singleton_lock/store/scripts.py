"""The Lua scripts: how each is put together from its files, and how it is run on a server."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from redis.exceptions import NoScriptError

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


def _read(name: str, package: str) -> str:
    return (files(package) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def _includes_of(text: str, package: str) -> Iterator[str]:
    """Yields the text of each file that ``text`` names in an ``--include`` line, each after the
    files that it includes itself."""
    for name in " ".join(re.findall(r"^--include (.*)$", text, re.MULTILINE)).split():
        yield from _includes_of(included := _read(f"_{name}", package), package)
        yield included


def text_of(name: str, package: str = __package__) -> str:
    """The whole source of a script in a package's ``lua/`` folder: ``_prelude.lua``, then the files
    that the script includes, then its own file."""
    text = _read(name, package)
    if name == "epoch":  # The prelude stops unless the epoch is right, and this script creates it.
        return text
    return "\n".join([_read("_prelude", package), *_includes_of(text, package), text])


@cache
def script(name: str, package: str = __package__) -> Script:
    """Each new connection sends a script's source once, so comment lines are emptied. They are not
    removed, so that a line number in an error still counts the lines of ``text_of``."""
    return Script.of(re.sub(r"(?m)^ *--.*$", "", text_of(name, package)))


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
