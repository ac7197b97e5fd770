"""The guarded resource: a counter that refuses a fence lower than one it has seen.

It is a log of requests, whose order in the file decides each one's answer. A read raises the
fence too. Otherwise a stale holder could write between its successor's read and write.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chaos import log


class FencedOff(Exception):
    """A later holder has used the counter."""


def read(name: str, fence: int, run: str) -> int:
    return _request(name, {"run": run, "fence": fence})


def write(name: str, fence: int, run: str, value: int) -> None:
    _request(name, {"run": run, "fence": fence, "write": value})


def writes(path: Path) -> list[int]:
    """Every value that the counter accepted, in order."""
    return [value for request, value in _accepted(path) if "write" in request]


def _request(name: str, request: dict[str, Any]) -> int:
    path = Path(os.environ[log.DIRECTORY], "counters", name)
    log.append(path, request)
    for accepted, value in _accepted(path):
        if accepted == request:
            return value
    raise FencedOff(name)


def _accepted(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    highest = value = 0
    for request in log.read(path):
        if request["fence"] >= highest:
            highest, value = request["fence"], request.get("write", value)
            yield request, value
