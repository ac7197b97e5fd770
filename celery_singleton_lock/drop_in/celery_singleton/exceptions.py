"""While celery-singleton is installed, its own exceptions are used. So code that has not changed
its import yet, such as a plugin, catches the same classes."""

from contextlib import suppress
from typing import TYPE_CHECKING


class CelerySingletonException(Exception):
    """The base of ``DuplicateTaskError``."""


class DuplicateTaskError(CelerySingletonException):
    """The job ``task_id`` is queued or running, and the task has ``raise_on_duplicate``."""

    def __init__(self, message: str, task_id: str | None = None) -> None:
        super().__init__(message)
        self.task_id = task_id


if not TYPE_CHECKING:
    with suppress(ImportError):
        from celery_singleton.exceptions import (  # noqa: F401
            CelerySingletonException,
            DuplicateTaskError,
        )
