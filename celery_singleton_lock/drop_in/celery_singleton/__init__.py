"""The names of celery-singleton 0.3.1. ``docs/moving.md`` says what changes with them."""

from .exceptions import DuplicateTaskError
from .singleton import Singleton, clear_locks

__all__ = ["DuplicateTaskError", "Singleton", "clear_locks"]
