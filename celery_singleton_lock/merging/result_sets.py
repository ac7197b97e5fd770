"""Makes Celery's ``ResultSet`` give every value when results share an id.

Its native join keeps one place for each id, and leaves ``None`` in the others. The method is
replaced on Celery's own class, because a set that starts with another task's result, or that was
restored from the backend, never asks this library.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.rpc import RPCBackend
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import ResultSet, assert_will_not_block

_join_native = ResultSet.join_native

OnMessage = Callable[[dict[str, Any]], object]


def mend_join() -> None:
    ResultSet.join_native = _join


def poll_pause(waited: float, interval: float | None) -> float:
    """Seconds until the next look at the backend: short at first, and ``interval`` at most."""
    return min(interval or 0.5, 0.002 + waited / 10)


@functools.wraps(_join_native)
def _join(results: ResultSet, /, *args: Any, **kwargs: Any) -> Any:
    if not _may_share_an_id(results):
        return _join_native(results, *args, **kwargs)
    _, *options = inspect.signature(_join_native).bind(results, *args, **kwargs).arguments.items()
    return _join_as_they_end(results, **dict(options))


def _may_share_an_id(results: ResultSet) -> bool:
    """Within the set, or perhaps with a caller outside it.

    Celery 5.5 keeps one subscription for each id, which either of them could end for both. With
    ``rpc://`` only the first caller ever subscribes.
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


def _join_as_they_end(
    results: ResultSet,
    timeout: float | None = None,
    propagate: bool = True,
    interval: float | None = 0.5,
    callback: Callable[[str, Any], object] | None = None,
    on_message: OnMessage | None = None,
    on_interval: Callable[[], object] | None = None,
    **options: Any,
) -> list[Any] | None:
    """Like Celery's native join, it raises at the first failure and calls back as results end."""
    if options.get("disable_sync_subtasks", True):
        assert_will_not_block()
    members = list(results.results)
    values: list[Any] = [None] * len(members)
    leaf_count = [len(_leaves(member)) for member in members]
    on_message = on_message and _without_repeats(on_message)
    get = {"propagate": propagate, "interval": interval, **options}

    def take(place: int) -> None:
        values[place] = members[place].get(**get)
        if callback:
            callback(members[place].id, values[place])

    places = [(place, leaf) for place, member in enumerate(members) for leaf in _leaves(member)]
    for place, leaf in _as_they_end(places, timeout, interval, on_message, on_interval):
        if on_message and leaf.backend and not leaf.ignored and not _is_rpc(leaf):
            on_message(leaf.backend.get_task_meta(leaf.id))
        leaf_count[place] -= 1
        if leaf_count[place]:
            leaf.get(**get)  # A failure in a nested set does not wait for the rest of that set.
        else:
            take(place)
    for place, member in enumerate(members):
        if not _leaves(member):
            take(place)
    return None if callback else values


def _as_they_end(
    places: list[tuple[int, Any]],
    timeout: float | None,
    interval: float | None,
    on_message: OnMessage | None,
    on_interval: Callable[[], object] | None,
) -> Iterator[tuple[int, Any]]:
    """Yields each result, with its place, once its ``get()`` would not wait."""
    started, waiting = time.monotonic(), places
    changed = {leaf.id for _, leaf in places}  # A result object may know what the backend forgot.
    while True:
        looked_at, waiting = waiting, []
        for place, leaf in looked_at:
            if leaf.id in changed and _has_ended(leaf):
                yield place, leaf
            else:
                waiting.append((place, leaf))
        if not waiting:
            return
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            raise ResultTimeout("The operation timed out.")
        if on_interval:
            on_interval()
        _pause(waiting[0][1], poll_pause(waited, interval), on_message)
        changed = set(_ids_that_may_have_ended(leaf for _, leaf in waiting))


def _has_ended(result: Any) -> bool:
    return bool(result.ignored or not getattr(result, "can_be_awaited", True) or result.ready())


def _ids_that_may_have_ended(results: Iterable[Any]) -> Iterator[str]:
    """It takes one request for all the results of a backend that can read many at once."""
    by_backend = defaultdict(set)
    for result in results:
        by_backend[result.backend].add(result.id)
    for backend, ids in by_backend.items():
        if backend.supports_native_join and hasattr(backend, "get_many"):
            yield from (key for key, _ in backend.get_many(ids, interval=0, max_iterations=1))
        else:
            yield from ids


def _pause(first: Any, seconds: float, on_message: OnMessage | None) -> None:
    """Progress messages, and all of ``rpc://``'s, arrive only while a ``get()`` listens."""
    if not (on_message or _is_rpc(first)):
        time.sleep(seconds)
        return
    with suppress(ResultTimeout):
        first.get(seconds, propagate=False, on_message=on_message, disable_sync_subtasks=False)


def _without_repeats(on_message: OnMessage) -> OnMessage:
    """Each ``get()`` begins by reporting the state that the last one ended with."""
    last: dict[Any, dict[str, Any]] = {}

    def report_news(meta: dict[str, Any]) -> None:
        before = last.get(meta.get("task_id"))
        if not before or (before["status"] not in states.READY_STATES and before != meta):
            last[meta.get("task_id")] = meta
            on_message(meta)

    return report_news
