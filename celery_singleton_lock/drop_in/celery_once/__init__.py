"""The names of celery-once 3.0.1. ``docs/moving.md`` says what changes with them."""

from .exceptions import AlreadyQueued
from .tasks import QueueOnce

__all__ = ["AlreadyQueued", "QueueOnce"]
