"""Works out what the target of a ``control`` function stands for, and which store has its locks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

from celery import Celery, Task, current_task
from celery.result import AsyncResult

from ..config import locks
from ..config.locks import Lock
from ..errors import ConfigurationError, LockUnavailable
from ..patches import internals
from ..store import Store, Unavailable, locking_store, store_of

#: A target as the user gives it.
Target: TypeAlias = "Task | Lock | AsyncResult | str"

_ignores_eager: ContextVar[bool] = ContextVar("singleton_ignores_eager", default=False)
_apps_with_tasks_imported: WeakSet[Celery] = WeakSet()


class Resolved(NamedTuple):
    """A target, as a singleton ``task``, or else as the name of a ``lock`` or a ``task_id``. A
    string that names no task can be either of those two, and is then in both fields.
    """

    app: Celery
    task: Any = None
    lock: str | None = None
    task_id: str | None = None


def resolve(
    target: Target,
    app: Celery | None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Resolved:
    """Reads a target. ``args`` and ``kwargs`` are only checked: they go with a task alone."""
    if not isinstance(args, (list, tuple, type(None))):
        raise ConfigurationError(f"args must be a list or a tuple, not {type(args).__name__}")
    if not isinstance(kwargs, (Mapping, type(None))):
        raise ConfigurationError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    has_arguments = args is not None or kwargs is not None
    if isinstance(target, Task):
        return Resolved(app or target.app, task=_singleton(target))
    if isinstance(target, str):
        app = app_or_current(app)
        name = target if target in app.tasks else target.strip()
        if has_arguments or _is_task_name(app, name):
            return Resolved(app, task=task_named(app, name))
        # Logs and this library's own output write a call as task[id].
        task_name, _, rest = name.partition("[")
        is_call = rest.endswith("]") and task_name in app.tasks
        return Resolved(app, lock=target, task_id=rest[:-1] if is_call else name or target)
    if has_arguments:
        raise ConfigurationError("args and kwargs name a job of a task, so give the task with them")
    if isinstance(target, Lock):
        return Resolved(app_or_current(app), lock=target.name)
    if isinstance(target, AsyncResult):
        return Resolved(app or target.app, task_id=target.id)
    raise ConfigurationError(
        "the target must be a task, a Lock, an AsyncResult, or a name or id as a string, "
        f"not {type(target).__name__}"
    )


def app_or_current(app: Celery | None) -> Celery:
    return app or (current_task.app if current_task else internals.current_app())


def import_tasks(app: Celery) -> None:
    """Imports the app's task modules once, as a worker does when it starts. In a script or a web
    server they may not be imported yet, and a task's name would then be taken for a lock's.
    """
    if app not in _apps_with_tasks_imported and not current_task:
        app.loader.import_default_modules()
        _apps_with_tasks_imported.add(app)


def _is_task_name(app: Celery, name: str) -> bool:
    if name not in app.tasks:
        import_tasks(app)
    return name in app.tasks


def task_named(app: Celery, name: str) -> Any:
    """Returns the singleton task of that name, or raises with the closest name as a hint."""
    if _is_task_name(app, name):
        return _singleton(app.tasks[name])
    names = [each for each, task in app.tasks.items() if hasattr(task, "singleton_options")]
    near = [each for each in names if each.endswith(name)] or get_close_matches(name, names)
    hint = f": did you mean {near[0]}?" if near else ""
    raise ConfigurationError(f"{name!r} is not a singleton task of this app{hint}")


def _singleton(task: Task) -> Any:
    """Returns the task, or raises if it is an ordinary one."""
    if not hasattr(task, "singleton_options"):
        raise ConfigurationError(f"{task.name} does not have base=SingletonTask")
    return task


def refuse_template(app: Celery, name: str) -> None:
    """Raises if one of the app's tasks declares a lock of this name that has fields, such as
    ``"account:{id}"``. No job takes a lock of that very name.
    """
    options = (getattr(task, "singleton_options", None) for task in list(app.tasks.values()))
    is_declared = any(lock.name == name for each in options if each for lock in each.locks)
    if is_declared and locks.parameters_in(name):
        raise ConfigurationError(f"{name!r} is a template: name one lock, or the task")


def store_in_use(app: Celery) -> Store | None:
    """The app's store, or None under ``task_always_eager``, where nothing locks and there may be no
    Redis."""
    return store_of(app) if _ignores_eager.get() else locking_store(app)


@contextmanager
def using_store(app: Celery) -> Iterator[Store | None]:
    """Gives ``store_in_use``. A failure of Redis in the block is raised as ``LockUnavailable``."""
    with public_errors():
        yield store_in_use(app)


@contextmanager
def public_errors() -> Iterator[None]:
    """Turns the store's ``Unavailable`` into ``LockUnavailable``, which users can catch."""
    try:
        yield
    except Unavailable as error:
        message = f"Redis cannot be used ({error})" if type(error) is Unavailable else str(error)
        raise LockUnavailable(message) from None


@contextmanager
def ignoring_eager() -> Iterator[None]:
    """In this block, ``store_in_use`` gives the store under ``task_always_eager`` too. The command
    line needs that: the workers that an operator asks about need not have the same setting.
    """
    token = _ignores_eager.set(True)
    try:
        yield
    finally:
        _ignores_eager.reset(token)
