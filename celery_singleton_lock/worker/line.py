"""Waiting in line, in the main process: a message is held, unacknowledged, until its locks are
reserved for it. It takes no pool slot and no turn through the broker."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from .. import internals, lease, report
from ..envelope import HEADER, Envelope
from ..holding import waiter_name
from ..store import Bid, Store, Unavailable, Verdict
from .delivery import ask
from .loop import Loop
from .put_off import put_off
from .request import WatchedRequest

#: Past this many, the rest of a backlog stays on the broker.
MAX_HELD = 20_000
#: Well below RabbitMQ's consumer_timeout and the default visibility timeouts.
MAX_HOLD = 600


@dataclass(slots=True)
class _Ticket:
    request: WatchedRequest
    bid: Bid
    verdict: Verdict | None = None
    #: When to ask again without being woken.
    ask_at: float | None = None
    #: Whether the prefetch limit was raised for it.
    widened: bool = False

    @property
    def awaited(self) -> str | None:
        """The record in whose line it stands."""
        lock = self.verdict.lock if self.verdict else 0
        return self.bid.needs[lock - 1].record if lock else None

    def records(self) -> list[str]:
        """Where it has a ticket or may have a reservation."""
        verdict, needs = self.verdict, self.bid.needs
        if verdict and verdict.kind == "wait":
            needs = needs[0 if verdict.keeps else max(verdict.lock - 1, 0) : verdict.lock]
        return [need.record for need in needs]


class Line:
    """The tickets of one connection to the broker.

    A listener thread hears wake-ups and keeps the tickets alive. All else runs on the consumer's
    loop, which under gevent and eventlet is several greenlets: hence the mutex.
    """

    def __init__(
        self, store: Store, consumer: Any, pipeline: internals.Pipeline, patience: float
    ) -> None:
        self._store, self._pipeline, self._patience = store, pipeline, patience
        self._waiter = waiter_name(consumer.hostname)
        self._max_hold = min(store.settings.visibility / 2, MAX_HOLD)
        self._waiting: dict[str, _Ticket] = {}
        self._starting: dict[str, _Ticket] = {}
        self._mutex = threading.RLock()
        self._loop = Loop(consumer)
        self._redis_down = self._closed = self._reviewing = False
        self._stale: set[str] = set()
        threading.Thread(target=self._listen, daemon=True).start()

    def admit(self, request: WatchedRequest) -> bool:
        """Takes a request that should line up; false for one that can go straight to the pool."""
        envelope = Envelope.read(request.request_dict, request.id)
        if not (request.task.singleton_options.lines_up or (envelope and envelope.put_offs)):
            return False
        request.write_receipt(self._waiter)
        if not (bid := request.bid()):
            return False
        ticket = self._waiting[bid.token] = _Ticket(request, bid)
        self._advance(bid.token)
        if bid.token in self._waiting:
            self._pipeline.set_aside(request)
            ticket.widened = len(self._waiting) <= MAX_HELD and self._pipeline.widen()
            if not (envelope and envelope.put_offs):
                report.waiting(
                    bid, next((n for n in bid.needs if n.record == ticket.awaited), None)
                )
        return True

    def close(self) -> list[WatchedRequest]:
        """Leaves every line, and returns the requests that still waited."""
        self._closed = True
        self._loop.close()
        with suppress(Unavailable):
            self._store.tend(self._waiter, self._records(), patience=0)
        tickets, self._waiting = sorted(self._waiting.values(), key=_number), {}
        for ticket in tickets:
            self._pipeline.forget(ticket.request)
        return [ticket.request for ticket in tickets]

    def _advance(self, token: str, woken_at: str | None = None) -> None:
        with self._mutex:
            ticket = self._waiting.get(token)
            if not ticket or self._closed:
                return
            bid = ticket.bid
            if woken_at == ticket.awaited == bid.needs[-1].record and len(bid.needs) <= 2:
                verdict = Verdict("ready")  # Its only lock is reserved: no need to ask.
            else:
                verdict = self._ask(ticket)
            ticket.verdict = verdict
            ticket.ask_at = monotonic() + verdict.delay / 1000 if verdict.delay else None
            if verdict.kind == "wait":
                return
            self._starting[token] = ticket
            self._leave(ticket)
        if verdict.kind == "joined":  # Nothing can observe it, so it needs no pool slot to end.
            report.merged(bid.task, bid.task_id, verdict.id)
            self._discard(ticket, "merged")
        else:
            self._pipeline.hurry(ticket.request)

    def _ask(self, ticket: _Ticket) -> Verdict:
        bid = ticket.bid
        if bid.call and not self._redis_down:
            try:
                verdict = ask(self._store, bid, bid.call, patience=self._patience, reserve=True)
            except Unavailable:
                self._redis_down = True
            else:
                ticket.request.request_dict[HEADER] = bid.call.envelope.header()
                return verdict._replace(delay=min(verdict.delay, 5000))
        return Verdict("wait", delay=1)

    def _leave(self, ticket: _Ticket) -> None:
        del self._waiting[ticket.bid.token]
        if ticket.widened:
            self._pipeline.narrow()

    def _discard(self, ticket: _Ticket, outcome: Any) -> None:
        lease.release(self._store, ticket.bid, outcome)
        self._pipeline.forget(ticket.request)
        ticket.request.acknowledge()

    def _review(self) -> None:
        """Once a second: who has ended, who must leave, and who should ask again."""
        self._reviewing = False
        now, stale, self._stale = monotonic(), self._stale, set()
        for token, ticket in list(self._starting.items()):
            if not self._pipeline.in_pool(ticket.request):
                self._starting.pop(token, None)
        due = []
        for token, ticket in list(self._waiting.items()):
            request = ticket.request
            with self._mutex:
                if token not in self._waiting:
                    continue
                if self._pipeline.may_be_revoked(request) and request.revoked():
                    self._leave(ticket)
                elif now - request.received_at > self._max_hold and send_back(request):
                    self._leave(ticket)
                    self._discard(ticket, "waiting")
                elif token in stale or (ticket.ask_at or float("inf")) <= now:
                    due.append(ticket)
        for ticket in sorted(due, key=_number):
            self._advance(ticket.bid.token)

    def _records(self) -> list[str]:
        tickets = (*self._waiting.copy().values(), *self._starting.copy().values())
        return list({record for ticket in tickets for record in ticket.records()})

    def _listen(self) -> None:
        store, wakeups = self._store.apart(), self._store.wakeups(self._waiter)
        epoch, tended_at, tend_at = "", monotonic(), 0.0
        unwanted: list[str] = []
        while not self._closed:
            for token, record in wakeups.wait(max(tend_at - monotonic(), 0)):
                self._loop.soon(partial(self._advance, token, record))
            now = monotonic()
            if now < tend_at or self._closed:
                continue
            tend_at = now + min(1, self._patience / 3)
            awaited = {token: ticket.awaited for token, ticket in self._waiting.copy().items()}
            try:
                lines = store.tend(self._waiter, self._records(), self._patience, unwanted)
            except Unavailable:
                self._redis_down = True
            else:
                # After a gap or a new epoch, any ticket may have been dropped.
                lapsed = lines.epoch != epoch or monotonic() - tended_at > self._patience * 0.9
                epoch, tended_at, self._redis_down = lines.epoch, now, False
                stale = {t for t, record in awaited.items() if lapsed or record in lines.absent}
                self._stale |= stale | {
                    t for t, record in lines.reserved if awaited.get(t) == record
                }
                unwanted = [
                    t
                    for t, _ in lines.reserved
                    if t not in self._waiting and t not in self._starting
                ]
            if not self._reviewing and (self._waiting or self._starting):
                self._reviewing = True
                self._loop.soon(self._review)
        wakeups.close()


def _number(ticket: _Ticket) -> tuple[float, float]:
    return float(ticket.bid.ticket or "inf"), ticket.request.received_at


def send_back(request: WatchedRequest) -> bool:
    """Puts a held message off. It keeps its number, and lines up again when it arrives."""
    bid = request.bid()
    return bool(
        bid and bid.call and put_off(request.task, internals.context_of(request), bid.call.envelope)
    )
