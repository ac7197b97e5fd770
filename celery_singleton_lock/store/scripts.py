"""The Lua scripts: each file, after the prelude and the helpers on its ``--include`` line."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _read(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


@cache
def script(name: str) -> Script:
    body = _read(name)
    included = " ".join(re.findall(r"^--include (.*)$", body, re.MULTILINE)).split()
    helpers = [] if name == "epoch" else ["prelude", *included]
    source = "\n".join([*(_read(f"_{helper}") for helper in helpers), body]).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
