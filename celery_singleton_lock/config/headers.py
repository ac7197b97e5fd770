"""Decides which of a message's headers count. A header counts if it may change what the call asks
for, as a tenant's name does. Calls whose counted headers differ are not merged.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from kombu.utils import json

#: The header that this library adds to a message.
HEADER = "singleton_lock"
#: Celery's beat sets this header on what it sends, except in Celery 5.5.
BEAT_HEADER = "celery_beat_task"

#: Celery's own headers never count. Every message has them, so they are removed by a set operation
#: before any pattern is tried.
_CELERYS = frozenset((
    "lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries",
    "timelimit", "root_id", "parent_id", "argsrepr", "kwargsrepr", "origin", "ignore_result",
    "replaced_task_nesting", "stamped_headers", "stamps", "compression", "redelivered", HEADER,
))  # fmt: skip

_WAS_SENT = "((en)?queued | published | sent | submitted | dispatched | produced | created)"
_TIME = "((date)?time | timestamp | ts)"
#: The headers that tell how or when a call was sent, and nothing of what it asks for. A name is
#: matched in lower case, with "-" in place of "_".
_UNCOUNTED = re.compile(
    rf"""
    # schedulers, and this library
    celery-beat-task | periodic-task-name | redbeat-.* | meth | groups | singleton-.*
    # brokers
    | x-(death | (first|last)-death-.* | delivery-count | acquired-count | delay | received-from)
    | x-(shovelled | opt-.* | stream-offset)
    # tracers
    | (elastic-apm-|x-)?trace(parent|state) | baggage | b3 | x-b3-.* | uber-trace-id | uberctx-.*
    | ot-(tracer|baggage)-.* | x-amzn-trace-id | x-cloud-trace-context | elasticapm
    | sentry-.* | x-datadog-.* | dd-pathway-ctx.* | -?dd[-.].* | newrelic | x-newrelic-.*
    | --django-structlog--
    # request ids
    | (http-)?(x-)?(parent-|celery-)?(request|req|correlation|trace|span)-?(id|guid)
    | celery-(parent|current)-id | cid
    # When the message was sent. HireFire's "run-at" is that too, or else a copy of the eta.
    | scout-task-start | (x-)?(request|queue)-start | run-at
    | -* (x-)? ((celery|task|job|message|msg)-?)* (
        timestamp | ts
        | {_WAS_SENT} -? (at|on)
        | {_TIME} -? {_WAS_SENT}
        | ({_WAS_SENT} | (en)?queue | publish | send | submit | dispatch | creation) -? {_TIME}
      ) (-?(in-)?([mun]?s|utc|unix|epoch|iso))* -*
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def _counts(name: str) -> bool:
    return not _UNCOUNTED.fullmatch(name.lower().replace("_", "-"))


def counted(headers: Mapping[str, Any], only: Collection[str] | None) -> dict[str, str]:
    """Returns the headers that count, each with a hash of its value. ``only`` is the setting
    ``singleton_lock_headers``: if it is set, exactly the headers that it names count.
    """
    if isinstance(nested := headers.get("headers"), Mapping):  # Sentry and Datadog nest some.
        headers = {**nested, **headers, "headers": None}
    if only is not None:
        wanted = {name.lower() for name in only}
        names = [name for name in headers if str(name).lower() in wanted]
    elif names := list(headers.keys() - _CELERYS):
        stamps = headers.get("stamped_headers")
        stamps = stamps if isinstance(stamps, (list, tuple)) else ()
        names = [name for name in names if _counts(str(name)) and name not in stamps]
    return {str(name): _hash(_text(headers[name])) for name in names if headers[name] is not None}


def variant(hashes: Mapping[str, str], only: Collection[str] | None) -> str | None:
    """Returns the name of a call's variant, from its counted headers. Part of the stored format.

    A call with no counted header has no variant, unless the app lists its headers in ``only``.
    """
    return _hash(ascii(sorted(hashes.items()))) if hashes or only else None


def stamp_name(header: object, value: object) -> str:
    """The name under which a revoke by this stamp is stored in the set of revoked ids."""
    return f"stamp {_hash(_text([header, value]))}"


def stamp_names(stamps: Mapping[str, Any]) -> list[str]:
    return [
        stamp_name(header, value)
        for header, values in stamps.items()
        for value in (values if isinstance(values, (list, tuple)) else [values])
    ]


def _text(value: Any) -> str:
    try:
        return str(json.dumps(value, sort_keys=True))
    except (TypeError, ValueError):  # JSON cannot carry it, or its keys cannot be sorted.
        return ascii(value)


def _hash(text: str) -> str:
    return hashlib.blake2s(text.encode(), digest_size=12).hexdigest()
