"""Calls of one job whose headers differ are variants of it. Each has runs of its own."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ..config import headers
from ..config.locks import UNLIMITED, PermitSpec, Rate
from ..config.settings import Settings
from ..runtime import report
from ..store import Message

#: To warn of a header that differs between calls, the last call's headers are remembered for up to
#: this many jobs.
_MOST_JOBS = 1000
#: A bound on the warnings, for an app whose header names are data and so never repeat.
_MOST_WARNINGS = 100

_last_call: dict[tuple[str, str | None], Mapping[str, str]] = {}
_warned_of: set[str] = set()


def counted(found: Mapping[str, Any] | None, settings: Settings) -> dict[str, str]:
    return headers.counted(found, settings.headers) if found else {}


def set_variant(message: Message, hashes: Mapping[str, str], settings: Settings) -> None:
    """Gives the message its variant, from the hashes of its counted headers.

    If the app lists its headers, the variants of a job run side by side. If it does not, they are
    only kept from merging, and still run one at a time.
    """
    listed = settings.headers
    if message.identity and (listed or message.policy.merges):
        message.variant = headers.variant(hashes, listed)
        message.variants_exclude = not listed


def read_headers(message: Message, found: Mapping[str, Any] | None, settings: Settings) -> None:
    """Gives a call its variant, and warns if its headers differ from those of the previous call."""
    if found or settings.headers or _last_call:
        hashes = counted(found, settings)
        set_variant(message, hashes, settings)
        warn_of_differences(message, hashes, settings)


def job_permit_specs(
    message: Message, settings: Settings, rate: Rate | None = None
) -> list[PermitSpec]:
    """Returns the permits that a message takes in its job, before any named lock.

    A message with no variant takes the only permit in the record of its identity. A variant takes
    the only permit in a record of its own, and one in the identity's record as well, so that it
    excludes direct calls and messages without headers. If the app lists its headers, that second
    permit has no limit, and so variants run side by side.

    ``rate`` is the task's ``min_interval``. It goes on the record in which runs exclude each other.
    """
    task = message.task
    if not (message.variant and message.identity):
        return [PermitSpec(message.job, task=task, rate=rate)]
    if settings.headers:
        return [
            PermitSpec(message.job, task=task, rate=rate),
            PermitSpec(message.identity, UNLIMITED, task=task),
        ]
    return [PermitSpec(message.job, task=task), PermitSpec(message.identity, task=task, rate=rate)]


def has_seen_headers() -> bool:
    """Whether this process has seen a call with a counted header. From then on a call with none
    must be passed to ``warn_of_differences`` too, because it may differ from that one.
    """
    return bool(_last_call)


def warn_of_differences(message: Message, hashes: Mapping[str, str], settings: Settings) -> None:
    """Logs a warning if a header keeps this call from merging with the job's previous call.

    It warns once in a process for each header's name, and only if ``singleton_lock_headers`` is
    unset.
    """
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
