"""Append-only files of JSON lines.

They take no lock, so a process that is frozen or killed while it writes holds nobody up.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

#: Environment variables: where this side keeps its files, and which worker this process belongs to.
DIRECTORY, NODE = "CHAOS_DIRECTORY", "CHAOS_NODE"
#: And the settings of its app, as JSON.
SETTINGS = "CHAOS_SETTINGS"
HISTORY = "history.jsonl"


def append(path: Path, entry: dict[str, Any]) -> None:
    # One write, which starts a line of its own even if a kill cut the last one short.
    with path.open("ab", buffering=0) as file:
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


def record_in(directory: Path, event: str, /, **facts: Any) -> None:
    """Adds to a side's history. Times are ``time.monotonic()``, which all processes share."""
    append(directory / HISTORY, {"event": event, "at": time.monotonic()} | facts)


def record(event: str, **facts: Any) -> None:
    """For a worker or a caller, whose environment names its side."""
    origin = {"node": os.environ[NODE], "pid": os.getpid()}
    record_in(Path(os.environ[DIRECTORY]), event, **origin | facts)
