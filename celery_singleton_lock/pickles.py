"""The module names under which users' pickles refer to this library's classes.

A pickle outlives a release: in a queued message, in a result backend or in a cache. So each class
here keeps its name in pickles for good, whichever file defines it. To move one, change only its
import below. The JSON form of an exception in a result backend holds the same name.
"""

import sys
from types import ModuleType
from typing import Any

from . import control, errors
from .config.locks import Lock, Rate
from .merging.result import JoinedResult, OwnResult, load_joined_result
from .ops.status import LockStatus
from .store.admin import Entry

_ERRORS = [each for each in vars(errors).values() if isinstance(each, type)]
_CONTROL_RESULTS = [
    each for each in vars(control).values() if isinstance(each, type) and each is not Entry
]

#: The module names that this release writes into pickles. 0.2.0 has the same for each class
#: that it has, and so can read those.
_WRITTEN: dict[str, list[Any]] = {
    "config.locks": [Lock, Rate],
    "control": _CONTROL_RESULTS,
    "errors": _ERRORS,
    "merging.result": [OwnResult, JoinedResult, load_joined_result],
    "ops.status": [LockStatus],
    "store.admin": [Entry],
}
#: The names that only 0.1 wrote. This release reads them, and never writes them.
_ONLY_READ: dict[str, list[Any]] = {
    "locks": [Lock],
    "result": [OwnResult, JoinedResult],
}


def register_module_names() -> None:
    """Makes each class importable under its module names above, which is how pickle finds it."""
    for path, classes in (_ONLY_READ | _WRITTEN).items():
        name = f"{__package__}.{path}"
        module = sys.modules.setdefault(name, ModuleType(name))
        for cls in classes:
            setattr(module, cls.__name__, cls)
            if path in _WRITTEN:
                cls.__module__ = name
