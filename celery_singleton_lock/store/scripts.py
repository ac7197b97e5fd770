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


def _read(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def text_of(name: str) -> str:
    """The prelude, the files that its ``--include`` line names, and the script itself."""
    text = _read(name)
    if name == "epoch":  # It makes what the prelude checks.
        return text
    included = " ".join(re.findall(r"^--include (.*)$", text, re.MULTILINE)).split()
    return "\n".join([*(_read(f"_{part}") for part in ("prelude", *included)), text])


@cache
def script(name: str) -> Script:
    return Script.of(text_of(name))
