"""Mutual exclusion for Celery tasks, through Redis."""

from . import signals
from .errors import (
    ConfigurationError,
    DuplicateTask,
    IdentityError,
    LockLost,
    LockUnavailable,
    ResultUnavailable,
    SingletonError,
)
from .holding import hold
from .lease import Lease
from .locks import Lock
from .ops.status import LockStatus
from .task import SingletonTask

__all__ = [
    "ConfigurationError",
    "DuplicateTask",
    "IdentityError",
    "Lease",
    "Lock",
    "LockLost",
    "LockStatus",
    "LockUnavailable",
    "ResultUnavailable",
    "SingletonError",
    "SingletonTask",
    "hold",
    "signals",
]
