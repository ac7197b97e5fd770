"""Two priority queues of waiters: those that must ask Redis now, and those with a timer."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping

from .waiter import Waiter


class DueWaiters:
    """The waiters that are to ask Redis again, each at most once, the front of the line first."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[float, float], str]] = []
        #: By token, the record that its wake-up named. It is None if the waiter is due for any
        #: other reason, or for two, and then ``Line`` cannot assume that a permit is reserved for
        #: it.
        self._woken_at: dict[str, str | None] = {}

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, waiter: Waiter, woken_at: str | None = None) -> None:
        """Makes a waiter due. ``woken_at`` is the record that its wake-up named, which can spare it
        a request to Redis. A waiter that is due already keeps its place, and loses that record
        unless it is the same."""
        if waiter.token not in self._woken_at:
            heapq.heappush(self._heap, (waiter.order(), waiter.token))
        elif self._woken_at[waiter.token] != woken_at:
            woken_at = None
        self._woken_at[waiter.token] = woken_at

    def pop(self) -> tuple[str, str | None]:
        """The first waiter's token, and the record that its wake-up named, if any. The waiter may
        have stopped waiting since it was added."""
        token = heapq.heappop(self._heap)[1]
        return token, self._woken_at.pop(token)


class WaiterTimers:
    """A heap of the times at which ``Deadlines`` is to look at waiters again. Nothing fires by
    itself. ``waiting`` has all that wait, by token, and ``times_of`` gives a waiter's two times at
    present: when it asks Redis again, and when it must leave."""

    def __init__(
        self, waiting: Mapping[str, Waiter], times_of: Callable[[Waiter], tuple[float, float]]
    ) -> None:
        self._waiting, self._times_of = waiting, times_of
        self._heap: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def set(self, waiter: Waiter, when: float) -> None:
        """Adds a timer, by ``time.monotonic()``, unless ``when`` is infinite. The waiter's earlier
        timers stay."""
        if when < math.inf:
            heapq.heappush(self._heap, (when, waiter.token))

    def pop_due(self, now: float) -> Iterator[Waiter]:
        """The waiters that had a timer by now. The caller must check that its reason remains. A
        waiter comes once for each such timer, and not at all if it has stopped waiting."""
        # A timer stays in the heap when its waiter leaves or gets another time. A waiter needs two
        # at most, so with more than three for each, a third are stale and the heap is built anew.
        if len(self._heap) > 3 * len(self._waiting):
            self._heap = []
            for waiter in self._waiting.values():
                for when in self._times_of(waiter):
                    self.set(waiter, when)
        while self._heap and self._heap[0][0] <= now:
            if due := self._waiting.get(heapq.heappop(self._heap)[1]):
                yield due
