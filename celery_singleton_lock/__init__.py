"""Mutual exclusion for Celery tasks, through Redis."""

from . import control, installation, pickles, signals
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

installation.install()
pickles.register_module_names()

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
    "control",
    "hold",
    "signals",
]
