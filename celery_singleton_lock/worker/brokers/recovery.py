"""Redis does not know when a consumer dies. So each worker that holds messages renews a lease
there, and the others give its messages back once that has lapsed."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from ...runtime import threads
from .registry_client import RegistryClient

#: Seconds for which a holder must be seen overdue. After an outage all are, until they reconnect.
OVERDUE_FOR = 2
#: Seconds between the looks of a worker that holds nothing and suspects nobody.
_IDLE = 10
#: Seconds by which a look comes after the deadline that it is meant to check.
_MARGIN = 0.2


class Recovery:
    """One worker's part in that. It belongs to one thread. Times are by ``time.monotonic()``."""

    def __init__(self, holder: str, lease: float, on_recovered: Callable[[str, int], None]) -> None:
        self._holder, self._lease, self._on_recovered = holder, lease, on_recovered
        self._looked_at = self._next_look = 0.0
        #: Before this time, no holder is taken for dead.
        self._grace_until = 0.0
        #: When each overdue holder was first seen so, by its name and the deadline that it missed.
        self._suspects: dict[tuple[str, int], float] = {}

    def is_due(self, holds_messages: bool) -> bool:
        now = time.monotonic()
        must_renew = holds_messages and now >= self._looked_at + self._lease / 3
        return must_renew or now >= self._next_look

    def note_outage(self) -> None:
        """The other workers may have been cut off as well. They get a whole lease to come back."""
        self._grace_until = time.monotonic() + self._lease
        self._suspects = {}

    def look(self, client: RegistryClient) -> None:
        """Renews this worker's lease, recovers the dead, and plans the next look."""
        clock, *rows = client.run("look", self._holder, self._lease * 1000)
        now = self._looked_at = time.monotonic()
        # A worker that takes its first message right after this look is due a lease from now.
        looks = [now + min(_IDLE, self._lease + _MARGIN)]
        suspects = {}
        for name, deadline in zip(rows[::2], map(int, rows[1::2]), strict=True):
            if deadline > clock:
                looks.append(now + (deadline - clock) / 1000)
                continue
            suspect = name.decode(), deadline
            since = suspects[suspect] = self._suspects.get(suspect, now)
            if now < (dead_at := max(since + OVERDUE_FOR, self._grace_until)):
                looks.append(dead_at)
            else:
                self._recover(client, name.decode())
        self._suspects, self._next_look = suspects, min(looks)

    def _recover(self, client: RegistryClient, holder: str) -> None:
        if not (entries := client.entries_of(holder)):  # Another was first, or deleted the key.
            client.run("remove", holder, "nowhere", 1)
        elif moved := client.remove(holder, entries, "front", if_dead=True):
            threads.in_foreground(partial(self._on_recovered, holder.partition(" ")[2], moved))
