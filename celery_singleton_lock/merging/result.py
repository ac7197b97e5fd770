"""The result objects that ``apply_async`` returns.

Merged calls share one task id, so no caller may delete that result or end a subscription to it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from celery import Task, states
from celery.backends.rpc import RPCBackend
from celery.contrib.abortable import AbortableAsyncResult
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import AsyncResult, assert_will_not_block

from ..errors import ResultUnavailable
from ..patches.results import adopt_result
from ..store import Message, Unavailable, locking_store, store_of
from .header import text_of
from .result_sets import poll_pause

#: Celery's own method, saved before a test can replace it.
_CELERYS_ASYNC_RESULT = Task.AsyncResult


class OwnResult(AsyncResult):
    """The result of a call that sent its own message."""

    joined = False
    #: The call's message, if other calls can join it.
    message: Message | None = None

    def forget(self) -> None:
        """Deletes the result, unless other calls share it or Redis cannot say. Then it expires."""
        with suppress(Unavailable):
            if not (self.message and store_of(self.app).is_result_shared(self.message)):
                super().forget()

    def revoke(self, *args: Any, **kwargs: Any) -> None:
        # Workers hear of a revoke only a moment later, which is too late for the very next call.
        _stop_calls_from_joining(self)
        super().revoke(*args, **kwargs)


def _stop_calls_from_joining(result: OwnResult) -> None:
    """Notes the result's id in Redis as revoked. That stops no job: it only keeps calls from it."""
    with suppress(Unavailable):
        if store := locking_store(result.app):
            store.revoke([text_of(result.id)])


class JoinedResult(OwnResult):
    """The result of the job that a call was merged into.

    It polls the backend. A backend's subscription serves only one result object for each id in a
    process, and the call that sent the message may need it.
    """

    joined = True
    #: Whether the job had already ended when the call joined it, as ``min_interval`` allows.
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
        """Returns once the job has ended. It raises if the result cannot come, or comes late."""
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
        """Does nothing, because other callers share the result."""

    def __del__(self) -> None:
        """Does nothing. Celery's would end the subscription of the call that sent the message."""


def own_result(task: Any, make: Callable[[], Any]) -> Any:
    """Intercepts ``task.AsyncResult()``, and makes what it returns an ``OwnResult``.

    ``make`` calls the ``AsyncResult`` method of the task's class.
    """
    if isinstance(result := make(), AsyncResult):
        result.app = task.app  # AbortableTask, for example, gives its result the current app.
        _add_class(OwnResult, result)
    return result


def joined_result(task: Any, task_id: str) -> JoinedResult:
    """Returns what ``task.AsyncResult(task_id)`` does, as a ``JoinedResult``."""
    # If neither the task nor the app makes results in its own way, the result is made directly.
    # That is much cheaper than making Celery's result and changing its class.
    if (
        type(task).AsyncResult is _CELERYS_ASYNC_RESULT
        and not getattr(task.AsyncResult, "is_assigned", True)  # See InterceptedMethod.
        and _is_celerys(task.app.AsyncResult)
    ):
        return JoinedResult(task_id, backend=task.backend, app=task.app)
    result: JoinedResult = task.AsyncResult(task_id)
    _add_class(JoinedResult, result)
    return result


def load_joined_result(make: Callable[..., Any], args: tuple[Any, ...]) -> JoinedResult:
    """Pickles name this function. ``make`` and ``args`` rebuild the task's own result."""
    result: JoinedResult = make(*args)
    _add_class(JoinedResult, result)
    return result


def _add_class(kind: Any, result: Any) -> None:
    """Makes the result an instance of ``kind``, which is ``OwnResult`` or ``JoinedResult``.

    If the task has a result class of its own, the result stays an instance of that too.
    """
    if not isinstance(result, kind):
        # If the result has been here before, its class is a combined one. Start from the task's.
        cls = vars(type(result)).get("singleton_base", type(result))
        adopt_result(result, kind if _is_celerys(cls) or cls is OwnResult else _combined(cls, kind))


def _is_celerys(cls: Any) -> bool:
    """Whether this is Celery's ``AsyncResult``, or the subclass of it that each app makes. That has
    the same name, and adds nothing but the app."""
    return getattr(cls, "__name__", None) == "AsyncResult" and cls.__module__ == "celery.result"


@lru_cache
def _combined(cls: Any, kind: Any) -> type:
    """Returns a subclass of both. ``cls``, the task's result class, comes first, so that its
    methods reach those of ``kind`` through ``super()``."""

    def reduce(result: OwnResult) -> tuple[Any, ...]:
        """Pickle cannot import the combined class, so a pickle names ``cls`` in its place."""
        make, args, *rest = cls.__reduce__(result)
        make = cls if make is type(result) else make
        return (load_joined_result, (make, args), *rest) if result.joined else (make, args, *rest)

    def abort(result: OwnResult) -> Any:
        """An aborted job will leave its work undone, so a later call needs a run of its own."""
        _stop_calls_from_joining(result)
        return cls.abort(result)

    attributes = {"__module__": cls.__module__, "__reduce__": reduce, "singleton_base": cls}
    if issubclass(cls, AbortableAsyncResult):
        attributes["abort"] = abort
    return type(cls.__name__, (cls, kind), attributes)
