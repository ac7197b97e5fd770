"""Tells the current OpenTelemetry span, if one is recording.

It starts no span: Celery's instrumentation or the program does. It also never imports
OpenTelemetry, as a process that has not done so has no span.
"""

from __future__ import annotations

import sys
from typing import Any


def span() -> Any:
    """None unless it is recording."""
    # Another thread may be halfway through the import.
    find = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    found = find and find()
    return found if found and found.is_recording() else None


def position() -> str | None:
    """The span's trace id and its own, for another process to link to."""
    if not (current := span()):
        return None
    context = current.get_span_context()
    return f"{context.trace_id:032x}-{context.span_id:016x}"
