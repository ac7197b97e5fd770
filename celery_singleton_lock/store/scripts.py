"""The Lua scripts, put together from their files."""

from __future__ import annotations

import hashlib
import re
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


def _read(*names: str) -> str:
    lua = files(__package__) / "lua"
    return "\n".join((lua / f"{name}.lua").read_text(encoding="utf-8") for name in names)


def parts(name: str) -> tuple[str, str, str]:
    """The prelude; the shortcut, if it has a ``--shortcut`` line; its ``--include`` and itself."""
    text = _read(name)
    helpers = " ".join(re.findall(r"^--include (.*)$", text, re.MULTILINE)).split()
    return (
        _read("_prelude") if name != "epoch" else "",
        _read("shortcuts/_ordinary", f"shortcuts/{name}") if "\n--shortcut" in text else "",
        _read(*(f"_{helper}" for helper in helpers), name),
    )


@cache
def script(name: str) -> Script:
    return Script.of("\n".join(parts(name)))
