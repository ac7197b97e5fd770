"""Rejects a task whose work would happen after its call has returned and released its locks.

That is so for an async function, a generator, and a task of celery-batches.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from .errors import ConfigurationError

_ASYNC = (
    "an async body would run after its locks are released. Run it inside the call: "
    "make the task a plain function that calls asyncio.run(), or do that in a base's __call__"
)
_GENERATOR = "a generator would run after its locks are released. Return a list instead"
_BATCHES = (
    "celery-batches runs many messages in one call, so no job can have its own lock. "
    "Use Batches without SingletonTask, and hold() in the body"
)
#: A value of one of these types is no unfinished work. Most bodies return one.
_PLAIN_DATA = frozenset((type(None), bool, int, float, str, list, tuple, dict))


def reject_deferred_body(task: Any, outermost: Callable[..., Any]) -> None:
    """Raises ``ConfigurationError`` for such a task, when it is bound to its app.

    ``outermost`` is the first of the user's code that a call runs: a ``__call__``, or the body.
    """
    if callable(task.Strategy) and hasattr(task, "flush_every"):  # It is a celery-batches task.
        problem = _BATCHES
    elif inspect.iscoroutinefunction(outermost) or inspect.isasyncgenfunction(outermost):
        problem = _ASYNC
    elif inspect.isgeneratorfunction(outermost):
        problem = _GENERATOR
    else:
        return
    raise ConfigurationError(f"{task.name}: {problem}")


class Body:
    """The user's code, as it is called under the locks.

    A decorator can hide an async function or a generator from ``reject_deferred_body``. So this
    also checks what the call returns, and raises if that is work which has yet to run.
    """

    def __init__(self, task: Any, call: Callable[..., Any]) -> None:
        self._task, self._call = task, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value = self._call(*args, **kwargs)
        if type(value) in _PLAIN_DATA:
            return value
        if (problem := self._problem_with(value)) and self._task.singleton_options.takes_locks:
            if asyncio.isfuture(value):
                value.cancel()
            elif not inspect.isasyncgen(value):  # Closing an async generator needs an event loop.
                value.close()
            raise ConfigurationError(f"{self._task.name}: {problem}")
        return value

    def _problem_with(self, value: Any) -> str | None:
        """Returns the error's text if the body's return value is unfinished work, or else None."""
        if asyncio.isfuture(value):
            return None if value.done() else _ASYNC
        if inspect.iscoroutine(value) or inspect.isasyncgen(value):
            return _ASYNC
        # A plain function has done its work, even if it returns a generator over the outcome.
        if inspect.isgenerator(value):
            is_body = inspect.isgeneratorfunction(inspect.unwrap(self._task.run))
            return _GENERATOR if is_body else None
        return None
