"""Append-only files of JSON lines.

They take no lock, so a process that is frozen or killed while it writes holds nobody up.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

#: Environment variables: where the run keeps its files, and which worker this process belongs to.
DIRECTORY, NODE = "CHAOS_DIRECTORY", "CHAOS_NODE"


def append(name: str, entry: dict[str, Any]) -> None:
    # One write, which starts a line of its own even if a kill cut the last one short.
    with Path(os.environ[DIRECTORY], name).open("ab", buffering=0) as file:
        file.write(b"\n" + json.dumps(entry).encode())


def read(path: Path, *, last_bytes: int = 0) -> list[dict[str, Any]]:
    entries = []
    with path.open("rb") as file:
        if last_bytes:
            file.seek(max(path.stat().st_size - last_bytes, 0))
            file.readline()
        for line in file:
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
    return entries


def record(event: str, **facts: Any) -> None:
    """Add to the history. Times are ``time.monotonic()``, which all processes share."""
    origin = {"at": time.monotonic(), "node": os.environ[NODE], "pid": os.getpid()}
    append("history.jsonl", {"event": event} | origin | facts)
