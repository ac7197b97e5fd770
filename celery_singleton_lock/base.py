"""The parent of ``SingletonTask``, which keeps the locks and hooks in place for every subclass.

A subclass may override ``__call__`` or a hook without calling ``super()``, and a tracer or
``task_annotations`` may wrap them later. The locks must be taken and released all the same.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from celery import Task

from . import app_class
from .body import Body, reject_deferred_body
from .config.options import Options
from .intercept import InterceptedMethod, Interceptor
from .merging.result import own_result
from .worker.pool import hooks, run_hooks

if TYPE_CHECKING:
    from celery import Celery
    from typing_extensions import ParamSpec, TypeVar

    from .merging.result import OwnResult

#: The methods that are intercepted on each task object, whichever of its classes defines them.
_INTERCEPTORS: dict[str, Interceptor] = {
    "before_start": run_hooks.before_start,
    "on_success": run_hooks.outcome_hook,
    "on_failure": run_hooks.outcome_hook,
    "after_return": hooks.after_return_then_release,
    "AsyncResult": own_result,
}


def _wrap_call_with_locks(cls: type[BaseTask]) -> None:
    """Wraps the class's ``__call__`` in one that takes the locks, unless it is wrapped already.

    The locks go outside, because a user's ``__call__`` may call ``run()`` without ``super()``.
    """
    if not vars(cls.__call__).get("takes_locks"):
        cls.__call__ = _call_that_takes_locks(cls)  # type: ignore[method-assign]
    # The wrapper is saved now, because a tracer such as Sentry's may wrap cls.__call__ later.
    cls._outermost_call = staticmethod(vars(cls.__call__)["takes_locks"])


def _call_that_takes_locks(cls: type[BaseTask]) -> Callable[..., Any]:
    """Returns a ``__call__`` for the class. Its attribute ``takes_locks`` is the function itself,
    which survives a tracer's ``functools.wraps``. Its ``own`` is the one that the class defined."""
    own = vars(cls).get("__call__")

    # It has no functools.wraps, because Celery's annotations would unwrap it and skip the locks.
    def __call__(self: BaseTask, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        # An inherited __call__ is looked up at each call, because app_class.py may have added the
        # app's class to the bases since this function was made.
        call = partial(own, self) if own else super(cls, self).__call__
        # If this is a parent's wrapper, reached by super(), the subclass's has taken the locks.
        if self._outermost_call is not __call__:
            return call(*args, **kwargs)
        return self._call_with_locks(Body(self, call), args, kwargs)

    vars(__call__).update(takes_locks=__call__, own=own)
    return __call__


def _outermost_user_code(task: BaseTask) -> Any:
    """Returns what a call runs first under the locks: a user's ``__call__``, or else the body."""
    for cls in type(task).__mro__:
        call = vars(cls).get("__call__")
        if hasattr(call, "takes_locks"):
            call = getattr(call, "own", None)
        if call and cls not in (BaseTask, Task):
            return call
    return task.run


class BaseTask(Task):
    #: The user's ``track_started``, which ``bind`` moves here. Celery would store STARTED for every
    #: delivery, even over a finished job's result, so the attempt stores it once it has its locks.
    singleton_tracks_started = False
    #: The one object of this class. Celery calls ``bind`` on the class, which needs that object.
    _singleton_instance: Any
    #: The wrapper of ``__call__`` that takes the locks for this class, as opposed to its parents'.
    _outermost_call: Any
    throws: Any
    _call_with_locks: Callable[..., Any]

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _wrap_call_with_locks(cls)

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        app_class.inherit(cls, next(each for each in cls.__mro__ if BaseTask in each.__bases__))
        _wrap_call_with_locks(cls)
        cls._singleton_instance = task = super().__new__(cls)
        for name, interceptor in _INTERCEPTORS.items():
            vars(task)[name] = InterceptedMethod(task, name, interceptor)
        return task

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook that the user assigns to the task object is intercepted too."""
        if name in _INTERCEPTORS and not isinstance(value, InterceptedMethod):
            value = InterceptedMethod(self, name, _INTERCEPTORS[name], assigned=value)
        super().__setattr__(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The next __call__ is looked up at each call: a mixin may follow this class in the MRO, and
        # Celery's worker replaces Task.__call__ as it starts.
        return super().__call__(*args, **kwargs)

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        own = vars(cls)
        # Whether this class says track_started = False itself, as opposed to an earlier bind().
        opts_out = own.get("track_started") is False and "singleton_tracks_started" not in own
        super().bind(app)
        _wrap_call_with_locks(cls)  # An annotation may have replaced __call__.
        if cls.track_started or opts_out:
            cls.singleton_tracks_started, cls.track_started = bool(cls.track_started), False
        # The body is checked only now, because __init__ or task_annotations may have wrapped an
        # async function in one that runs it to its end.
        if (task := own.get("_singleton_instance")) and Options(task).takes_locks:
            reject_deferred_body(task, _outermost_user_code(task))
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

        # A task has these two only in a Django project, where app_class.py adds DjangoTask.
        def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None: ...
        def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None: ...

else:
    TypedTask, P, R = BaseTask, ..., Any
