"""The private names that the library reads on Celery's tasks and apps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import celery.app.task
from celery import Celery, _state

from . import patch
from .checks import expect_attributes, expect_function_to_use

#: Whether ``apply_async(ignore_result=False)`` overrides a task's ``ignore_result = True``.
#: On Celery 5.5 it does not: such a task stores no result, whatever the call says.
CALLS_OVERRIDE_IGNORE_RESULT = hasattr(celery.app.task, "get_actual_ignore_result")


@patch("the task decorator")
def check_task_decorator() -> None:
    """Celery's decorator sets two private attributes on each class that it makes. ``_decorated``
    tells such a class from one that a user wrote. ``__header__`` checks a call's arguments, which
    the library does itself for a call that joins a job and so never reaches Celery's check.

    If Celery drops ``_decorated``: a task with ``base=SingletonTask`` does not inherit the app's
    task class, and a misspelt option is not reported. If it drops ``__header__``: a call with the
    wrong arguments can join a job, where it should raise ``TypeError``.
    """
    expect_attributes(Celery, "_task_from_fun")
    expect_function_to_use(Celery._task_from_fun, "_decorated", "__header__")


def is_decorated(cls: type) -> bool:
    """Whether ``@app.task`` or ``@shared_task`` made this very class, and not only a parent."""
    return "_decorated" in vars(cls)


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises the ``TypeError`` that ``apply_async`` raises for arguments that do not fit a task."""
    if task.typing and (check := getattr(task, "__header__", None)):
        check(*args, **kwargs)


def is_celerys_own(task: Any) -> bool:
    """Whether Celery itself defines the task. A user's may be named ``celery.something`` too."""
    return str(type(task).__module__).startswith("celery.")


@patch("pydantic arguments")
def check_model_dumping() -> None:
    """From Celery 5.7 on, ``apply_async`` turns pydantic models into dicts with a private method.
    The caller must compute a job's identity from those dicts, because the worker will.

    If Celery renames it: the identity is computed from the models, as on Celery 5.6. Where a
    model's dict differs from that, the worker merges the calls, and the caller does not.
    """
    if celery.version_info >= (5, 7):
        expect_attributes(celery.app.task.Task, "_dump_pydantic_arguments")


def dump_models(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], serializer: str
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns the arguments as ``apply_async`` will send them, with pydantic models dumped."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump and serializer != "pickle" else (args, kwargs)


@patch("the current app")
def check_app_state() -> None:
    """Celery has no public list of its apps, and no public way to undo ``app.set_current()``.

    If Celery changes them: ``hold()`` without ``app=``, the end of a job that spans a workflow, and
    the test helpers raise ``AttributeError``.
    """
    expect_attributes(_state, "get_current_app", "_get_active_apps", "_tls")
    expect_attributes(_state._tls, "current_app")


def current_app() -> Celery:
    """Returns Celery's current app, or else the only app that the program has defined.

    Celery's current app is kept for each thread. A web server's threads have none, and Celery then
    answers with an unconfigured app named "default".
    """
    app = _state.get_current_app()
    defined = [other for other in _state._get_active_apps() if other.main != "default"]
    return defined[0] if app.main == "default" and len(defined) == 1 else app


@contextmanager
def as_current(app: Celery) -> Iterator[None]:
    """Makes ``app`` current for the block. A thread that had no current app has none afterwards."""
    before = _state._tls.current_app
    app.set_current()
    try:
        yield
    finally:
        _state._tls.current_app = before
