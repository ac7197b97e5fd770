"""Presents a task that has another library's options to the rest of this library."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..config import locks, unread
from ..config.options import Job, Options
from ..task import SingletonTask

if TYPE_CHECKING:
    from .task import DropInTask


def lock_name(key: str) -> str:
    """The name of the lock that goes with a key. It is a hash, because celery-once's keys have the
    task's arguments in them, and a lock's name is logged."""
    digest = hashlib.blake2s(str(key).encode("utf-8", "surrogatepass"), digest_size=16)
    return f"drop-in:{digest.hexdigest()}"


class OptionSource:
    """What ``Options`` reads in place of the task: "allow" and a ``locks`` function.

    Under "allow" every message runs, as in the other libraries, and a caller leaves nothing in this
    library's records. A claim or a placeholder would stay behind if a worker of the other library
    took the message, and would then swallow or delay later calls.
    """

    on_duplicate = "allow"

    def __init__(self, task: DropInTask) -> None:
        self._task = task

    @staticmethod
    def locks(**_: Any) -> None:
        """Only says that a call's lock depends on all of its arguments. ``KeyOptions`` names it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(SingletonTask if name in unread.NOT_FOR_DROP_INS else self._task, name)


class KeyOptions(Options):
    """Names a call's lock after its key. An ordinary ``locks`` function could not, as it gets the
    arguments bound to their parameters, whereas a key depends on how the call gave them."""

    def job(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        identity: str | None = None,
        named: Sequence[locks.PermitSpec] | None = None,
    ) -> Job:
        if named is None:
            named = locks.named((lock_name(self._task.singleton_key_of(args, kwargs)),))
        return Job(None, named)

    def job_of_call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        serializer: str | None = None,
        named: Sequence[locks.PermitSpec] | None = None,
    ) -> Job:
        return self.job(args, kwargs, None, named)
