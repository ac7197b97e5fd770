"""Keeps waiters' tickets alive in Redis, and says which of them should ask for their locks again.

Each ticket lines up under the name of a renewer, which the scripts call its ``waiter``. Redis
counts the tickets only while that name is renewed, so they all lapse together if their process
dies. When Redis reserves a permit for a ticket, it publishes a wake-up on the renewer's channel.
A wake-up can be lost, so each renewal also reports the reserved permits.

Everything that waits in line uses this class, in one of two ways:

    who waits                           reads the wake-ups     renews the tickets
    a worker's messages                 Celery's loop          ``renew_in_background``
    every ``hold()`` and direct call    the one thread of ``shared_renewer.py`` does both

A worker's messages have a renewer of their own. Celery's loop starts their jobs, so it reads their
wake-ups itself, and a hand-off waits for no switch between threads. And they all give up their
tickets at once when the connection to the broker closes, which must not affect a ``hold()``.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..runtime import threads
from ..store import Store, Unavailable

#: The most seconds between renewals, by default. A line whose holder has died moves on at the next
#: renewal by any process that waits in it.
_RENEW_EVERY = 1.0
#: If this fraction of ``ticket_ttl`` passes between two renewals, the tickets may have lapsed.
_MAY_HAVE_LAPSED_AFTER = 0.9
#: Reserved permits at up to this many records are renewed each time, which costs next to nothing.
#: With more records, they are renewed only three times in each ``ticket_ttl``.
_FEW_RECORDS = 100


class Ticket(Protocol):
    """What a renewer needs to know of a message or a ``hold()`` that waits."""

    token: str
    #: The record in whose line the ticket stands, if any.
    awaited: str | None
    #: The records at which a permit may be reserved for it.
    keeps: tuple[str, ...]


T = TypeVar("T", bound=Ticket)


class AskAgain(NamedTuple):
    """Which tickets should ask for their locks again, according to one renewal."""

    #: The tokens whose turn has come. Their wake-ups may have been lost.
    tokens: set[str]
    #: The records whose lines have lost this renewer's tickets, which must all line up again. None
    #: if that may be so of every line, because Redis forgot its keys or the renewal came too late.
    records: set[str] | None


class TicketRenewer(Generic[T]):
    """The tickets that lined up under one ``name``. Only one thread at a time may change them,
    while another renews them.

    ``is_fetching`` is asked at each renewal whether a worker has been taking messages from its
    queues. ``can_take_turn`` says whether a ticket's owner could use a reserved permit now. If not,
    two renewals in a row free that permit.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        ticket_ttl: float,
        is_fetching: Callable[[], bool] | None = None,
        *,
        can_take_turn: Callable[[T], bool] = lambda _: True,
        renew_every: float = _RENEW_EVERY,
    ) -> None:
        self._store, self.name, self.ticket_ttl = store, name, ticket_ttl
        self._is_fetching, self._was_fetching = is_fetching, False
        self._can_take_turn, self._renew_every = can_take_turn, renew_every
        #: The subscription. Creating it connects, unless the store is that of Celery's loop.
        self.wakeups = store.wakeups(name)
        #: By token.
        self.tickets: dict[str, T] = {}
        #: For each record, how many tickets stand in its line, and how many may have its permits.
        #: With these counts, a renewal need not go through tens of thousands of tickets.
        self._awaited, self._kept = Counter[str](), Counter[str]()
        #: The tokens for which the last renewal found a reserved permit that nobody would take.
        self._unwanted: list[str] = []
        self._epoch = store.server.epoch_id
        self._tried_at = self._renewed_at = self._kept_renewed_at = monotonic()
        #: What renewals have found, oldest first. The renewer's owner takes it from here.
        self.to_ask_again: deque[AskAgain] = deque()
        #: Whether the last renewal failed.
        self.redis_down = False
        self._is_stopped = False

    def has(self, token: str) -> bool:
        return token in self.tickets

    def add(self, ticket: T) -> None:
        """To change a ticket's ``awaited`` or ``keeps``, remove it first and add it again."""
        self.tickets[ticket.token] = ticket
        self._kept.update(ticket.keeps)
        if awaited := ticket.awaited:
            self._awaited[awaited] += 1

    def remove(self, ticket: T) -> None:
        """Stops renewing the ticket, and sends nothing. If Redis still reserves a permit for it,
        renewals at that record free the permit, or else it lapses."""
        if self.tickets.pop(ticket.token, None):
            for record in ticket.keeps:
                _count_down(self._kept, record)
            if ticket.awaited:
                _count_down(self._awaited, ticket.awaited)

    def records(self, with_kept: bool = True) -> dict[str, bool]:
        """The records in whose lines a ticket stands (True), and with ``with_kept`` also those
        where a ticket only has a reserved permit (False)."""
        kept = dict.fromkeys(list(self._kept), False) if with_kept else {}
        return kept | dict.fromkeys(list(self._awaited), True)

    def renew_in_background(self) -> None:
        """Renews from a real thread with a connection of its own, until ``stop``. The tickets then
        stay alive even while Celery's loop, or a greenlet that never yields, is busy."""
        self._store = self._store.for_background()
        threads.repeat(self.renew, lambda: self._is_stopped, name="tickets", then=self._store.close)

    def stop(self) -> None:
        """Ends the background renewals. The thread that reads ``wakeups`` closes that."""
        self._is_stopped = True

    def is_due(self) -> bool:
        """Whether it is time for ``renew_only``. ``renew_in_background`` keeps its own time."""
        return monotonic() >= self._tried_at + self._pause()

    def _pause(self) -> float:
        """Seconds between renewals: at least three fit into ``ticket_ttl``."""
        return min(self._renew_every, self.ticket_ttl / 3)

    def renew(self) -> float:
        """Renews the tickets, and adds to ``to_ask_again`` if any should ask again. A failure of
        Redis only sets ``redis_down``. Returns the seconds until the next renewal."""
        try:
            if self.tickets or self.redis_down:
                self._send_renewal()
            else:  # With no tickets, a pause or a new epoch is no reason for news later.
                self._renewed_at = self._kept_renewed_at = monotonic()
                self._epoch = self._store.server.epoch_id
            self.redis_down = False
        except Unavailable:
            self.redis_down = True
        finally:
            self._tried_at = monotonic()
        return self._pause()

    def renew_only(self, tickets: Iterable[T]) -> None:
        """Like ``renew``, for an owner that keeps its tickets itself, and never calls ``add``. They
        are not kept here afterwards: a ticket refers to its thread, and if the greenlet package is
        installed, a thread that ends while it is referred to costs a scan of the whole heap."""
        for ticket in tickets:
            self.add(ticket)
        try:
            self.renew()
        finally:
            self.tickets, self._awaited, self._kept = {}, Counter(), Counter()

    def _send_renewal(self) -> None:
        """Runs renew_tickets.lua, and turns its reply into ``to_ask_again``. It raises
        ``Unavailable``."""
        started, ticket_ttl = monotonic(), self.ticket_ttl
        is_due = started - self._kept_renewed_at >= ticket_ttl / 3
        with_kept = is_due or len(self._kept) <= _FEW_RECORDS or bool(self._unwanted)
        records = self.records(with_kept)
        asked = records if self._may_expire_placeholders() else dict.fromkeys(records, False)
        # A permit is freed only if it was unwanted at the last renewal too. In between, its ticket
        # may have been out of `tickets` for just a moment, between a `remove` and an `add`.
        unwanted = [token for token in self._unwanted if not self._is_wanted(token)]
        reply = self._store.renew_tickets(self.name, asked, ticket_ttl, unwanted)

        self._unwanted = [token for token, *_ in reply.reserved if not self._is_wanted(token)]
        have_turn = {token for token, _, waits_elsewhere in reply.reserved if not waits_elsewhere}
        lost_lines = {record for record in reply.absent if records[record]}
        # `absent` cannot show these two cases: once one new ticket has lined up, Redis knows the
        # renewer again at that record, although its older tickets there are gone.
        is_new_epoch = reply.epoch and self._epoch not in ("", reply.epoch)
        is_late = monotonic() - self._renewed_at > ticket_ttl * _MAY_HAVE_LAPSED_AFTER
        if is_new_epoch or is_late:
            self.to_ask_again.append(AskAgain(have_turn, None))
        elif have_turn or lost_lines:
            self.to_ask_again.append(AskAgain(have_turn, lost_lines))
        self._epoch, self._renewed_at = reply.epoch or self._epoch, started
        if with_kept:
            self._kept_renewed_at = started

    def _may_expire_placeholders(self) -> bool:
        """Whether this renewal may count against placeholders that hold up the renewer's lines.

        A placeholder's message may simply be in a queue that a busy worker is not fetching from. So
        a worker says yes only if it was fetching at the renewal before, which gave the message time
        to arrive. A ``hold()`` knows nothing of queues, and always says yes.
        """
        if not self._is_fetching:
            return True
        was_fetching, self._was_fetching = self._was_fetching, self._is_fetching()
        return was_fetching

    def _is_wanted(self, token: str) -> bool:
        """Whether a permit that is reserved for this token would be used."""
        ticket = self.tickets.get(token)
        return ticket is not None and self._can_take_turn(ticket)


def _count_down(counts: Counter[str], record: str) -> None:
    counts[record] -= 1
    if not counts[record]:
        del counts[record]
