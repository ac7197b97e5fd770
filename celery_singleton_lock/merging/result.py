"""What a call returns. Several callers can hold one id, and none may spoil it for the others."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.rpc import RPCBackend
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import AsyncResult, assert_will_not_block

from ..errors import ResultUnavailable
from ..store import Message, Unavailable, locking_store, store_of
from .header import text_of
from .result_sets import mend_join

mend_join()


class OwnResult(AsyncResult):
    """The result of a call that sent its own message."""

    joined = False
    #: The call's message, if other calls can join it.
    message: Message | None = None

    def forget(self) -> None:
        """Leaves a result that other calls share to expire by itself."""
        with suppress(Unavailable):
            if not (self.message and store_of(self.app).is_lent(self.message)):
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
            time.sleep(min(interval or 0.5, 0.002 + waited / 10))

    def forget(self) -> None:
        """Leaves the shared result alone."""

    def __del__(self) -> None:
        """Celery would end the subscription to this id, which is the first caller's."""
