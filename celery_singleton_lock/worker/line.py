"""Waiting in line, in the main process: a message is held, unacknowledged, until its locks are
reserved for it. It takes no pool slot and no turn through the broker."""

from __future__ import annotations

import threading
from contextlib import suppress
from time import monotonic
from typing import Any

from ..locking import lease
from ..merging.envelope import HEADER, waiter_name
from ..runtime import internals, report
from ..store import Outcome, Store, Unavailable, Verdict
from .loop import Loop
from .request import WatchedRequest
from .ticket import Keeper, Ticket, records_of

#: Past this many, the rest of a backlog stays on the broker.
MAX_HELD = 20_000
#: Well below RabbitMQ's consumer_timeout and the default visibility timeouts.
MAX_HOLD = 600
#: Seconds after which the loop gets back to Celery. The solo pool runs jobs in it.
_SLICE = 0.1

_READY = Verdict("ready")
_ASK_LATER = Verdict("wait", delay=1, outage=True)


class Line:
    """The tickets of one connection to the broker.

    It runs on the consumer's loop. Under gevent and eventlet that is several greenlets, hence
    the mutex.
    """

    def __init__(
        self, store: Store, consumer: Any, pipeline: internals.Pipeline, patience: float
    ) -> None:
        self._store, self._pipeline, self._patience = store, pipeline, patience
        self._waiter = waiter_name(consumer.hostname)
        self._max_hold = min(store.settings.visibility / 2, MAX_HOLD)
        self._waiting: dict[str, Ticket] = {}
        self._starting: dict[str, Ticket] = {}
        self._due: list[Ticket] = []  # to ask again, the first last
        self._mutex = threading.RLock()
        self._keeper = Keeper(store, self._waiter, patience, self._tickets)
        self._loop = Loop(consumer, store.wakeups(self._waiter), self._advance, self._tick)

    def admit(self, request: WatchedRequest) -> bool:
        """Takes a request that should line up; false for one that can go straight to the pool."""
        put_off = request.was_put_off()
        if not (put_off or request.task.singleton_options.lines_up):
            return False
        request.write_receipt(self._waiter)
        if not (bid := request.delivery()):
            return False
        ticket = self._waiting[bid.token] = Ticket(request, bid)
        self._advance(bid.token)
        if bid.token in self._waiting:
            self._pipeline.set_aside(request)
            ticket.widened = len(self._waiting) <= MAX_HELD and self._pipeline.widen()
            if not put_off:
                report.waiting(bid, ticket.verdict)
        return True

    def close(self) -> list[WatchedRequest]:
        """Leaves every line, and returns the requests that still waited."""
        self._keeper.stopped = True
        self._loop.close()
        records = records_of(self._tickets())
        tickets, self._waiting = sorted(self._waiting.values(), key=Ticket.order), {}
        with suppress(Unavailable):
            self._store.tend(self._waiter, records, patience=0)
        for ticket in tickets:
            self._pipeline.forget(ticket.request)
        return [ticket.request for ticket in tickets]

    def _tickets(self) -> dict[str, Ticket]:
        """All that wait, for a lock or for the pool. Safe to call from another thread."""
        waiting, starting = self._waiting.copy(), self._starting.copy().items()
        return waiting | {
            key: each for key, each in starting if self._pipeline.in_pool(each.request)
        }

    def _advance(self, token: str, woken_at: str | None = None) -> None:
        with self._mutex:
            if not (ticket := self._waiting.get(token)) or self._pipeline.is_stopping():
                return
            bid = ticket.bid
            has_its_only_lock = (
                len(bid.needs) <= 2 and woken_at == ticket.awaited == bid.needs[-1].record
            )
            verdict = ticket.verdict = _READY if has_its_only_lock else self._ask(ticket)
            if verdict.kind == "wait" or token not in self._waiting:  # or closed meanwhile
                ticket.ask_at = monotonic() + (min(verdict.delay / 1000, 5) or float("inf"))
                ticket.stalled |= verdict.outage or verdict.grace
                return
            self._starting[token] = ticket
            self._leave(ticket)
        if verdict.kind == "joined":  # Nothing can observe it, so it needs no pool slot to end.
            report.merged(bid.task, bid.task_id, verdict.id)
            self._discard(ticket, "merged")
        elif self._is_hoarded(ticket) and ticket.request.send_back():
            self._discard(ticket, "waiting")
        else:
            self._pipeline.hurry(ticket.request)

    def _is_hoarded(self, ticket: Ticket) -> bool:
        """After an outage a whole backlog is ready at once. Other workers should share it."""
        ordered = ticket.request.task.singleton_options.policy == "wait"
        return ticket.stalled and not ordered and self._pipeline.is_flooded()

    def _ask(self, ticket: Ticket) -> Verdict:
        bid = ticket.bid
        if self._keeper.redis_down:
            return _ASK_LATER
        try:
            verdict = bid.ask(patience=self._patience, reserve=True)
        except Unavailable:
            self._keeper.redis_down = True
            return _ASK_LATER
        ticket.request.request_dict[HEADER] = bid.call.envelope.header()
        return verdict

    def _leave(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket.bid.token, None)
        if ticket.widened:
            self._pipeline.narrow()

    def _discard(self, ticket: Ticket, outcome: Outcome) -> None:
        lease.release(self._store, ticket.bid, outcome)
        self._pipeline.forget(ticket.request)
        ticket.request.acknowledge()

    def _tick(self) -> None:
        if self._keeper.rounds:
            self._review()
        until = monotonic() + _SLICE
        while self._due and monotonic() < until:
            self._advance(self._due.pop().bid.token)

    def _review(self) -> None:
        """After each of the keeper's rounds: who has ended, must leave, or should ask again."""
        rounds, now = self._keeper.rounds, monotonic()
        for _ in range(len(rounds)):
            for token in rounds.popleft():
                if ticket := self._waiting.get(token):
                    ticket.ask_at = now
        for token, ticket in self._starting.copy().items():
            if not self._pipeline.in_pool(ticket.request):
                del self._starting[token]
        for token, ticket in self._waiting.copy().items():
            request = ticket.request
            with self._mutex:
                if token not in self._waiting:
                    continue
                if self._pipeline.may_be_revoked(request) and request.revoked():
                    self._leave(ticket)
                elif now - request.received_at > self._max_hold and request.send_back():
                    self._leave(ticket)
                    self._discard(ticket, "waiting")
        due = [ticket for ticket in self._waiting.copy().values() if ticket.ask_at <= now]
        self._due = sorted(due, key=Ticket.order, reverse=True)
