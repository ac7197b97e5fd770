"""Adds attributes and events to the current OpenTelemetry span, if one is recording.

It starts no span: Celery's instrumentation or the program does. It also never imports
OpenTelemetry, because a process that has not imported it has no span.
"""

from __future__ import annotations

import re
import sys
from typing import Any

#: The key, in a request's properties, under which the main process tells the pool what the message
#: last waited for.
WAITED_FOR = "singleton_waited_for"

_API = "opentelemetry.trace"
_POSITION = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})")


def span() -> Any:
    """The current span, or None if there is none that is recording."""
    if _API not in sys.modules:
        return None
    # Another thread may be halfway through the import.
    find = getattr(sys.modules[_API], "get_current_span", None)
    found = find and find()
    return found if found and found.is_recording() else None


def position() -> str | None:
    """The current span as "<trace id>-<span id>", so that another process can link to it."""
    if not (current := span()):
        return None
    context = current.get_span_context()
    return f"{context.trace_id:032x}-{context.span_id:016x}"


def acquired(task: Any, holder: Any, waited: float) -> None:
    """Records that a holder has its locks. A delivered job has a span of its own, which gets
    attributes. A ``hold()`` block or a direct call is inside some other span, which gets an event.
    """
    if not (current := span()):
        return
    facts = {"singleton.waited": waited, **_locks(holder)}
    if holder.worker:
        if label := (task.request.properties or {}).get(WAITED_FOR):
            facts["singleton.waited_for"] = label
        current.set_attributes(facts)
    else:
        current.add_event("singleton.lock_acquired", facts)


def returns_to_wait(what: str) -> None:
    """Marks the span of an attempt that found a lock taken, and returns to the main process to wait
    for ``what``. The run will have a span of its own later.
    """
    if current := span():
        current.set_attribute("singleton.waits_for", what)


def merged(into: str | None, run_position: object) -> None:
    """Records that a call was replaced, or has joined the run ``into``. In that case the span is
    also linked to the run's, which ``run_position`` gives in the form of ``position()``.
    """
    if not (current := span()):
        return
    if not into:
        current.add_event("singleton.replaced")
        return
    facts = {"singleton.into": into}
    current.add_event("singleton.merged", facts)
    ids = _POSITION.fullmatch(str(run_position))
    if ids and hasattr(current, "add_link"):  # From OpenTelemetry 1.23 on.
        api = sys.modules[_API]
        sampled = api.TraceFlags(api.TraceFlags.SAMPLED)
        current.add_link(api.SpanContext(int(ids[1], 16), int(ids[2], 16), True, sampled), facts)


def lost(holder: Any, reason: str, at_ns: int) -> None:
    if current := span():
        facts = {"singleton.reason": reason, **_locks(holder)}
        current.add_event("singleton.lock_lost", facts, at_ns)


def _locks(holder: Any) -> dict[str, Any]:
    """The attribute that lists the holder's named locks. It has their templates, because their
    names can hold a task's arguments.
    """
    labels = [spec.label for spec in holder.permit_specs if spec.lock]
    return {"singleton.locks": labels} if labels else {}
