"""Notes revoked ids in Redis, so that no call joins a job that will never run."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

from ..locking import heartbeat, lease
from ..runtime import threads
from ..store import Store

#: Seconds for which a revoke command waits for its note. That keeps the note ahead of the state
#: ``REVOKED``, but a revoke is mostly of an ordinary task, which must not wait for a silent Redis.
_WAIT = 0.25


class RevokeNotes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer: threading.Thread | None = None

    def add(self, names: Sequence[str]) -> None:
        """``names`` are task ids, or the names of stamps. A note that fails is tried again."""
        write = partial(Store.revoke, names=names)
        if self._writer and self._writer.is_alive():  # Redis has not yet answered the last one.
            heartbeat.owe(self._store, write)
        else:
            self._writer = threads.start(partial(lease.release, self._store, write), "revoke")
            self._writer.join(_WAIT)
