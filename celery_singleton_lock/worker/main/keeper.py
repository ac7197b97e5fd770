"""The thread that keeps a waiter's tickets and reservations alive, whatever its loop is doing."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from ...runtime import threads
from ...store import Store, Unavailable
from .ticket import Ticket

#: Seconds between rounds. A line whose holder has died moves on at the next round.
_ROUND = 1.0
#: If this part of a lease has passed between two rounds, its tickets may have stopped counting.
_NEARLY = 0.9
#: This many kept permits cost next to nothing, and are renewed at each round. More are renewed only
#: as often as they must be.
_FEW = 100


class News(NamedTuple):
    """Which tickets should ask again."""

    #: Those whose turn has come, though no wake-up was heard.
    tokens: set[str]
    #: Those that stand in these lines; None for all.
    records: set[str] | None


class Keeper:
    def __init__(
        self, store: Store, waiter: str, ticket_ttl: float, is_fetching: Callable[[], bool]
    ) -> None:
        self._store, self._waiter, self._ticket_ttl = store.for_background(), waiter, ticket_ttl
        self._is_fetching, self._was_fetching = is_fetching, False
        self._tickets: dict[str, Ticket] = {}
        #: For each record, how many tickets are in its line, and how many may have its permits.
        self._awaited, self._kept = Counter[str](), Counter[str]()
        self._unwanted: list[str] = []
        self._epoch, self._tended_at, self._kept_at = store.server.born, monotonic(), monotonic()
        self.news: deque[News] = deque()
        self.redis_down = self.stopped = False
        threads.repeat(
            self._round, until=lambda: self.stopped, name="keeper", then=self._store.close
        )

    def has(self, token: str) -> bool:
        return token in self._tickets

    def add(self, ticket: Ticket) -> None:
        """Remove a ticket before its places change, and add it again afterwards."""
        self._tickets[ticket.token] = ticket
        self._kept.update(ticket.keeps)
        if ticket.awaited:
            self._awaited[ticket.awaited] += 1

    def remove(self, ticket: Ticket) -> None:
        if self._tickets.pop(ticket.token, None):
            for record in ticket.keeps:
                _count_down(self._kept, record)
            if ticket.awaited:
                _count_down(self._awaited, ticket.awaited)

    def records(self, with_kept: bool = True) -> dict[str, bool]:
        """Where it has places, and whether it waits there."""
        kept = dict.fromkeys(list(self._kept), False) if with_kept else {}
        return kept | dict.fromkeys(list(self._awaited), True)

    def _round(self) -> float:
        try:
            if self._tickets or self.redis_down:
                self._tend()
            else:
                self._tended_at = self._kept_at = monotonic()
                self._epoch = self._store.server.born
            self.redis_down = False
        except Unavailable:
            self.redis_down = True
        return min(_ROUND, self._ticket_ttl / 3)

    def _tend(self) -> None:
        started = monotonic()
        is_due = started - self._kept_at >= self._ticket_ttl / 3
        with_kept = is_due or len(self._kept) <= _FEW or bool(self._unwanted)
        records = self.records(with_kept)
        # A message that holds up a line may only be in the queue, unless this worker has been
        # fetching from it. It counts from the round before, so that the message had time to arrive.
        overdue, self._was_fetching = self._was_fetching, self._is_fetching()
        asked = records if overdue else dict.fromkeys(records, False)
        unwanted = [token for token in self._unwanted if token not in self._tickets]
        standing = self._store.renew_tickets(self._waiter, asked, self._ticket_ttl, unwanted)

        self._unwanted = [token for token, *_ in standing.reserved if token not in self._tickets]
        called = {token for token, _, is_kept in standing.reserved if not is_kept}
        new_epoch = self._epoch not in ("", standing.epoch) and standing.epoch
        if new_epoch or monotonic() - self._tended_at > self._ticket_ttl * _NEARLY:
            self.news.append(News(called, None))
        elif called or any(records[record] for record in standing.absent):
            self.news.append(News(called, {each for each in standing.absent if records[each]}))
        self._epoch, self._tended_at = standing.epoch or self._epoch, started
        if with_kept:
            self._kept_at = started


def _count_down(counts: Counter[str], record: str) -> None:
    counts[record] -= 1
    if not counts[record]:
        del counts[record]
