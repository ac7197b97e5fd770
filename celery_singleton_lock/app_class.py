"""Gives a task back the app's own task class, which Celery drops when ``base=`` is named."""

from __future__ import annotations

import inspect
import sys
from itertools import takewhile
from typing import Any

from celery.utils.imports import symbol_by_name

from .config.options import NAMES
from .errors import ConfigurationError
from .runtime import internals


def inherit(cls: type[Any], library: type) -> None:
    """Puts the app's class between a task's own bases and ``library``, which is ``SingletonTask``.

    So the app's ``apply_async`` runs before a call is merged. A class-based task names no app,
    and keeps the parents that it names, as in Celery.
    """
    bases, options = cls.__bases__, {}
    if internals.is_decorated(cls) and not issubclass(cls, app_class := cls.app.Task):
        bases = _interleaved(cls, app_class, library)
        # What makes a job, and what it locks, is said by the task and its base alone.
        options = {
            name: inspect.getattr_static(cls.__base__, name)
            for name in NAMES
            if hasattr(app_class, name)
        }
    if "django" in sys.modules and not any(hasattr(c, "delay_on_commit") for c in (cls, *bases)):
        # Celery makes this the app's class only where no other is named, as SingletonTask can be.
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


def _interleaved(cls: type, app_class: type, library: type) -> tuple[type, ...]:
    """Names each ancestor of the app's class, or Python could place some after ``library``."""
    own = [base for base in cls.__bases__ if base is not library and base not in app_class.__mro__]
    last = cls.__mro__[cls.__mro__.index(library) :]
    ahead = takewhile(lambda each: each not in last, app_class.__mro__)
    return (*own, *ahead, library)
