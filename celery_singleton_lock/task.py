"""The task base class: Celery's hooks, each handing over to the module that does the work."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from celery import Task

from . import publish, worker
from .holding import call_directly
from .lease import Lease, lease_of
from .locks import Lock
from .ops.status import LockStatus, of_call
from .options import Options
from .result import OwnResult

if TYPE_CHECKING:
    from celery import Celery


def _locked(call: Callable[..., Any]) -> Callable[..., Any]:
    # No functools.wraps: Celery's annotations would unwrap it.
    def __call__(self: SingletonTask, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        if self._outermost_call is not __call__:  # A subclass has the locks, and calls super().
            return call(self, *args, **kwargs)
        body = partial(call, self, *args, **kwargs)
        if worker.is_delivery(self.request):
            return worker.deliver(self, body)
        return call_directly(self, body, args, kwargs)

    __call__.takes_locks = __call__  # type: ignore[attr-defined]
    return __call__


class SingletonTask(Task):
    """A task of which one job runs at a time. A job is the task's name and its arguments.

    Durations are seconds or a ``timedelta``.
    """

    #: The parameters that make the identity: all by default, ``[]`` for one job per task.
    #: Or a function, given as keywords the arguments that it asks for.
    unique_on: Sequence[str] | Callable[..., Any] | None = None

    #: What a call does when the same job is queued or running: ``"join"``, ``"raise"``,
    #: ``"rerun"``, ``"latest"``, ``"wait"`` or ``"allow"``.
    on_duplicate: str = "join"

    #: For this long from a run's start, calls still join it, unless it failed.
    min_interval: float | timedelta = 0

    #: Resources shared with other jobs, such as ``["account:{account_id}"]``. A job waits for them.
    locks: Sequence[str | Lock] = ()

    #: How long a dead machine's lock survives; ``singleton_lock_ttl`` by default. A job that
    #: runs longer keeps its lock.
    lock_ttl: float | timedelta | None = None

    #: After this long, a hung body loses its locks.
    max_hold: float | timedelta | None = None

    #: ``"interrupt"`` raises ``LockLost`` in a body that loses its lock; ``"continue"`` only logs
    #: and signals.
    on_lock_lost: str = "interrupt"

    #: ``track_started``. Celery would store STARTED for every delivery, also over a finished
    #: job's result, so this class stores it once the locks are taken.
    singleton_tracks_started = False
    _outermost_call: Any

    def __init__(self) -> None:
        super().__init__()
        Options(self)  # A wrong option fails here, before the task is registered.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Flask's recipe overrides __call__ and goes straight to run(). That must lock too.
        super().__init_subclass__(**kwargs)
        if not vars(cls.__call__).get("takes_locks"):
            cls.__call__ = _locked(cls.__call__)  # type: ignore[method-assign]
        # Noted now, because tracers such as Sentry's wrap __call__ later.
        cls._outermost_call = staticmethod(vars(cls.__call__)["takes_locks"])

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        own = vars(cls)
        opts_out = own.get("track_started") is False and "singleton_tracks_started" not in own
        super().bind(app)
        if cls.track_started or opts_out:
            cls.singleton_tracks_started, cls.track_started = bool(cls.track_started), False
        return app

    @cached_property
    def singleton_options(self) -> Options:
        return Options(self)

    @property
    def lease(self) -> Lease:
        """In a body: its ``fence``, ``held`` and ``check()``."""
        return lease_of(self)

    def lock_status(self, /, *args: Any, **kwargs: Any) -> LockStatus:
        """What the job of these arguments is doing or waiting for. It changes nothing."""
        return of_call(self, args, kwargs)

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *positional: Any,
        **options: Any,
    ) -> OwnResult:
        if positional:
            names = ("task_id", "producer", "link", "link_error", "shadow")
            options.update(zip(names, positional, strict=False))
        send = partial(super().apply_async, args, kwargs)
        return publish.publish(self, args or (), kwargs or {}, options, send)

    if TYPE_CHECKING:

        def delay(self, *args: Any, **kwargs: Any) -> OwnResult: ...

    @_locked
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def after_return(
        self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any
    ) -> None:
        worker.finish(self, status)
        super().after_return(status, retval, task_id, args, kwargs, einfo)

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        worker.watch_requests(self)
        return super().start_strategy(app, consumer, **kwargs)

    def AsyncResult(self, task_id: str, **kwargs: Any) -> OwnResult:  # noqa: N802
        return OwnResult(task_id, backend=self.backend, task_name=self.name, app=self.app, **kwargs)

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """With Django: ``delay()`` once the transaction commits."""
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """With Django: ``apply_async()`` once the transaction commits."""
        _on_commit(partial(self.apply_async, *args, **kwargs))


def _on_commit(call: Callable[[], object]) -> None:
    importlib.import_module("django.db.transaction").on_commit(call)
