"""What it takes to fit into Celery, whatever a subclass overrides or a tracer wraps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from celery import Task

from . import app_class
from .body import Body, refuse_deferred
from .config.options import Options
from .intercept import InterceptedMethod, Interceptor
from .merging.result import own_result
from .worker.pool import hooks, run_hooks

if TYPE_CHECKING:
    from celery import Celery
    from typing_extensions import ParamSpec, TypeVar

    from .merging.result import OwnResult

#: The methods that the library takes over on each task object, whichever class defines them.
_INTERCEPTORS: dict[str, Interceptor] = {
    "before_start": run_hooks.before_start,
    "on_success": run_hooks.outcome_hook,
    "on_failure": run_hooks.outcome_hook,
    "after_return": hooks.after_return_then_release,
    "AsyncResult": own_result,
}


def _lock_calls(cls: type[BaseTask]) -> None:
    """Puts the locks outside the class's ``__call__``, which may go straight to ``run()``."""
    if not vars(cls.__call__).get("takes_locks"):
        cls.__call__ = _locked(cls)  # type: ignore[method-assign]
    # Noted now, because tracers such as Sentry's wrap __call__ later.
    cls._outermost_call = staticmethod(vars(cls.__call__)["takes_locks"])


def _locked(cls: type[BaseTask]) -> Callable[..., Any]:
    own = vars(cls).get("__call__")

    # No functools.wraps: Celery's annotations would unwrap it.
    def __call__(self: BaseTask, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        # An inherited __call__ is looked up now: the app's class may have come in between.
        call = partial(own, self) if own else super(cls, self).__call__
        if self._outermost_call is not __call__:  # A subclass has the locks, and calls super().
            return call(*args, **kwargs)
        return self._call_with_locks(Body(self, call), args, kwargs)

    vars(__call__).update(takes_locks=__call__, own=own)
    return __call__


def _first_code(task: BaseTask) -> Any:
    """What a call runs first under the locks: a ``__call__`` of the user's, or else the body."""
    for cls in type(task).__mro__:
        call = vars(cls).get("__call__")
        if hasattr(call, "takes_locks"):
            call = getattr(call, "own", None)
        if call and cls not in (BaseTask, Task):
            return call
    return task.run


class BaseTask(Task):
    #: ``track_started``. Celery would store STARTED for every delivery, also over a finished
    #: job's result, so it is stored once the locks are taken.
    singleton_tracks_started = False
    #: Celery makes one object of a task's class, and then binds the class alone.
    _singleton_instance: Any
    _outermost_call: Any
    throws: Any
    _call_with_locks: Callable[..., Any]

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _lock_calls(cls)

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        app_class.inherit(cls, next(each for each in cls.__mro__ if BaseTask in each.__bases__))
        _lock_calls(cls)
        cls._singleton_instance = task = super().__new__(cls)
        for name, interceptor in _INTERCEPTORS.items():
            vars(task)[name] = InterceptedMethod(task, name, interceptor)
        return task

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INTERCEPTORS and not isinstance(value, InterceptedMethod):
            value = InterceptedMethod(self, name, _INTERCEPTORS[name], assigned=value)
        super().__setattr__(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up now: a mixin may follow this class, and a worker patches Task.__call__.
        return super().__call__(*args, **kwargs)

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        own = vars(cls)
        opts_out = own.get("track_started") is False and "singleton_tracks_started" not in own
        super().bind(app)
        _lock_calls(cls)  # An annotation may have replaced __call__.
        if cls.track_started or opts_out:
            cls.singleton_tracks_started, cls.track_started = bool(cls.track_started), False
        # Only now have __init__ and task_annotations had their chance to wrap the body.
        if (task := own.get("_singleton_instance")) and Options(task).guarded:
            refuse_deferred(task, _first_code(task))
            if not isinstance(cls.throws, property):
                cls.throws = run_hooks.Throws(cls.throws)
        return app


if TYPE_CHECKING:
    P = ParamSpec("P", default=...)
    R = TypeVar("R", default=Any)

    class TypedTask(BaseTask, Generic[P, R]):
        """For type checkers alone: a task whose body takes ``P`` and returns ``R``."""

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def delay(self, *args: P.args, **kwargs: P.kwargs) -> OwnResult: ...
        def AsyncResult(self, task_id: str, **kwargs: Any) -> OwnResult: ...  # noqa: N802

else:
    TypedTask, P, R = BaseTask, ..., Any
