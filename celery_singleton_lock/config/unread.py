"""Finds names that a user has given to a task or a call, and that this library will not read.

Celery takes any keyword in ``@app.task(...)`` and in ``apply_async``, so a wrong name would change
nothing and say nothing. What happens depends only on the name and on where it stands:

                                           in the decorator   on a class   in a call
    celery-once's or celery-singleton's    error              error        error
    close to an option: ON_DUPLICATE       error              warning      error
    a guess at an option: limit, ttl       error              warning      passed on

A name that the task or one of its bases declares as its own is always left alone::

    class Paged(SingletonTask):
        singleton_extra_options = ("limit",)
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from celery import current_task

from ..errors import ConfigurationError
from ..patches import internals
from ..runtime import report
from .option_names import NAMES, closest_option, instead_of_foreign, instead_of_guess

DECLARATION = "singleton_extra_options"
OR_DECLARE = f"If your own code reads it, list it in the task's {DECLARATION}."
_LIBRARIES = ("builtins", "celery", "celery_singleton_lock")


def refuse_attributes(task: Any) -> None:
    """Raises ``ConfigurationError`` if an attribute of the task is an error by the table above.

    Celery makes a class for each decorated function, and puts on it the decorator's keywords and
    the task's annotations. A keyword that overrides an attribute of a base counts as the base's.
    """
    cls = type(task)
    _refuse_hidden_options(cls)
    inherited = dir(cls.__base__)  # Not hasattr: reading `app` would bind the base to an app.
    for name, (owner, value) in _undeclared_attributes(task).items():
        instead = instead_of_foreign(name, value)
        if owner is cls and internals.is_decorated(cls) and name not in inherited:
            instead = instead or instead_of_guess(name, in_decorator=True)
        if instead:
            where = "" if owner is cls else f", which {owner.__name__} sets"
            raise ConfigurationError(
                f"there is no option {name!r}{where}: use {instead}. {OR_DECLARE}"
            )


def _refuse_hidden_options(cls: type) -> None:
    """Raises if a mixin sets an option but comes after ``SingletonTask`` among the bases, so that
    Python finds ``SingletonTask``'s default first."""
    for name in NAMES:
        first, *later = [each for each in cls.__mro__ if name in vars(each)]
        if later and first.__module__ == "celery_singleton_lock.task":
            value = vars(later[0])[name]
            if value != vars(first)[name] and (value or name == "unique_on"):
                raise ConfigurationError(
                    f"{later[0].__name__} sets {name}, and {first.__name__}'s default hides that: "
                    f"put {first.__name__} last among the bases"
                )


def suspicious_attributes(task: Any) -> Iterator[tuple[str, str]]:
    """Yields the name of each attribute that gets a warning by the table above, and the advice.

    A method, a false value, and a constant beside the real option (``LOCK_TTL`` and ``lock_ttl``
    on one class) get no warning.
    """
    for name, (owner, value) in _undeclared_attributes(task).items():
        instead = instead_of_guess(name)
        if instead and value and not callable(value) and instead not in vars(owner):
            yield name, f"Use {instead}. {OR_DECLARE}"


class CallCheck:
    """Checks the options that a task's calls give to ``apply_async``.

    It remembers the names that it has accepted, so a usual call costs one comparison of sets.
    """

    def __init__(self, task: Any) -> None:
        self._task = task
        self._accepted = {"on_duplicate", *declared_names(type(task))}

    def __call__(self, options: Mapping[str, Any]) -> None:
        if self._accepted.issuperset(options):
            return
        for problem in self.problems(options):
            # These options show that a worker is sending the next step of a workflow. An error
            # there would reach no caller, and would lose the rest of the workflow.
            if options.get("parent_id") or (current_task and options.get("reply_to")):
                report.log(logging.WARNING, "ignored", "%s", problem)
            else:
                raise ConfigurationError(problem)

    def problems(self, options: Mapping[str, Any]) -> Iterator[str]:
        """Yields an error message for each wrong name. A stamp may have any name."""
        stamps = options.get("stamped_headers") or ()
        for name in sorted(options.keys() - self._accepted - set(stamps)):
            if instead := instead_of_foreign(name, options[name]) or closest_option(name):
                mend = f"give the task {instead}"
                if instead == "on_duplicate" or name == "raise_on_duplicate":
                    mend = "use on_duplicate"
                elif name == "debounce":
                    mend = "use countdown, or give the task debounce"
                yield f"{self._task.name}: a call has no option {name!r}: {mend}"
            elif name not in ("once", "raise_on_duplicate"):  # Another value may be an error.
                self._accepted.add(name)


def declared_names(cls: type) -> set[str]:
    """The names in ``singleton_extra_options``, gathered from the class and all of its bases."""
    lists = [vars(each).get(DECLARATION, ()) for each in cls.__mro__]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _users_classes(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if str(each.__module__).split(".")[0] not in _LIBRARIES]


def _undeclared_attributes(task: Any) -> dict[str, tuple[type, Any]]:
    """The public attributes that the user's classes add to the task and do not declare, each with
    the class that sets it and its value."""
    cls = type(task)
    users = _users_classes(cls)
    known = {*NAMES, *declared_names(cls)}
    known.update(name for each in cls.__mro__ if each not in users for name in vars(each))
    if str(task.on_duplicate).lower() == "raise":  # The task already does what this name asks for.
        known.add("raise_on_duplicate")
    return {
        name: (owner, value)
        for owner in reversed(users)
        for name, value in vars(owner).items()
        if not name.startswith("_") and name not in known
    }
