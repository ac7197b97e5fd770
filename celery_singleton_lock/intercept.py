"""Intercepts a method by an attribute on the task object, which hides the class's method.

So it does not matter which of the task's classes defines the method, whether that one calls
``super()``, or whether the decorator or an annotation gave it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

#: It is given the task, and the task's own method with the arguments already bound. It may call
#: that now, keep it for later, or skip it.
Interceptor = Callable[[Any, "partial[Any]"], Any]

_OWN_ATTRIBUTES = ("_task", "_name", "_interceptor", "_assigned")


def _do_nothing(*_: Any) -> None:
    pass


class InterceptedMethod:
    """An attribute of a task object, which hides its class's method of the same name."""

    def __init__(self, task: Any, name: str, interceptor: Interceptor, assigned: Any = None):
        """``assigned`` is a function that the user has set on the object itself."""
        self._task, self._name, self._interceptor = task, name, interceptor
        self._assigned = assigned

    @property
    def is_assigned(self) -> bool:
        """Whether the user has set a function on the task object, in place of its class's."""
        return bool(self._assigned)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._interceptor(self._task, partial(self._method(), *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        """Passes attributes on to the method, so ``task.on_failure.assert_called()`` works."""
        # copy and pickle look up attributes before these are set, which would recurse for ever.
        if name in _OWN_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self._method(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Passes assignments on too, so ``task.AsyncResult.return_value = ...`` reaches a mock."""
        if name in _OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        else:
            setattr(self._method(), name, value)

    def _method(self) -> Any:
        """Returns the task's own method. It is not cached: annotations and tests change classes."""
        if self._assigned:
            return self._assigned
        cls = type(self._task)
        for each in cls.__mro__:
            if self._name in vars(each):
                found = vars(each)[self._name] or _do_nothing  # Celery skips a hook that is None.
                return found.__get__(self._task, cls) if hasattr(type(found), "__get__") else found
        raise AttributeError(self._name)
