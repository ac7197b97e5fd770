"""Calls of one job whose headers differ are variants of it. Each has runs of its own."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ..config import headers
from ..config.locks import UNLIMITED, Need, Rate
from ..config.settings import Settings
from ..runtime import report
from ..store import Message

#: To name a header that differs, the last call of this many jobs is remembered.
_MOST_JOBS = 1000
#: No app has more headers than this, unless their names are data.
_MOST_WARNINGS = 100

_last_call: dict[tuple[str, str | None], Mapping[str, str]] = {}
_warned_of: set[str] = set()


def counted(found: Mapping[str, Any] | None, settings: Settings) -> dict[str, str]:
    return headers.counted(found, settings.headers) if found else {}


def set_variant(message: Message, hashes: Mapping[str, str], settings: Settings) -> None:
    """Unless the app has listed its headers, they only keep calls from merging."""
    listed = settings.headers
    if message.identity and (listed or message.policy.merges):
        message.variant = headers.variant(hashes, listed)
        message.variants_exclude = not listed


def job_needs(message: Message, settings: Settings, rate: Rate | None = None) -> list[Need]:
    """A variant also takes a permit in the job itself, which direct calls and messages without
    headers take alone. Variants by listed headers share that, and so run side by side.

    Runs that exclude each other share the ``rate`` too."""
    task = message.task
    if not (message.variant and message.identity):
        return [Need(message.job, task=task, rate=rate)]
    if settings.headers:
        return [
            Need(message.job, task=task, rate=rate),
            Need(message.identity, UNLIMITED, task=task),
        ]
    return [Need(message.job, task=task), Need(message.identity, task=task, rate=rate)]


def is_watching() -> bool:
    """Whether a call without headers could differ from one that this process has seen."""
    return bool(_last_call)


def warn_of_differences(message: Message, hashes: Mapping[str, str], settings: Settings) -> None:
    """Once in a process for each header's name, and only while the app has not listed any."""
    if not (hashes or _last_call) or settings.headers is not None or not message.policy.merges:
        return
    if len(_last_call) >= _MOST_JOBS:
        _last_call.clear()
    job = message.task, message.identity
    before, _last_call[job] = _last_call.get(job, hashes), hashes
    if before == hashes or len(_warned_of) >= _MOST_WARNINGS:
        return
    for name in sorted({name for name, _ in before.items() ^ hashes.items()} - _warned_of):
        _warned_of.add(name)
        report.log(
            logging.WARNING,
            "header",
            "Calls of %s differ in the header %r, so they are not merged, and run one after the "
            "other. Set singleton_lock_headers to the headers that tell jobs apart, or to [].",
            message.task,
            name,
            task_name=message.task,
        )
