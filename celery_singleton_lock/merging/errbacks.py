"""An errback that takes ``(request, exc, traceback)`` is called on the spot, even in a worker's
main process. If its locks are taken, it is sent as a job instead."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from celery import uuid
from celery.app.task import Context
from kombu.utils import json as kombu_json

from ..config.headers import HEADER
from ..runtime import report
from .call_options import route_of
from .header import text_of
from .publish import EXTRA

if TYPE_CHECKING:
    from celery import Task

    from ..config.options import Options

_TRY_AGAIN = 1.0


class _Encoder(kombu_json.JSONEncoder):
    """The failed task's serializer may carry more than JSON does."""

    def default(self, value: Any) -> Any:
        try:
            return super().default(value)
        except TypeError:
            return repr(value)


def is_errback_call(args: Sequence[Any]) -> bool:
    return len(args) >= 3 and isinstance(args[0], Context) and isinstance(args[1], BaseException)


def send_later(task: Task, own: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """It is never merged, since each failure is owed its own errback."""
    request, error, *rest = args
    fields = {k: v for k, v in vars(request).items() if not k.startswith(("_", "singleton"))}
    packed = [
        json.dumps(each, cls=_Encoder, skipkeys=True)
        for each in (fields, task.backend.prepare_exception(error, "json"))
    ]
    options = {
        EXTRA: {"errback": True, "policy": "wait" if own.policy.excludes else None},
        "headers": {k: v for k, v in (request.headers or {}).items() if k != HEADER},
        "task_id": uuid(),
        "parent_id": text_of(request.id),
        "ignore_result": True,
        **route_of(request),  # The workers of the failed task are the ones that would have run it.
    }

    def is_sent() -> bool:
        try:
            task.apply_async([*packed, *rest], kwargs, **options)
        except task.OperationalError as failure:
            message = "cannot be sent as a job yet: the broker gave %s"
            report.about(
                logging.WARNING, "not_put_off", task, None, message, type(failure).__name__
            )
            return False
        return True

    def insist() -> None:
        while not is_sent():
            time.sleep(_TRY_AGAIN)

    if not is_sent():
        threading.Thread(target=insist, daemon=True).start()


def unpack(task: Task, args: Sequence[Any]) -> list[Any]:
    """The arguments of an errback that was sent as a job, as Celery would have given them."""
    request, error = (kombu_json.loads(each) for each in args[:2])
    return [Context(request), task.backend.exception_to_python(error), *args[2:]]
