"""Sends an errback as a job when its locks are taken.

Celery calls an errback that takes ``(request, exc, traceback)`` directly, in the process that saw
the failure. That can be a worker's main process, which must never wait for a lock.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from celery import uuid
from celery.app.task import Context
from kombu.utils import json as kombu_json

from ..config.headers import HEADER
from ..runtime import report, threads
from .call_options import route_of
from .header import text_of
from .publish import EXTRA
from .shared_errors import lenient_json

if TYPE_CHECKING:
    from celery import Task

    from ..config.options import Options

#: Seconds between tries to publish, while the broker is down.
_RETRY_PAUSE = 1.0


def is_errback_call(args: Sequence[Any]) -> bool:
    """Whether a direct call has the arguments that Celery gives to an errback."""
    return len(args) >= 3 and isinstance(args[0], Context) and isinstance(args[1], BaseException)


def send_later(task: Task, own: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Publishes the errback, with the request and the exception packed as JSON.

    It is sent under "wait", so it is never merged: each failure must get its own errback.
    """
    request, error, *rest = args
    fields = {k: v for k, v in vars(request).items() if not k.startswith(("_", "singleton"))}
    packed = [
        lenient_json(each) for each in (fields, task.backend.prepare_exception(error, "json"))
    ]
    options = {
        EXTRA: {"errback": True, "policy": "wait" if own.policy.excludes else None},
        "headers": {k: v for k, v in (request.headers or {}).items() if k != HEADER},
        "task_id": uuid(),
        "parent_id": text_of(request.id),
        "ignore_result": True,
        # It goes to the failed task's queue, whose workers would have run it directly.
        **route_of(request),
    }

    def try_to_send() -> bool:
        try:
            task.apply_async([*packed, *rest], kwargs, **options)
        except task.OperationalError as failure:
            message = "cannot be sent as a job yet: the broker gave %s"
            report.about(
                logging.WARNING, "not_put_off", task, None, message, type(failure).__name__
            )
            return False
        return True

    def retry_until_sent() -> None:
        while not try_to_send():
            time.sleep(_RETRY_PAUSE)

    if not try_to_send():
        threads.start(retry_until_sent, "errback")


def unpack(task: Task, args: Sequence[Any]) -> list[Any]:
    """The arguments of an errback that was sent as a job, as Celery would have given them."""
    request, error = (kombu_json.loads(each) for each in args[:2])
    return [Context(request), task.backend.exception_to_python(error), *args[2:]]
