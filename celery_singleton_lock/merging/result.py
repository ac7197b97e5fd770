"""What a call returns. Several callers can hold one id, and none may spoil it for the others."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from celery import states
from celery.backends.rpc import RPCBackend
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import AsyncResult, assert_will_not_block

from ..errors import ResultUnavailable
from ..store import Message, Unavailable, locking_store, store_of
from .header import text_of
from .result_sets import mend_join, poll_pause

mend_join()


class OwnResult(AsyncResult):
    """The result of a call that sent its own message."""

    joined = False
    #: The call's message, if other calls can join it.
    message: Message | None = None

    def forget(self) -> None:
        """Leaves a result that other calls share to expire by itself."""
        with suppress(Unavailable):
            if not (self.message and store_of(self.app).is_result_shared(self.message)):
                super().forget()

    def revoke(self, *args: Any, **kwargs: Any) -> None:
        # Workers hear of it a moment later. The very next call must not join this job.
        with suppress(Unavailable):
            if store := locking_store(self.app):
                store.revoke([text_of(self.id)])
        super().revoke(*args, **kwargs)


class JoinedResult(OwnResult):
    """The result of the job that a call was merged into.

    It polls. A backend's subscription serves one result object for each id, and that is the
    first caller's.
    """

    joined = True
    #: Whether the job had already ended.
    finished = False

    @property
    def can_be_awaited(self) -> bool:
        """False if ``get()`` does not wait, as the result is either there or will never come."""
        is_out_of_reach = self.app.conf.task_always_eager or isinstance(self.backend, RPCBackend)
        return not (self.finished or is_out_of_reach)

    def get(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.5,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.ignored:
            if kwargs.get("disable_sync_subtasks", True):
                assert_will_not_block()
            self._poll(timeout, interval, kwargs.get("on_message"), kwargs.get("on_interval"))
        return super().get(timeout, propagate, interval, *args, **kwargs)

    wait = get

    def _poll(
        self,
        timeout: float | None,
        interval: float,
        on_message: Callable[[dict[str, Any]], object] | None,
        on_interval: Callable[[], object] | None,
    ) -> None:
        if self.app.conf.task_always_eager:
            raise ResultUnavailable(f"this call joined {self.id}, which only pretends to run")
        if isinstance(self.backend, RPCBackend):
            raise ResultUnavailable(
                f"this call joined {self.id}, and rpc:// sends a result to its first "
                "caller only. Use a result backend that stores results, such as Redis."
            )
        started, seen = time.monotonic(), None
        while True:
            state = self.state
            if on_message and state != states.PENDING:
                meta = self.backend.get_task_meta(self.id)
                if meta != seen:
                    on_message(seen := meta)
            if state in states.READY_STATES:
                return
            if self.finished:
                raise ResultUnavailable(
                    f"this call joined the job {self.id} within min_interval, and that "
                    "result is gone. Keep result_expires above min_interval."
                )
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise ResultTimeout("The operation timed out.")
            if on_interval:
                on_interval()
            time.sleep(poll_pause(waited, interval))

    def forget(self) -> None:
        """Leaves the shared result alone."""

    def __del__(self) -> None:
        """Celery would end the subscription to this id, which is the first caller's."""


def own_result(task: Any, make: Callable[[], Any]) -> Any:
    """This is ``task.AsyncResult()``. ``make`` calls the method that the task's class has."""
    if isinstance(result := make(), AsyncResult):
        result.app = task.app  # AbortableTask, for one, leaves it the current app.
        _add_class(OwnResult, result)
    return result


def joined_result(task: Any, task_id: str) -> JoinedResult:
    result: JoinedResult = task.AsyncResult(task_id)
    _add_class(JoinedResult, result)
    return result


def load_joined_result(make: Callable[..., Any], args: tuple[Any, ...]) -> JoinedResult:
    """Pickles name this function. ``make`` and ``args`` rebuild the task's own result."""
    result: JoinedResult = make(*args)
    _add_class(JoinedResult, result)
    return result


def _add_class(kind: Any, result: Any) -> None:
    """Adds ``kind`` to the result's class in place, since only the task knows how to make one."""
    cls = vars(type(result)).get("_task_result_class", type(result))
    # Each app derives a class from AsyncResult that adds nothing but the app.
    is_celerys = (cls.__module__, cls.__name__) == (AsyncResult.__module__, AsyncResult.__name__)
    if not isinstance(result, kind):
        result.__class__ = kind if is_celerys or cls is OwnResult else _combined(cls, kind)


@lru_cache
def _combined(cls: Any, kind: Any) -> type:
    """The task's result class comes first, so its methods reach ours through ``super()``."""

    def reduce(result: OwnResult) -> tuple[Any, ...]:
        """The combined class has no name that pickle could find, so the task's stands for it."""
        make, args, *rest = cls.__reduce__(result)
        make = cls if make is type(result) else make
        return (load_joined_result, (make, args), *rest) if result.joined else (make, args, *rest)

    attributes = {"__module__": cls.__module__, "__reduce__": reduce, "_task_result_class": cls}
    return type(cls.__name__, (cls, kind), attributes)
