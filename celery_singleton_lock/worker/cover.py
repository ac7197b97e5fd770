"""The main process stands in for its prefork children.

A child in C code that holds the GIL cannot beat, and a killed one cannot release.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from ..locking import lease
from ..runtime import threads
from ..store import Store, Unavailable

if TYPE_CHECKING:
    from ..runtime.internals import Pipeline
    from .delivery import Delivery
    from .request import WatchedRequest

_TICK = 0.1


def _is_dead(pid: int) -> bool:
    """Also true of a child that is not yet reaped, as none is while the broker is down."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        os.kill(pid, 0)  # macOS, before Python 3.13
    except (ChildProcessError, ProcessLookupError):
        return True
    return False


@dataclass(slots=True)
class _Child:
    request: WatchedRequest
    renewed_at: float


class Cover:
    def __init__(self, store: Store, pipeline: Pipeline) -> None:
        self._store, self._background = store, store.apart()
        self._pipeline = pipeline
        self._children: dict[int, _Child] = {}
        threads.repeat(self._tend)

    def watch(self, pid: int, request: WatchedRequest) -> None:
        self._children[pid] = _Child(request, monotonic())

    def release_if_dead(self, pid: int | None) -> None:
        child = self._children.get(pid or 0)
        if pid and child and _is_dead(pid):
            if self._unfinished(child.request) and (bid := child.request.delivery()):
                lease.release(self._store, bid)
            if self._children.get(pid) is child:
                self._children.pop(pid, None)

    def release_dead(self) -> None:
        for pid in self._children.copy():
            self.release_if_dead(pid)

    def _unfinished(self, request: WatchedRequest) -> bool:
        return request.cut_off or self._pipeline.is_running(request)

    def _tend(self) -> float:
        self.release_dead()
        now = monotonic()
        due: list[tuple[_Child, Delivery]] = []
        for child in self._children.copy().values():
            request = child.request
            ttl = request.task.singleton_options.ttl
            if now - child.renewed_at < self._store.settings.beat_every(ttl):
                continue
            if self._unfinished(request) and (bid := request.delivery()):
                due.append((child, bid))
        if due:
            with suppress(Unavailable):
                # It restores nothing: only the child knows whether its body has ended.
                _, lost = self._background.renew([(bid, None) for _, bid in due])
                for child, bid in due:
                    child.renewed_at = now
                    child.request.cut_off &= bid.token not in lost
        return _TICK
