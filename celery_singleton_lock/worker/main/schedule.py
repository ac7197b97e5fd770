"""Which waiting tickets need attention: now, in the order of their line, or at a later time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping

from .ticket import Ticket


class DueTickets:
    """The tickets that are to ask Redis again, each at most once, the front of the line first."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[float, float], str]] = []
        #: By token, the record at which it was woken. None if it is due for any other reason.
        self._woken_at: dict[str, str | None] = {}

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, ticket: Ticket, woken_at: str | None = None) -> None:
        if ticket.token not in self._woken_at:
            heapq.heappush(self._heap, (ticket.order(), ticket.token))
        elif self._woken_at[ticket.token] != woken_at:
            woken_at = None
        self._woken_at[ticket.token] = woken_at

    def pop(self) -> tuple[str, str | None]:
        """A token, and where it was woken. Its ticket may have left since."""
        token = heapq.heappop(self._heap)[1]
        return token, self._woken_at.pop(token)


class Alarms:
    """The times at which to look at tickets. ``times_of`` gives those that a ticket has now."""

    def __init__(
        self, waiting: Mapping[str, Ticket], times_of: Callable[[Ticket], tuple[float, float]]
    ) -> None:
        self._waiting, self._times_of = waiting, times_of
        self._heap: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def set(self, ticket: Ticket, when: float) -> None:
        if when < math.inf:
            heapq.heappush(self._heap, (when, ticket.token))

    def pop_due(self, now: float) -> Iterator[Ticket]:
        """The waiting tickets that had an alarm by now. Its reason may have passed."""
        # An entry is not removed when its ticket leaves or its time changes. A ticket needs two at
        # most, so past three for each, enough are stale to pay for a new heap.
        if len(self._heap) > 3 * len(self._waiting):
            self._heap = []
            for ticket in self._waiting.values():
                for when in self._times_of(ticket):
                    self.set(ticket, when)
        while self._heap and self._heap[0][0] <= now:
            if due := self._waiting.get(heapq.heappop(self._heap)[1]):
                yield due
