"""Gives back the messages of dead workers, since Redis does not know when a consumer dies.

Each worker that holds messages renews a lease on the broker. Every worker checks those leases, and
gives back the messages of one whose lease has lapsed. This lease is not a lock's. Nothing here
frees a dead worker's locks, which lapse by their own leases.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from ....runtime import threads
from .registry_client import RegistryClient

#: Seconds for which a worker's lease must be seen overdue before the worker counts as dead. After
#: an outage of Redis all leases are overdue, and live workers need this time to renew theirs. The
#: timeout of a renewal, in ``registry.py``, is derived from it.
OVERDUE_FOR = 2
#: The most seconds between two checks, also when no lease is about to end.
_CHECK_AT_LEAST_EVERY = 10
#: Seconds by which a check comes after the earliest time that a new lease could end.
_MARGIN = 0.2


class Recovery:
    """Renews one worker's lease, and checks those of the others. Only one thread may use it. Times
    in its fields are by ``time.monotonic()``."""

    def __init__(self, worker: str, lease: float, on_recovered: Callable[[str, int], None]) -> None:
        self._worker, self._lease, self._on_recovered = worker, lease, on_recovered
        self._checked_at = self._next_check = 0.0
        #: Before this time, this worker takes no other for dead. See ``note_outage``.
        self._no_recovery_before = 0.0
        #: When each overdue lease was first seen overdue, by its worker and its deadline. A renewal
        #: changes the deadline, and so starts the count again.
        self._overdue_since: dict[tuple[str, int], float] = {}

    def is_due(self, holds_messages: bool) -> bool:
        """Whether it is time for ``renew_and_check``."""
        now = time.monotonic()
        must_renew = holds_messages and now >= self._checked_at + self._lease / 3
        return must_renew or now >= self._next_check

    def note_outage(self) -> None:
        """This worker could not reach Redis. The others may have been cut off as well, so they get
        a whole lease to reconnect before it takes any for dead."""
        self._no_recovery_before = time.monotonic() + self._lease
        self._overdue_since = {}

    def renew_and_check(self, client: RegistryClient) -> None:
        """Renews this worker's lease, gives back dead workers' messages, and plans the next check
        for the earliest time at which another worker can be overdue or dead."""
        server_time, *rows = client.run("find_overdue", self._worker, self._lease * 1000)
        now = self._checked_at = time.monotonic()
        # A worker that takes its first message just after this check is not in ``rows``. Its lease
        # can end one lease from now.
        check_times = [now + min(_CHECK_AT_LEAST_EVERY, self._lease + _MARGIN)]
        overdue_since = {}
        for name, deadline in zip(rows[::2], map(int, rows[1::2]), strict=True):
            if deadline > server_time:
                check_times.append(now + (deadline - server_time) / 1000)
                continue
            overdue = name.decode(), deadline
            since = overdue_since[overdue] = self._overdue_since.get(overdue, now)
            if now < (dead_at := max(since + OVERDUE_FOR, self._no_recovery_before)):
                check_times.append(dead_at)
            else:
                self._recover(client, name.decode())
        self._overdue_since, self._next_check = overdue_since, min(check_times)

    def _recover(self, client: RegistryClient, worker: str) -> None:
        """Gives back a dead worker's messages, unless it has renewed its lease meanwhile."""
        if not (entries := client.entries_of(worker)):
            # Another worker has recovered them, or the key was deleted. Only the lease is left.
            client.run("remove", worker, "nowhere", 1)
        elif count := client.remove(worker, entries, "front", if_dead=True):
            threads.call_outside_real_thread(
                partial(self._on_recovered, worker.partition(" ")[2], count)
            )
