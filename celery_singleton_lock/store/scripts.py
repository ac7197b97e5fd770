"""The Lua scripts, put together from their files."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Script(NamedTuple):
    source: bytes
    sha: bytes

    @classmethod
    def of(cls, text: str) -> Script:
        source = text.encode()
        return cls(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


def _read(name: str, package: str) -> str:
    return (files(package) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def _parts_of(text: str, package: str) -> Iterator[str]:
    """The files that its ``--include`` line names, each after those that it includes itself."""
    for name in " ".join(re.findall(r"^--include (.*)$", text, re.MULTILINE)).split():
        yield from _parts_of(part := _read(f"_{name}", package), package)
        yield part


def text_of(name: str, package: str = __package__) -> str:
    """The prelude, the files that it includes, and the script itself, from a package's ``lua/``."""
    text = _read(name, package)
    if name == "epoch":  # It makes what the prelude checks.
        return text
    return "\n".join([_read("_prelude", package), *_parts_of(text, package), text])


@cache
def script(name: str, package: str = __package__) -> Script:
    return Script.of(text_of(name, package))
