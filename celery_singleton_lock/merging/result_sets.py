"""Waits for a set of results of which some share a task id, as the results of merged calls do.

``patches/results.py`` has Celery's ``ResultSet.join_native`` come here for such sets, and says why.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.rpc import RPCBackend
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import ResultSet, assert_will_not_block

OnMessage = Callable[[dict[str, Any]], object]


def poll_pause(waited: float, interval: float | None) -> float:
    """Seconds until the next poll of the backend. It grows with ``waited``, up to ``interval``."""
    return min(interval or 0.5, 0.002 + waited / 10)


def may_share_an_id(results: ResultSet) -> bool:
    """Whether two results in the set have one id, or one may share its id with another caller.

    The second case matters because Celery 5.5 keeps one subscription for each id in a process, and
    whichever caller finishes first ends it for both. That cannot happen with ``rpc://``, where only
    the caller that sent the message subscribes.
    """
    leaves = _leaves(results)
    return len({leaf.id for leaf in leaves}) < len(leaves) or any(
        getattr(leaf, "joined", False) or (getattr(leaf, "message", None) and not _is_rpc(leaf))
        for leaf in leaves
    )


def _is_rpc(result: Any) -> bool:
    return isinstance(result.backend, RPCBackend)


def _leaves(result: Any) -> list[Any]:
    """The single results in a set, at any depth."""
    if not isinstance(result, ResultSet):
        return [result]
    return [leaf for member in result.results or () for leaf in _leaves(member)]


def join_by_polling(
    results: ResultSet,
    timeout: float | None = None,
    propagate: bool = True,
    interval: float | None = 0.5,
    callback: Callable[[str, Any], object] | None = None,
    on_message: OnMessage | None = None,
    on_interval: Callable[[], object] | None = None,
    **options: Any,
) -> list[Any] | None:
    """Returns each member's value. Like Celery's native join, it raises at the first failure, and
    with ``callback`` it reports each member as that ends, and returns None."""
    if options.get("disable_sync_subtasks", True):
        assert_will_not_block()
    members = list(results.results)
    values: list[Any] = [None] * len(members)
    unfinished_leaves = [len(_leaves(member)) for member in members]
    on_message = on_message and _without_repeats(on_message)
    get_options = {"propagate": propagate, "interval": interval, **options}

    def collect(position: int) -> None:
        values[position] = members[position].get(**get_options)
        if callback:
            callback(members[position].id, values[position])

    leaves = [
        (position, leaf) for position, member in enumerate(members) for leaf in _leaves(member)
    ]
    for position, leaf in _as_they_end(leaves, timeout, interval, on_message, on_interval):
        if on_message and leaf.backend and not leaf.ignored and not _is_rpc(leaf):
            on_message(leaf.backend.get_task_meta(leaf.id))
        unfinished_leaves[position] -= 1
        if unfinished_leaves[position]:
            # If it failed, this raises now, and not when the rest of its nested set has ended.
            leaf.get(**get_options)
        else:
            collect(position)
    for position, member in enumerate(members):
        if not _leaves(member):  # An empty nested set.
            collect(position)
    return None if callback else values


def _as_they_end(
    leaves: list[tuple[int, Any]],
    timeout: float | None,
    interval: float | None,
    on_message: OnMessage | None,
    on_interval: Callable[[], object] | None,
) -> Iterator[tuple[int, Any]]:
    """Yields each of ``leaves``, a position and a result, once its ``get()`` would not wait."""
    started, waiting = time.monotonic(), leaves
    # The first round checks all, since a result object may have cached what the backend has lost.
    ids_to_check = {leaf.id for _, leaf in leaves}
    while True:
        candidates, waiting = waiting, []
        for position, leaf in candidates:
            if leaf.id in ids_to_check and _has_ended(leaf):
                yield position, leaf
            else:
                waiting.append((position, leaf))
        if not waiting:
            return
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            raise ResultTimeout("The operation timed out.")
        if on_interval:
            on_interval()
        _pause(waiting[0][1], poll_pause(waited, interval), on_message)
        ids_to_check = set(_ids_that_may_have_ended(leaf for _, leaf in waiting))


def _has_ended(result: Any) -> bool:
    """Whether ``get()`` would return or raise at once."""
    return bool(result.ignored or not getattr(result, "can_be_awaited", True) or result.ready())


def _ids_that_may_have_ended(results: Iterable[Any]) -> Iterator[str]:
    """Yields the ids that have ended, for a backend that can tell that in one request. For any
    other backend it yields every id."""
    by_backend = defaultdict(set)
    for result in results:
        by_backend[result.backend].add(result.id)
    for backend, ids in by_backend.items():
        if backend.supports_native_join and hasattr(backend, "get_many"):
            yield from (key for key, _ in backend.get_many(ids, interval=0, max_iterations=1))
        else:
            yield from ids


def _pause(first: Any, seconds: float, on_message: OnMessage | None) -> None:
    """Sleeps between two polls. Progress messages, and all messages of ``rpc://``, arrive only
    during a ``get()``, so for those it spends the time in ``get()`` of the first pending result."""
    if not (on_message or _is_rpc(first)):
        time.sleep(seconds)
        return
    with suppress(ResultTimeout):
        first.get(seconds, propagate=False, on_message=on_message, disable_sync_subtasks=False)


def _without_repeats(on_message: OnMessage) -> OnMessage:
    """Wraps ``on_message`` so that it hears each state of a task once. ``_pause`` calls ``get()``
    again and again, and each of those calls begins by reporting the present state."""
    last: dict[Any, dict[str, Any]] = {}

    def report_if_new(meta: dict[str, Any]) -> None:
        before = last.get(meta.get("task_id"))
        if not before or (before["status"] not in states.READY_STATES and before != meta):
            last[meta.get("task_id")] = meta
            on_message(meta)

    return report_if_new
