"""Mutual exclusion for Celery tasks, through Redis."""

from . import pickles, signals
from .config.locks import Lock
from .errors import (
    ConfigurationError,
    DuplicateTask,
    IdentityError,
    JobLost,
    JobReplaced,
    LockLost,
    LockUnavailable,
    NoLease,
    ResultUnavailable,
    SingletonError,
)
from .locking.holding import hold
from .locking.lease import Lease
from .ops.status import LockStatus
from .task import SingletonTask

pickles.keep_names()

__all__ = [
    "ConfigurationError",
    "DuplicateTask",
    "IdentityError",
    "JobLost",
    "JobReplaced",
    "Lease",
    "Lock",
    "LockLost",
    "LockStatus",
    "LockUnavailable",
    "NoLease",
    "ResultUnavailable",
    "SingletonError",
    "SingletonTask",
    "hold",
    "signals",
]
