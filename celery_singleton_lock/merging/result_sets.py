"""Makes Celery's ``ResultSet`` give every value when results share an id.

Its native join keeps one place for each id, and leaves ``None`` in the others. The method is
replaced on Celery's own class, because a set that starts with another task's result, or that was
restored from the backend, never asks this library.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from celery.result import ResultSet

_join_native = ResultSet.join_native


def mend_join() -> None:
    ResultSet.join_native = _join


@functools.wraps(_join_native)
def _join(results: ResultSet, /, *args: Any, **kwargs: Any) -> Any:
    if not _may_share_an_id(results):
        return _join_native(results, *args, **kwargs)
    _, *options = inspect.signature(_join_native).bind(results, *args, **kwargs).arguments.items()
    return _join_in_turn(results, **dict(options))


def _may_share_an_id(results: ResultSet) -> bool:
    """Within the set, or perhaps with a caller outside it.

    Celery 5.5 keeps one subscription for each id, which either of them could end for both.
    """
    leaves = list(_leaves(results))
    repeated = len({leaf.id for leaf in leaves}) < len(leaves)
    return repeated or any(
        getattr(leaf, "joined", 0) or getattr(leaf, "message", 0) for leaf in leaves
    )


def _leaves(results: ResultSet) -> Iterator[Any]:
    for result in results.results or ():
        yield from _leaves(result) if isinstance(result, ResultSet) else (result,)


def _join_in_turn(
    results: ResultSet,
    timeout: float | None = None,
    callback: Callable[[str, Any], object] | None = None,
    **options: Any,
) -> list[Any] | None:
    """Unlike ``ResultSet.join()``, this takes ``on_message``."""
    started, values = time.monotonic(), []
    for result in results.results:
        left = timeout
        if timeout:  # Not down to 0, which Celery 5.5 takes for no timeout.
            left = max(timeout - (time.monotonic() - started), 0.001)
        values.append(result.get(timeout=left, **options))
        if callback:
            callback(result.id, values[-1])
    return None if callback else values
