"""Celery's private names, but for the worker's. ``tests/worker/test_internals.py`` pins each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import celery.app.task
from celery import Celery, _state

#: Celery 5.5 stores no result of a task that ignores them, whatever the call says.
CALLS_OVERRIDE_IGNORE_RESULT = hasattr(celery.app.task, "get_actual_ignore_result")


def is_decorated(cls: type) -> bool:
    return "_decorated" in vars(cls)


def is_celerys_own(task: Any) -> bool:
    """Whether Celery itself defines the task. A user's may be named ``celery.something`` too."""
    return type(task).__module__.startswith("celery.")


def dump_models(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], serializer: str
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """What ``apply_async`` makes of pydantic models, from Celery 5.7 on."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump and serializer != "pickle" else (args, kwargs)


def current_app() -> Celery:
    """The current app. A web server's threads have none, so there it is the only one defined."""
    app = _state.get_current_app()
    defined = [other for other in _state._get_active_apps() if other.main != "default"]
    return defined[0] if app.main == "default" and len(defined) == 1 else app


@contextmanager
def as_current(app: Celery) -> Iterator[None]:
    """``app.set_current()``, undone afterwards, also in a thread that had no current app."""
    before = _state._tls.current_app
    app.set_current()
    try:
        yield
    finally:
        _state._tls.current_app = before


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises the ``TypeError`` that ``apply_async`` would, for a call that does not fit."""
    if task.typing and (check := getattr(task, "__header__", None)):
        check(*args, **kwargs)
