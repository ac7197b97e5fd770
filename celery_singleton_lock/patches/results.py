"""Celery's result objects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from celery.result import ResultSet

from . import patch
from .checks import expect_attributes, expect_parameters, replace


@patch("ResultSet.join_native")
def join_results_that_share_an_id(
    may_share_an_id: Callable[[ResultSet], bool], join: Callable[..., Any]
) -> None:
    """Merged calls share one task id. Celery's native join keeps one position for each id, and
    leaves ``None`` in the others. So ``join`` is called in its place, with the same arguments as
    keywords, for each set of which ``may_share_an_id`` is true.

    The method is replaced on Celery's own class, because this library makes neither a set that
    starts with another task's result, nor one that is restored from the result backend.

    If Celery changes it: ``get()`` on a group of merged calls can return ``None`` for some of them.
    """

    def wrap(join_native: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(join_native)
        def join_any_set(results: ResultSet, /, *args: Any, **kwargs: Any) -> Any:
            if not may_share_an_id(results):
                return join_native(results, *args, **kwargs)
            bound = inspect.signature(join_native).bind(results, *args, **kwargs)
            _, *options = bound.arguments.items()
            return join(results, **dict(options))

        return join_any_set

    expect_attributes(ResultSet, "join_native")
    expect_parameters(ResultSet.join_native, "timeout", "propagate", "interval", "callback")
    replace(ResultSet, "join_native", wrap)


def adopt_result(result: Any, cls: type) -> None:
    """Changes the class of a result object to ``cls``, which adds this library's methods.

    Only a task's own ``AsyncResult()`` knows how to construct its kind of result, so the object is
    made first and changed afterwards. Python allows that for any two classes without ``__slots__``,
    so there is nothing of Celery's to check. If a result class gains slots: the call raises
    ``TypeError`` as it makes its result.
    """
    result.__class__ = cls
