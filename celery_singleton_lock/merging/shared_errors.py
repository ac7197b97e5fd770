"""Carries a failed run's exception to its followers when no result backend can.

With ``ignore_result``, with no backend or with ``rpc://``, a follower cannot read how a run failed.
It would have to run the body itself to get an exception for its errback. So the run hands its
exception to ``finish.lua`` as JSON, which keeps that in the run's marker if the run has followers.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from celery import states
from kombu.utils import json as kombu_json

if TYPE_CHECKING:
    from celery import Task

#: If an exception's JSON is longer than this, the start of its text replaces its arguments.
_MAX_JSON_LENGTH = 4096
_SHORTENED_TEXT_LENGTH = 300


class _LenientEncoder(kombu_json.JSONEncoder):
    def default(self, value: Any) -> Any:
        try:
            return super().default(value)
        except TypeError:
            return repr(value)


def lenient_json(value: Any) -> str:
    """JSON in which a value that only pickle could carry is written as its ``repr``."""
    return json.dumps(value, cls=_LenientEncoder, skipkeys=True)


def pack(task: Task, error: object) -> str | None:
    """The exception's class and arguments, as a JSON result backend would store them.

    This is called just before the run releases its locks, so it never raises. It returns None for
    an exception that cannot be written, and then the followers run the body themselves.
    """
    if not isinstance(error, Exception):
        return None
    try:
        fields = task.backend.prepare_exception(error, "json")
        if len(text := lenient_json(fields)) > _MAX_JSON_LENGTH:
            text = lenient_json(fields | {"exc_message": [str(error)[:_SHORTENED_TEXT_LENGTH]]})
    except Exception:
        return None
    return text


def as_task_meta(packed: str) -> dict[str, Any]:
    """What ``backend.get_task_meta()`` would have given, had the run stored its failure.

    Damaged text gives the state of a missing result, so that the follower runs the body.
    """
    try:
        return {"status": states.FAILURE, "result": kombu_json.loads(packed)}
    except ValueError:
        return {"status": states.PENDING}
