"""What it takes to fit into Celery, whatever a subclass overrides or a tracer wraps."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Task

from .merging.result import OwnResult

if TYPE_CHECKING:
    from celery import Celery


def _locked(call: Callable[..., Any]) -> Callable[..., Any]:
    # No functools.wraps: Celery's annotations would unwrap it.
    def __call__(self: BaseTask, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        if self._outermost_call is not __call__:  # A subclass has the locks, and calls super().
            return call(self, *args, **kwargs)
        return self._call_with_locks(partial(call, self, *args, **kwargs), args, kwargs)

    __call__.takes_locks = __call__  # type: ignore[attr-defined]
    return __call__


def _on_commit(call: Callable[[], object]) -> None:
    importlib.import_module("django.db.transaction").on_commit(call)


class BaseTask(Task):
    #: ``track_started``. Celery would store STARTED for every delivery, also over a finished
    #: job's result, so it is stored once the locks are taken.
    singleton_tracks_started = False
    _outermost_call: Any
    _call_with_locks: Callable[..., Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Flask's recipe overrides __call__ and goes straight to run(). That must lock too.
        super().__init_subclass__(**kwargs)
        if not vars(cls.__call__).get("takes_locks"):
            cls.__call__ = _locked(cls.__call__)  # type: ignore[method-assign]
        # Noted now, because tracers such as Sentry's wrap __call__ later.
        cls._outermost_call = staticmethod(vars(cls.__call__)["takes_locks"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up now: a mixin may follow this class, and a worker patches Task.__call__.
        return super().__call__(*args, **kwargs)

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        own = vars(cls)
        opts_out = own.get("track_started") is False and "singleton_tracks_started" not in own
        super().bind(app)
        if cls.track_started or opts_out:
            cls.singleton_tracks_started, cls.track_started = bool(cls.track_started), False
        return app

    def AsyncResult(self, task_id: str, **kwargs: Any) -> OwnResult:  # noqa: N802
        return OwnResult(task_id, backend=self.backend, task_name=self.name, app=self.app, **kwargs)

    if TYPE_CHECKING:

        def delay(self, *args: Any, **kwargs: Any) -> OwnResult: ...

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """With Django: ``delay()`` once the transaction commits."""
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """With Django: ``apply_async()`` once the transaction commits."""
        _on_commit(partial(self.apply_async, *args, **kwargs))
