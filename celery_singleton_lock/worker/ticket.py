"""A message that the main process holds, and the thread that keeps its place in Redis."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from ..runtime import threads
from ..store import Store, Unavailable, Verdict

if TYPE_CHECKING:
    from .delivery import Delivery
    from .request import WatchedRequest


@dataclass(slots=True)
class Ticket:
    request: WatchedRequest
    bid: Delivery
    verdict: Verdict | None = None
    #: When to ask again without being woken.
    ask_at: float = float("inf")
    #: Whether the prefetch limit was raised for it.
    widened: bool = False
    #: Whether it has waited for Redis, along with all else that came meanwhile.
    stalled: bool = False

    @property
    def awaited(self) -> str | None:
        """The record in whose line it stands."""
        lock = self.verdict.lock if self.verdict else 0
        return self.bid.needs[lock - 1].record if lock else None

    def records(self) -> list[str]:
        """Where it stands in line or may have a reservation."""
        verdict, needs = self.verdict, self.bid.needs
        if verdict and verdict.kind == "wait":
            needs = needs[0 if verdict.keeps else max(verdict.lock - 1, 0) : verdict.lock]
        return [need.record for need in needs]

    def order(self) -> tuple[float, float]:
        return float(self.bid.ticket or "inf"), self.request.received_at


class Keeper:
    """Keeps a waiter's tickets and reservations alive, also while a solo worker runs a job."""

    def __init__(
        self, store: Store, waiter: str, patience: float, tickets: Callable[[], dict[str, Ticket]]
    ) -> None:
        self._store, self._waiter, self._patience = store.apart(), waiter, patience
        self._tickets = tickets
        self._epoch, self._tended_at = "", monotonic()
        self._unwanted: list[str] = []
        #: For each round, the tokens that should ask again: called unheard, or dropped.
        self.rounds: deque[set[str]] = deque()
        self.redis_down = self.stopped = False
        threads.repeat(self._round, until=lambda: self.stopped)

    def _round(self) -> float:
        try:
            self.rounds.append(self._tend())
            self.redis_down = False
        except Unavailable:
            self.rounds.append(set())
            self.redis_down = True
        return min(1, self._patience / 3)

    def _tend(self) -> set[str]:
        started, tickets = monotonic(), self._tickets()
        awaited = {token: ticket.awaited for token, ticket in tickets.items()}
        lines = self._store.tend(self._waiter, records_of(tickets), self._patience, self._unwanted)
        known = tickets | self._tickets()
        self._unwanted = [token for token, _ in lines.reserved if token not in known]
        # After a gap or in a new epoch, any ticket may have been dropped.
        lapsed = lines.epoch != self._epoch or monotonic() - self._tended_at > self._patience * 0.9
        self._epoch, self._tended_at = lines.epoch, started
        dropped = {token for token, record in awaited.items() if lapsed or record in lines.absent}
        return dropped | {token for token, record in lines.reserved if awaited.get(token) == record}


def records_of(tickets: dict[str, Ticket]) -> list[str]:
    return list({record for ticket in tickets.values() for record in ticket.records()})
