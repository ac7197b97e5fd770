"""The module names under which users' pickles refer to this library's classes.

A pickle outlives a release: in a queued message, in a result backend or in a cache. So each class
here keeps its name in pickles for good, whichever file defines it. To move one, change only its
import below. The JSON form of an exception in a result backend holds the same name.
"""

import sys
from types import ModuleType
from typing import Any

from . import errors
from .config.locks import Lock, Rate
from .merging.result import JoinedResult, OwnResult, load_joined_result
from .ops.status import LockStatus
from .store.admin import Entry

_ERRORS = [each for each in vars(errors).values() if isinstance(each, type)]

#: The names that this release writes. They are those of 0.2.0, which can therefore read them.
_WRITTEN: dict[str, list[Any]] = {
    "config.locks": [Lock, Rate],
    "errors": _ERRORS,
    "merging.result": [OwnResult, JoinedResult, load_joined_result],
    "ops.status": [LockStatus],
    "store.admin": [Entry],
}
#: The other names that 0.1 wrote.
_ONLY_READ: dict[str, list[Any]] = {
    "locks": [Lock],
    "result": [OwnResult, JoinedResult],
}


def keep_names() -> None:
    """Makes each name above importable, which is how pickle finds a class."""
    for path, classes in (_ONLY_READ | _WRITTEN).items():
        name = f"{__package__}.{path}"
        module = sys.modules.setdefault(name, ModuleType(name))
        for cls in classes:
            setattr(module, cls.__name__, cls)
            if path in _WRITTEN:
                cls.__module__ = name
