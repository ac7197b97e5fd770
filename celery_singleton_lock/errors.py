"""The library's exceptions. Pickle and result backends rebuild each one from its ``args``."""


class SingletonError(Exception):
    """The base of every exception that this library raises."""


class ConfigurationError(SingletonError, ValueError):
    """An option, a setting or a ``control`` target is wrong. The message says what to change."""


class IdentityError(SingletonError, TypeError):
    """An argument is missing or has no stable form, so it cannot identify a job or name a lock."""


class DuplicateTask(SingletonError):
    """The same job is queued or running, and the task has ``on_duplicate="raise"``."""

    def __init__(self, task_id: str, task_name: str = "the task") -> None:
        super().__init__(task_id, task_name)
        self.task_id = task_id
        self.task_name = task_name

    def __str__(self) -> str:
        return f"the same job already exists: {self.task_name}[{self.task_id}]"


class LockLost(SingletonError):
    """The lease has ended, and another holder may have the lock."""


class NoLease(SingletonError, AttributeError):
    """``self.lease`` was read where no body of that task holds locks."""


class JobLost(SingletonError):
    """The job's worker died while it ran, and the job is not run again."""


class JobReplaced(BaseException):
    """Stops a body under ``on_duplicate="restart"``, or when its job is cancelled. Like
    ``KeyboardInterrupt``, it is not an ``Exception``, so neither ``except Exception`` nor
    ``autoretry_for`` catches it."""


class LockUnavailable(SingletonError):
    """A lock could not be taken within the time allowed, or Redis cannot be used."""


class ResultUnavailable(SingletonError):
    """The call joined a job whose result this caller cannot read."""
