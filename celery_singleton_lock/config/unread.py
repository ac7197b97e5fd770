"""Finds what a user has given to a task or a call, and nothing will read.

Celery takes any keyword in ``@app.task(...)`` and in ``apply_async``, so a wrong name would change
nothing and say nothing. A task may also have attributes of its own, so a name that the task's code
mentions is left alone. A class can also declare the names that it reads::

    class Paged(SingletonTask):
        singleton_extra_options = ("limit",)
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from celery import current_task

from ..errors import ConfigurationError
from ..runtime import internals, report
from .option_names import NAMES, meant_in_decorator, perhaps_meant, surely_meant

DECLARATION = "singleton_extra_options"
_LIBRARIES = ("builtins", "celery", "celery_singleton_lock")
_OR_DECLARE = f"If your own code reads it, list it in the task's {DECLARATION}."


def refuse_attributes(task: Any) -> None:
    """Raises for an attribute, from a decorator, a class or an annotation, that is a mistake."""
    cls = type(task)
    _refuse_hidden_options(cls)
    inherited = dir(cls.__base__)  # Not hasattr: reading `app` would bind the base to an app.
    for name, (owner, value) in _attributes(cls).items():
        meant = surely_meant(name, value)
        if owner is cls and internals.is_decorated(cls) and name not in inherited:
            if always := meant_in_decorator(name):
                raise ConfigurationError(f"there is no option {name!r}: use {always}")
            meant = meant or perhaps_meant(name)
        if meant and not _is_heeded(task, name, meant):
            where = "" if owner is cls else f", which {owner.__name__} sets"
            raise ConfigurationError(
                f"there is no option {name!r}{where}: use {meant}. {_OR_DECLARE}"
            )


def _refuse_hidden_options(cls: type) -> None:
    """The library's defaults hide the options of a mixin that comes after it among the bases."""
    for name in NAMES:
        first, *later = [each for each in cls.__mro__ if name in vars(each)]
        if later and first.__module__ == "celery_singleton_lock.task":
            value = vars(later[0])[name]
            if value != vars(first)[name] and (value or name == "unique_on"):
                raise ConfigurationError(
                    f"{later[0].__name__} sets {name}, and {first.__name__}'s default hides that: "
                    f"put {first.__name__} last among the bases"
                )


def doubtful_attributes(task: Any) -> Iterator[tuple[str, str]]:
    """Each attribute that may be a mistake, with what to use instead. It is not refused, as
    another task with the same base may read it."""
    for name, (_, value) in _attributes(type(task)).items():
        meant = perhaps_meant(name)
        if meant and value and not callable(value) and not _is_heeded(task, name, meant):
            yield name, f"Use {meant}. {_OR_DECLARE}"


def reads(task: Any, name: str) -> bool:
    """Whether the task declares the name, or its code mentions it."""
    cls = type(task)
    if name in _declared(cls):
        return True
    members = [item for owner in _users_classes(cls) for item in vars(owner).items()]
    for member in (value for key, value in members if key != name and type(value) is not cls):
        words = _mentioned([member])
        # Without bind=True a body is a static method, and can get at its task only by a global.
        sees_task = type(member) is not staticmethod or words & {cls.__name__, "current_task"}
        if name in words and sees_task:
            return True
    return False


class CallCheck:
    """Checks the options of a task's calls. It looks into each name only once."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._accepted = {"on_duplicate"}

    def __call__(self, options: Mapping[str, Any]) -> None:
        if self._accepted.issuperset(options):
            return
        for problem in self.problems(options):
            # A worker is sending the next step of a workflow. An error would lose the rest of it.
            if options.get("parent_id") or (current_task and options.get("reply_to")):
                report.log(logging.WARNING, "ignored", "%s", problem)
            else:
                raise ConfigurationError(problem)

    def problems(self, options: Mapping[str, Any]) -> Iterator[str]:
        task, stamps = self._task, options.get("stamped_headers") or ()
        for name in sorted(options.keys() - self._accepted - set(stamps)):
            meant = name if name in NAMES else surely_meant(name, options[name])
            if meant and not self._is_read(name):
                mend = f"give the task {meant}"
                if meant == "on_duplicate" or name == "raise_on_duplicate":
                    mend = "use on_duplicate"
                elif name == "debounce":
                    mend = "use countdown, or give the task debounce"
                yield f"{task.name}: a call has no option {name!r}: {mend}"
            elif name not in ("once", "raise_on_duplicate"):  # For these, the value decides.
                self._accepted.add(name)

    def _is_read(self, name: str) -> bool:
        """By code that sees a call's options, such as another library's ``apply_async``."""
        task, cls = self._task, type(self._task)
        senders = [vars(owner).get("apply_async") for owner in _users_classes(cls)]
        return name in _declared(cls) | _mentioned([*senders, type(task.app).send_task])


def _is_heeded(task: Any, name: str, meant: str) -> bool:
    """Whether something reads the attribute, or its class gives the same value to the option."""
    if name == "raise_on_duplicate" and str(task.on_duplicate).lower() == "raise":
        return True
    classes = map(vars, _users_classes(type(task)))
    is_copied = any(name in own and meant in own and own[name] is own[meant] for own in classes)
    return is_copied or reads(task, name)


def _users_classes(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if str(each.__module__).split(".")[0] not in _LIBRARIES]


def _attributes(cls: type) -> dict[str, tuple[type, Any]]:
    """Those that the user's classes add and do not declare, each with its class and its value."""
    users = _users_classes(cls)
    known = {*NAMES, *_declared(cls)}
    known.update(name for each in cls.__mro__ if each not in users for name in vars(each))
    return {
        name: (owner, value)
        for owner in reversed(users)
        for name, value in vars(owner).items()
        if not name.startswith("_") and name not in known
    }


def _declared(cls: type) -> set[str]:
    """Every class among the bases can declare names, and none hides another's."""
    lists = [vars(each).get(DECLARATION, ()) for each in cls.__mro__]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _mentioned(functions: Iterable[Any]) -> set[str]:
    """The names and strings in these functions, in what they wrap, and in the functions of their
    own modules that they call."""
    found, seen, left = set[str](), set[int](), list(functions)
    while left:
        if id(function := left.pop()) in seen:
            continue
        seen.add(id(function))
        # A decorator keeps its function in the first, and a cached_property in the second.
        left += [inspect.getattr_static(function, link, None) for link in ("__wrapped__", "func")]
        if type(function) in (staticmethod, classmethod):
            left.append(function.__func__)
        elif type(function) is property:
            left.append(function.fget)
        elif type(function) is FunctionType:
            found |= (words := set(_words_in(function.__code__)))
            left += _functions_near(function, words)
    return found


def _functions_near(function: FunctionType, words: set[str]) -> Iterator[FunctionType]:
    module = function.__globals__
    for value in map(module.get, words):
        if type(value) is FunctionType and value.__globals__ is module:
            yield value
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            if type(cell.cell_contents) is FunctionType:
                yield cell.cell_contents


def _words_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant
