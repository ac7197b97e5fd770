"""The one message header: what the caller tells the worker."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, fields
from typing import Any

HEADER = "singleton_lock"
VERSION = 1
BEAT_HEADER = "celery_beat_task"


def random_name() -> str:
    return os.urandom(12).hex()


def header_of(request: Any, name: str) -> Any:
    """A message's header. Celery leaves ``request.headers`` unfilled if one of them is named
    "headers", as with Sentry and Datadog; under protocol 1 it fills only that."""
    return request.get(name) or (request.get("headers") or {}).get(name)


def waiter_name(hostname: str | None = None) -> str:
    return f"{hostname or socket.gethostname()}/{os.getpid()}/{random_name()[:8]}"


@dataclass
class Envelope:
    #: The task id it was written for. Users pass headers on to other tasks.
    id: str
    #: Names this message. Its copies share it; its retries do not.
    call: str
    #: The identity under which it made its claim.
    job: str | None = None
    #: The generation that it belongs to. None until a claim is made.
    gen: str | None = None
    #: Under "latest", its place among the job's calls.
    rank: str | None = None
    #: Whether anything can observe its outcome.
    watched: bool = False
    #: Whether it is a step of a workflow, and so is never replaced.
    firm: bool = False
    #: Its number in line, once it has had to wait.
    ticket: str | None = None
    #: How often it was published again.
    put_offs: int = 0

    def header(self) -> dict[str, Any]:
        return {"v": VERSION} | {name: value for name, value in vars(self).items() if value}

    @classmethod
    def read(cls, request: Any, task_id: str) -> Envelope | None:
        """None if there is no envelope for this id, in a format that this release knows."""
        header = header_of(request, HEADER)
        if (
            not isinstance(header, dict)
            or header.get("v") != VERSION
            or header.get("id") != task_id
        ):
            return None
        return cls(**{name: header[name] for name in _FIELDS.intersection(header)})


_FIELDS = frozenset(field.name for field in fields(Envelope))
