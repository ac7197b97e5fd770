"""A body must end inside the call that holds its locks. This refuses those that would not."""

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


def refuse_deferred(task: Any, outermost: Callable[..., Any]) -> None:
    """Raises if ``outermost``, the first code that a call runs, leaves its work for later."""
    if callable(task.Strategy) and hasattr(task, "flush_every"):
        problem = _BATCHES
    elif inspect.iscoroutinefunction(outermost) or inspect.isasyncgenfunction(outermost):
        problem = _ASYNC
    elif inspect.isgeneratorfunction(outermost):
        problem = _GENERATOR
    else:
        return
    raise ConfigurationError(f"{task.name}: {problem}")


class Body:
    """What runs under the locks. It fails where a wrapper has hidden that the work is yet to do."""

    def __init__(self, task: Any, call: Callable[..., Any]) -> None:
        self._task, self._call = task, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value = self._call(*args, **kwargs)
        if (problem := self._unfinished(value)) and self._task.singleton_options.guarded:
            if asyncio.isfuture(value):
                value.cancel()
            elif not inspect.isasyncgen(value):  # Closing one of those needs an event loop.
                value.close()
            raise ConfigurationError(f"{self._task.name}: {problem}")
        return value

    def _unfinished(self, value: Any) -> str | None:
        if asyncio.isfuture(value):
            return None if value.done() else _ASYNC
        if inspect.iscoroutine(value) or inspect.isasyncgen(value):
            return _ASYNC
        # A plain function has done its work, even if it returns a generator over the outcome.
        if inspect.isgenerator(value):
            is_body = inspect.isgeneratorfunction(inspect.unwrap(self._task.run))
            return _GENERATOR if is_body else None
        return None
