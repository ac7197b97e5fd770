"""A step of a workflow is a guest of the job that spans it, and so does not wait for that job's
locks. It takes permits of its own all the same, which outlast its host's."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

from ..config.locks import Need
from ..store import Holder
from ..store.holder import GUESTS

#: Each step has a stamp of this name, followed by its host's token. The value is the host's job.
STAMP = "singleton_host_"


def hosts_of(request: Any) -> dict[str, Any]:
    """By token, the jobs whose workflow a task's request is a step of."""
    stamps = request.stamps if isinstance(request.stamps, dict) else {}
    return {key.removeprefix(STAMP): job for key, job in stamps.items() if key.startswith(STAMP)}


def as_guest(holder: Holder, hosts: dict[str, Any]) -> Holder:
    """Guests stand in no line at a host's lock, so they first pass a lock of their own like it."""
    named = [need for need in holder.needs if need.lock]
    if not (hosts and named):
        return holder
    tokens = sorted(hosts)
    among_guests = [
        Need(_hash(f"{tokens} {need.name}"), need.limit, need.label, GUESTS) for need in named
    ]
    jobs = [need for need in holder.needs if not need.lock]
    return replace(holder, needs=[*jobs, *among_guests, *named], hosts=tokens)


def _hash(text: str) -> str:
    return hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
