"""A moved message is a copy that a worker has published on RabbitMQ in place of one that it held.
This module hides the move, so that the task and the log treat the copy as its original."""

from __future__ import annotations

import logging
from typing import Any, Literal

from ...patches.kombu_messages import KombuMessage
from .holding_queues import times_rejected

#: The header that marks a moved message, until ``restore`` removes it on arrival. Its name and its
#: fields are part of the stored format.
HEADER = "singleton_moved"

#: How the task rejected the original, if that is why the copy was made. Its field is "asked".
Rejection = Literal["reject", "requeue"] | None

#: Celery logs "Task ... received" here, with the task id in the record's ``data``.
_CELERYS_LOGGER = logging.getLogger("celery.worker.strategy")


def header_for(
    message: KombuMessage, worker: str, *, job: str | None = None, rejection: Rejection = None
) -> dict[str, Any]:
    """The header for a copy of ``message`` that the worker of this name publishes. It keeps the
    original's route, because Celery sends a task's retry by the route that its message came by.
    If the original's job goes on running in that worker, ``job`` is the worker's name for it."""
    route = {
        name: message.delivery_info[name] for name in ("exchange", "routing_key", "redelivered")
    }
    return {HEADER: route | {"worker": worker, "running": job, "asked": rejection}}


def restore(message: KombuMessage) -> Rejection:
    """If the delivered message is a moved one, this gives it its original's ``delivery_info``, and
    returns the task's rejection for which it was made, if any. ``RabbitBroker._arrived`` rejects
    the copy for "reject", and lets it run for "requeue"."""
    fields = message.headers.pop(HEADER, None)
    if not isinstance(fields, dict):
        return None
    info = message.delivery_info
    info.update({name: fields.get(name, info[name]) for name in ("exchange", "routing_key")})
    # A copy of a running job's message runs only if that job is cut off, and one that the task
    # requeued runs a second time. In plain Celery the task would see both as redelivered.
    info["redelivered"] |= any(map(fields.get, ("redelivered", "running", "asked")))
    if not fields.get("asked"):
        message.singleton_moved = fields
    # A dead letter keeps this header. If it is replayed, its rejection has been carried out.
    return None if times_rejected(message) else fields.get("asked")


def running_job_of(message: KombuMessage) -> str | None:
    """The ``job`` that was given to ``header_for`` for this copy. None for any other message, and
    once the copy's body has been dropped."""
    job: str | None = getattr(message, "singleton_moved", {}).get("running")
    return job


def mark_as_returned(message: KombuMessage, worker: str) -> None:
    """Makes a message whose copy has failed look as if it had been moved, and had come back. When
    Celery gets it again, it is taken for a possible copy, is not logged as "received", and does not
    count against a ``rate_limit``."""
    message.delivery_info["redelivered"] = True
    message.singleton_moved = {"worker": worker}


def was_moved(message: KombuMessage) -> bool:
    """Whether the message is delivered only because the library has moved it, so that some worker
    has received it before. False for a copy that its task's own requeue has caused. A moved message
    does not count against Celery's ``rate_limit``, and is not reported when it is dropped as a
    copy."""
    return hasattr(message, "singleton_moved")


class ReceivedLogFilter(logging.Filter):
    """Keeps Celery from logging "received" for a moved message that has only come back to the same
    worker, and for the copy of a message whose job is running."""

    def __init__(self, hostname: str) -> None:
        super().__init__()
        self._hostname = hostname
        self._hidden_task_id: object = None

    def install(self) -> None:
        """Adds the filter to Celery's logger, which all the workers of a process share."""
        _CELERYS_LOGGER.addFilter(self)

    def remove(self) -> None:
        """Takes it off again, when the worker ends. A lost connection does not."""
        _CELERYS_LOGGER.removeFilter(self)

    def expect(self, message: KombuMessage) -> None:
        """Call this just before Celery gets a message, to decide whether its log line is hidden."""
        fields = getattr(message, "singleton_moved", {})
        is_hidden = fields.get("running") or fields.get("worker") == self._hostname
        self._hidden_task_id = message.headers.get("id") if is_hidden else None

    def filter(self, record: logging.LogRecord) -> bool:
        """False, which drops the record, if its ``data`` has the task id that ``expect`` has just
        chosen to hide. The event and the signal for "received" are still sent."""
        task_id = getattr(record, "data", {}).get("id")
        return task_id is None or task_id != self._hidden_task_id
