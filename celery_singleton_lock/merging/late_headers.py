"""Headers that other code adds to a message after ``SingletonTask.apply_async`` has passed it on.

That code can be a later base class of the task, the app's ``send_task`` or ``amqp`` class, or a
``before_task_publish`` receiver. Headers can decide which job a call is, so where such code exists,
the call claims its job in the last of those receivers. By then the message will be sent even if it
is a duplicate, but the call can still be merged.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from celery import signals

from ..config.headers import HEADER
from ..patches import receivers

#: Packages that add no header that could make two calls different jobs: Celery, this library, and
#: tracers and loggers.
_HARMLESS_PACKAGES = frozenset((
    "celery", __name__.partition(".")[0],
    "asgi_correlation_id", "ddtrace", "django_guid", "django_structlog", "elasticapm",
    "newrelic", "opentelemetry", "scout_apm", "sentry_sdk",
))  # fmt: skip

#: It is given a message's headers, which it may change, and the message's body.
Inspector = Callable[[dict[str, Any], Any], None]

#: The inspector of each message that is being published, by the "call" in this library's header.
_inspectors: dict[str, Inspector] = {}


def _are_from(packages: Collection[str], functions: Iterable[Any]) -> bool:
    """Whether these functions, and all that they wrap, are from these packages."""
    for outermost in functions:
        # A method passes attributes on to its function, but is slow to find that one is missing.
        function = outermost.__func__ if type(outermost) is MethodType else outermost
        while function is not None:
            is_plain = type(function) is FunctionType
            code = function if is_plain else receivers.wrapper_behind_proxy(function)
            module = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
            if module.partition(".")[0] not in packages:
                return False
            function = getattr(function, "__wrapped__", None)
    return True


def may_be_added(*steps: Callable[..., Any]) -> bool:
    """Whether any code that might add a counted header stands between here and the broker.

    ``steps`` are the functions of the task and the app through which a message is published.
    """
    hooks = receivers.receivers_of(signals.before_task_publish)
    return not _are_from(_HARMLESS_PACKAGES, (*hooks, *steps))


def only_celery_publishes(apply_async: Callable[..., Any], app: Any) -> bool:
    """Whether only Celery's own code runs between here and the router.

    A duplicate call can then be stopped by an exception from the router. Any other code on the way,
    even a tracer, would see that exception and might report it.
    """
    return _are_from(("celery",), (apply_async, app.send_task))


def _run_inspector(headers: dict[str, Any] | None = None, body: Any = None, **_: Any) -> None:
    """The last receiver of ``before_task_publish``. Messages without an inspector pass through."""
    header = headers.get(HEADER) if _inspectors and headers else None
    call = str(header.get("call")) if isinstance(header, dict) else ""
    if headers and (inspector := _inspectors.pop(call, None)):
        inspector(headers, body)


@contextmanager
def inspecting_final_message(call: str, inspector: Inspector) -> Iterator[None]:
    """Calls ``inspector`` when the block publishes the message of ``call``, after all other code
    has changed that message."""
    receivers.connect_last(signals.before_task_publish, _run_inspector)
    _inspectors[call] = inspector
    try:
        yield
    finally:
        _inspectors.pop(call, None)
