"""Rounds the countdowns that this library gives a call: a debounce, or one that ``max_wait`` cut.

With quorum queues, Celery has RabbitMQ delay a message. For that it rounds the countdown down to
whole seconds, and kombu raises an error for 0. So with those queues, a countdown between 0 and 1 s
cannot be sent.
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
    """Whether the countdown is under a second, and the app uses quorum queues."""
    if seconds >= 1:
        return False
    transport = app.producer_pool.connections.connection.transport  # This does not connect.
    return bool(detect_quorum_queues(app, transport.driver_type)[0])
