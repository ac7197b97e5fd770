"""Releases that Redis did not confirm, which the heartbeat's thread sends again.

This is not a ``threads.WriteQueue``, because these writes have no order. They can be for several
servers, and one that keeps failing, on a dead server or a bad key, must not hold up the others.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import monotonic

from ..store import BadKey, Store, Unavailable

#: Seconds from a try that failed to the next.
_TRY_AGAIN = 0.25

#: Frees a holder's permits, or ends its job, through the store that it is given. It must be safe to
#: call twice, since a try that failed may still have reached Redis.
Release = Callable[[Store], None]


class ReleaseRetries:
    """It takes no lock, so any thread or signal handler may ``add``."""

    def __init__(self) -> None:
        #: Each release with its store, and the time after which it is given up.
        self.pending: deque[tuple[Store, float, Release]] = deque()
        self._try_at = 0.0

    def add(self, store: Store, release: Release) -> None:
        """It is tried until Redis confirms it, or would have forgotten the job anyway."""
        self.pending.append((store, monotonic() + store.settings.marker_ttl, release))

    def send(self, own_store: Callable[[Store], Store], seconds: float) -> None:
        """Tries each release once, but starts no new try after ``seconds``, as leases may be due.

        ``own_store`` gives the calling thread's own connection to a store.
        """
        started, down = monotonic(), set()
        for _ in range(len(self.pending) if started >= self._try_at else 0):
            try:
                store, give_up_at, release = entry = self.pending.popleft()
            except IndexError:  # An older heartbeat thread, which is about to end, took the last.
                return
            try:
                if store in down:  # Do not wait for one timeout after another.
                    raise Unavailable
                release(own_store(store))
            except Unavailable as error:
                self._try_at = monotonic() + _TRY_AGAIN
                if started < give_up_at:
                    self.pending.append(entry)
                if not isinstance(error, BadKey):
                    down.add(store)
            if monotonic() > started + seconds:
                return
