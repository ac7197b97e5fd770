"""Gives a task back the app's own task class, which Celery drops when ``base=`` is named."""

from __future__ import annotations

import inspect
import sys
from itertools import takewhile
from typing import Any

from celery.utils.imports import symbol_by_name

from .config.options import NAMES
from .errors import ConfigurationError
from .patches import internals


def inherit(cls: type[Any], library: type) -> None:
    """Changes the bases of the task class ``cls``, so that it also inherits the app's task class.

    ``library`` is ``SingletonTask``. The app's class goes after the task's own bases and before
    ``library``, so that the app's ``apply_async`` runs before a call is merged. A task that is
    written as a class belongs to no app yet, and keeps the parents that it names, as in Celery.
    """
    bases, options = cls.__bases__, {}
    if internals.is_decorated(cls) and not issubclass(cls, app_class := cls.app.Task):
        bases = _combined_bases(cls, app_class, library)
        # The app's class may have attributes with the names of this library's options. Those must
        # not override the task's base, so the base's values are copied in front of them.
        options = {
            name: inspect.getattr_static(cls.__base__, name)
            for name in NAMES
            if hasattr(app_class, name)
        }
    if "django" in sys.modules and not any(hasattr(c, "delay_on_commit") for c in (cls, *bases)):
        # Celery uses DjangoTask only if the app names no task class. An app that names
        # SingletonTask would lose delay_on_commit().
        bases = (symbol_by_name("celery.contrib.django.task:DjangoTask"), *bases)
    if bases == cls.__bases__:
        return
    try:
        parent = type(cls.__bases__[0].__name__, bases, {"__module__": __name__, **options})
    except TypeError as error:
        raise ConfigurationError(
            f"{cls.name}: its base cannot be combined with the app's task class. Parents that "
            f"both have must come in the same order. {error}"
        ) from error
    cls.__bases__ = (parent,)


def _combined_bases(cls: type, app_class: type, library: type) -> tuple[type, ...]:
    """Returns the new bases: the task's own, the app's class with its ancestors, and ``library``.

    Each of those ancestors is listed, because Python could otherwise order some after ``library``.
    """
    own = [base for base in cls.__bases__ if base is not library and base not in app_class.__mro__]
    last = cls.__mro__[cls.__mro__.index(library) :]
    ahead = takewhile(lambda each: each not in last, app_class.__mro__)
    return (*own, *ahead, library)
