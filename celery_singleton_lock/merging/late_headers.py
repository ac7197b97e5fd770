"""Headers that are added after ``apply_async`` has been passed: by a base class beneath ours, by
the app's ``send_task`` or ``amqp`` class, or by a ``before_task_publish`` receiver.

Where there is such code, a call's identity is known only in the last of those receivers. That is
too late to save the message, but not to merge the call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from celery import signals

from ..config.headers import HEADER

#: Packages whose headers never count, and Celery itself.
_KNOWN = frozenset((
    "celery", __name__.partition(".")[0],
    "asgi_correlation_id", "ddtrace", "django_guid", "django_structlog", "elasticapm",
    "newrelic", "opentelemetry", "scout_apm", "sentry_sdk",
))  # fmt: skip

#: Is given a message's headers and body.
Look = Callable[[dict[str, Any], Any], None]

#: By the name of the message that is being published.
_looks: dict[str, Look] = {}


def _is_from(packages: Collection[str], function: Any) -> bool:
    """Whether it, and each function that it wraps, is from one of these packages."""
    while function is not None:
        code = getattr(function, "_self_wrapper", function)  # wrapt's proxies look like the inner.
        module = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
        if module.partition(".")[0] not in packages:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def may_come(apply_async: Callable[..., Any], app: Any) -> bool:
    for _, receiver in signals.before_task_publish.receivers:
        if not _is_from(_KNOWN, receiver() if isinstance(receiver, weakref.ref) else receiver):
            return True
    steps = apply_async, app.send_task, app.amqp.create_task_message, app.amqp.send_task_message
    return not all(_is_from(_KNOWN, step) for step in steps)


def only_celery_publishes(apply_async: Callable[..., Any], app: Any) -> bool:
    """Whether no other code, not even a tracer, would see an exception that a router raises."""
    return all(_is_from(("celery",), step) for step in (apply_async, app.send_task))


def _last_receiver(headers: dict[str, Any] | None = None, body: Any = None, **_: Any) -> None:
    header = headers.get(HEADER) if _looks and headers else None
    if headers and isinstance(header, dict) and (look := _looks.pop(str(header.get("call")), None)):
        look(headers, body)


@contextmanager
def last_look(call: str, look: Look) -> Iterator[None]:
    """Shows ``look`` the message of that name, once nothing else will change it."""
    signal = signals.before_task_publish
    if not signal.receivers or signal.receivers[-1][1] is not _last_receiver:
        signal.disconnect(_last_receiver)
        signal.connect(_last_receiver, weak=False)
    _looks[call] = look
    try:
        yield
    finally:
        _looks.pop(call, None)
