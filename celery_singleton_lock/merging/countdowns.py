"""The countdowns that this library gives a call: its debounce, and what ``max_wait`` leaves of one.

With quorum queues, Celery has RabbitMQ hold a delayed message. It cuts the countdown to whole
seconds for that, and kombu refuses 0. So there, no countdown may be between 0 and 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from celery.utils.quorum_queues import detect_quorum_queues

if TYPE_CHECKING:
    from celery import Celery


def at_least(seconds: float, app: Celery) -> float:
    """The shortest countdown that can be sent, and is no shorter than this."""
    return 1 if _is_too_short(seconds, app) else seconds


def at_most(seconds: float, app: Celery) -> float | None:
    """The longest countdown that can be sent, and is no longer than this. None is no countdown."""
    return None if seconds <= 0 or _is_too_short(seconds, app) else seconds


def _is_too_short(seconds: float, app: Celery) -> bool:
    if seconds >= 1:
        return False
    transport = app.producer_pool.connections.connection.transport  # This does not connect.
    return bool(detect_quorum_queues(app, transport.driver_type)[0])
