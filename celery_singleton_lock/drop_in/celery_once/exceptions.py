"""While celery-once is installed, its own exception is used. So code that has not changed its
import yet, such as a plugin or a custom backend, catches and raises the same class."""

from contextlib import suppress
from typing import TYPE_CHECKING


class AlreadyQueued(Exception):
    """The same job is queued or running. Its key times out in ``countdown`` seconds."""

    def __init__(self, countdown: float) -> None:
        super().__init__(countdown)
        self.countdown = countdown
        self.message = f"Expires in {countdown} seconds"


if not TYPE_CHECKING:
    with suppress(ImportError):
        from celery_once import AlreadyQueued  # noqa: F401
