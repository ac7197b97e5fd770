"""A message that a worker has replaced with a copy on RabbitMQ. The task sees no difference."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from kombu.utils.limits import TokenBucket

#: The copy's header. It is part of the stored format, and is removed as the copy arrives.
HEADER = "singleton_moved"

#: What the task had asked of the original, if the copy was made for that.
Asked = Literal["reject", "requeue"] | None


def header_for(
    message: Any, worker: str, *, is_running: bool = False, asked: Asked = None
) -> dict[str, Any]:
    """Celery sends a retry by the route that its message came by, so the copy remembers that."""
    route = {
        name: message.delivery_info[name] for name in ("exchange", "routing_key", "redelivered")
    }
    return {HEADER: route | {"worker": worker, "running": is_running, "asked": asked}}


def restore(message: Any) -> Asked:
    """Makes a delivered copy look like its original."""
    fields = message.headers.pop(HEADER, None)
    if not isinstance(fields, dict):
        return None
    info = message.delivery_info
    info.update({name: fields.get(name, info[name]) for name in ("exchange", "routing_key")})
    # The copy of a running job's message runs only if that job is cut off, as a redelivery does.
    info["redelivered"] |= any(map(fields.get, ("redelivered", "running", "asked")))
    if not fields.get("asked"):
        message.singleton_moved = fields
    return fields.get("asked")


def was_moved(message: Any) -> bool:
    """Whether this delivery is the library's doing alone. Celery has seen the message before."""
    return hasattr(message, "singleton_moved")


def exempt_from_rate_limits(consumer: Any) -> None:
    """Each delivery spends a token of its task's ``rate_limit``, and the original has spent one."""

    def limit(celerys: Callable[..., Any], request: Any, bucket: Any, tokens: int) -> Any:
        return celerys(request, TokenBucket(1) if was_moved(request.message) else bucket, tokens)

    consumer._limit_task = partial(limit, consumer._limit_task)
    consumer._limit_post_eta = partial(limit, consumer._limit_post_eta)


class ReceivedOnce(logging.Filter):
    """Keeps Celery from logging "received" for a message that has only come back to this worker,
    and for the copy of a message whose job is running."""

    def __init__(self, hostname: str) -> None:
        super().__init__()
        self._hostname = hostname
        self._task_id: object = None

    def expect(self, message: Any) -> None:
        """Celery is about to be shown this message."""
        fields = getattr(message, "singleton_moved", {})
        is_known = fields.get("running") or fields.get("worker") == self._hostname
        self._task_id = message.headers.get("id") if is_known else None

    def filter(self, record: logging.LogRecord) -> bool:
        task_id = getattr(record, "data", {}).get("id")
        return task_id is None or task_id != self._task_id
