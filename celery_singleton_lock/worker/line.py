"""Waiting in line, in the main process. A message stays unacknowledged until its locks are
reserved for it. It takes no pool slot, and no room in the prefetch window."""

from __future__ import annotations

import heapq
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ..config.headers import stamp_names
from ..runtime import report
from ..store import BadKey, Holder, Message, Store, Unavailable, waiter_name
from ..store.verdicts import Copy, Joined, Reserved, Verdict, Wait
from .brokers import Broker
from .budget import Budget
from .keeper import Keeper
from .loop import Loop
from .pipeline import Pipeline
from .request import WatchedRequest
from .starts import Starts
from .ticket import Ticket

#: Past this many waiters, the rest of a backlog stays on the broker. AMQP cannot count much higher.
MOST_WAITERS = 60_000
#: Seconds after which the loop gets back to Celery.
_SLICE = 0.1
#: Seconds before a ticket that needs a bad key asks again.
_ASK_AGAIN = 1.0
#: A run in backoff can be revoked or retried early, so its followers ask at least this often.
_ASK_IN_BACKOFF = 5.0


class Line:
    """The tickets of one connection to the broker.

    It runs on the consumer's loop. Under gevent and eventlet that is several greenlets, hence
    the mutex.
    """

    def __init__(
        self, store: Store, consumer: Any, pipeline: Pipeline, broker: Broker, patience: float
    ) -> None:
        self._store, self._pipeline, self._broker = store, pipeline, broker
        self._patience = patience
        self._waiter = waiter_name(consumer.hostname)
        self._most_waiters = consumer.app.conf.get("worker_eta_task_limit") or MOST_WAITERS
        self._waiting: dict[str, Ticket] = {}
        self._budget, self._jobs_seen = Budget(), 0
        #: A heap of times at which to look at a ticket, with its token.
        self._alarms: list[tuple[float, str]] = []
        #: Tickets that must ask again. The front of the line is last, so that pop() takes it.
        self._due: list[Ticket] = []
        self._queues = set(pipeline.queues())
        self._has_heard_revoke = False
        #: Whether tickets wait for Redis to answer again.
        self._has_stalled = False
        self._mutex = threading.RLock()
        self.loop = Loop(consumer, store.wakeups(self._waiter))
        self._keeper = Keeper(store, self._waiter, patience, self._is_fetching)
        self.starts = Starts(store, pipeline, self.loop, self._mutex, self._give_back)

    def admit(self, request: WatchedRequest) -> bool:
        """Takes a request into the line. False if only the pool can say what its job is."""
        request.write_receipt(self._waiter)
        if not ((delivery := request.delivery()) and delivery.can_line_up):
            request.may_be_a_copy = False
            return False
        self._pipeline.set_aside(request)
        ticket = Ticket(request, delivery)
        with self._mutex:
            self._waiting[ticket.token] = ticket
            verdict = self._advance(ticket, is_new=True)
            if isinstance(verdict, Wait) and request.revoked():
                self._take_out(ticket)
                self._keeper.remove(ticket)
            elif isinstance(verdict, Wait):
                if not request.has_waited:
                    report.waiting(request.task, delivery.holder, verdict)
                request.has_waited = True
                self._settle_in(ticket, request)
        self.starts.advance()
        return True

    def leave(self, request: WatchedRequest) -> None:
        """The request has been through the pool."""
        with self._mutex:
            if ticket := self.starts.remove(request.token):
                self._keeper.remove(ticket)

    def is_in_use(self) -> bool:
        """Whether this thread is in the middle of a change, which a signal has interrupted."""
        return bool(self._mutex._is_owned())  # type: ignore[attr-defined]

    def hear_revoke(self) -> None:
        self._has_heard_revoke = True

    def waiting(self) -> list[Ticket]:
        return sorted(self._waiting.values(), key=Ticket.order)

    def close(self) -> list[Ticket]:
        """Leaves every line. The messages keep their places, and the caller gives them back."""
        with self._mutex:
            self._keeper.stopped = True
            records = self._keeper.records()
            tickets = [*self.starts.waiting(), *self.waiting()]
            self.starts.take_back(tickets)
            self._waiting = {}
            self._leave_lines(tickets)
            with suppress(Unavailable):
                self._store.tend(self._waiter, dict.fromkeys(records, False), patience=0)
        self.loop.close()
        return tickets

    def shed(self) -> None:
        """The loop is busy for a long time. An idle worker can mind these tickets better."""
        with self._mutex, suppress(Unavailable):
            self.starts.update_offer()
            queues = {ticket.raw.singleton_queue for ticket in self._held()}
            if served := set(filter(self._store.idle_workers, queues)):
                self._broker.pause()
                self._leave_queues(served)

    def _held(self) -> list[Ticket]:
        return [t for t in (*self.starts.waiting(), *self.waiting()) if self._broker.has(t.raw)]

    def _leave_queues(self, queues: set[str]) -> None:
        leaving = [ticket for ticket in self._held() if ticket.raw.singleton_queue in queues]
        self.starts.take_back(leaving)
        self._give_back(leaving)

    def wake(self, token: str, record: str | None = None) -> None:
        with self._mutex:
            if ticket := self._waiting.get(token):
                self._advance(ticket, woken_at=record)
        self.starts.advance()

    def tick(self) -> None:
        with self._mutex:
            before, self._queues = self._queues, set(self._pipeline.queues())
            if cancelled := before - self._queues:  # By `celery control cancel_consumer`.
                self._leave_queues(cancelled)
            self._gather_due()
        until = monotonic() + _SLICE
        while self._due and monotonic() < until:
            with self._mutex:
                if self._due and (ticket := self._due.pop()).token in self._waiting:
                    self._advance(ticket)
            self.starts.advance()
        self.starts.advance()

    def _is_fetching(self) -> bool:
        before, self._jobs_seen = self._jobs_seen, self._pipeline.arrivals()
        return self._jobs_seen != before or self._pipeline.free_slots() > 0

    def _settle_in(self, ticket: Ticket, request: WatchedRequest) -> None:
        # Celery discards a revoked or expired message as it arrives, unless it may be a copy.
        is_unjudged = request.may_be_a_copy and self._is_revoked(ticket)
        if len(self._waiting) <= self._most_waiters:
            self._broker.set_aside(ticket.raw)
        if self._broker.has(ticket.raw) and not is_unjudged:
            self._budget.add(ticket)
        for excess in self._budget.excess(len(self._waiting)):
            self._pipeline.forget(excess.request)
            self._broker.drop_body(excess.raw)
            excess.drop_body()
        self._set_alarm(ticket, self._leaves_at(ticket))

    def _is_revoked(self, ticket: Ticket) -> bool:
        stamps = ticket.stamps and stamp_names(self._pipeline.revoked_stamps())
        by_stamp = any(stamp in stamps for stamp in ticket.stamps)
        return (
            by_stamp
            or self._pipeline.is_revoked(ticket.task_id)
            or ticket.expires_at <= monotonic()
        )

    def _leaves_at(self, ticket: Ticket) -> float:
        longest = self._broker.longest_hold if self._broker.has(ticket.raw) else math.inf
        return min(ticket.arrived_at + longest, ticket.expires_at)

    def _set_alarm(self, ticket: Ticket, when: float) -> None:
        if when < math.inf:
            heapq.heappush(self._alarms, (when, ticket.token))

    def _advance(
        self, ticket: Ticket, woken_at: str | None = None, is_new: bool = False
    ) -> Verdict | None:
        if self._pipeline.is_stopping():
            return None
        holder, message = ticket.parts()
        request = ticket.request
        has_its_only_lock = (
            len(holder.needs) <= 2
            and woken_at == ticket.awaited == holder.records[-1]
            and not any(need.rate for need in holder.needs)  # Then it may be woken to set a timer.
        )
        if has_its_only_lock and not (request and request.may_be_a_copy) and not message.rank:
            verdict: Verdict = Reserved()
        else:
            verdict = self._ask(ticket, holder, message)
        self._keeper.remove(ticket)
        ticket.note(holder, message, verdict)
        if request and ticket.delivery:
            request.write_header(ticket.delivery.header_now())
            request.may_be_a_copy &= not _shows_no_copy(verdict)
        if isinstance(verdict, Wait):
            self._keeper.add(ticket)
            self._plan_next_ask(ticket, verdict)
            return verdict

        self._take_out(ticket)
        if request and isinstance(verdict, (Joined, Copy)):  # It needs no pool slot to end.
            self._drop(request, verdict)
        elif not isinstance(verdict, Reserved) and not request:
            self._give_back([ticket])
        elif not is_new and self.starts.is_flooded() and self._broker.has(ticket.raw):
            self._give_back([ticket])  # A whole backlog has had its turn at once. Let others share.
        else:
            self._keeper.add(ticket)
            self._broker.take_up(ticket.raw)
            self.starts.add(ticket, is_movable=self._broker.has(ticket.raw))
        return verdict

    def _ask(self, ticket: Ticket, holder: Holder, message: Message) -> Verdict:
        if self._keeper.redis_down:
            return Wait(cause="outage")
        try:
            if ticket.delivery:
                return ticket.delivery.ask(patience=self._patience, reserve=True)
            return self._store.deliver(holder, message, patience=self._patience, reserve=True)
        except BadKey:
            return Wait(cause="bad key")
        except Unavailable:
            self._keeper.redis_down = True
            return Wait(cause="outage")

    def _plan_next_ask(self, ticket: Ticket, verdict: Wait) -> None:
        pause = math.inf
        if verdict.cause == "backoff":
            pause = min(verdict.lasts / 1000, _ASK_IN_BACKOFF)
        elif verdict.cause == "rate" and verdict.lasts:  # An alarm would wait for the next tick.
            self.loop.after(verdict.lasts / 1000, partial(self.wake, ticket.token))
        elif verdict.lasts and verdict.cause in (None, "paused", "copy", "order"):
            pause = verdict.lasts / 1000
        elif verdict.cause == "bad key":
            pause = _ASK_AGAIN
        ticket.ask_at = monotonic() + pause if pause < math.inf else math.inf
        self._set_alarm(ticket, ticket.ask_at)
        self._has_stalled |= verdict.cause == "outage"

    def _take_out(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket.token, None)
        self._budget.remove(ticket)

    def _drop(self, request: WatchedRequest, verdict: Joined | Copy) -> None:
        if isinstance(verdict, Joined):
            report.merged(request.task, request.id, verdict.id)
        else:
            report.dropped_copy(request.task, request.id)
        self._pipeline.forget(request)
        request.acknowledge()

    def _give_back(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            self._take_out(ticket)
        self._leave_lines(tickets)
        self._broker.give_back([ticket.raw for ticket in tickets])

    def _leave_lines(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            self._keeper.remove(ticket)
            if ticket.request:
                self._pipeline.forget(ticket.request)
        with suppress(Unavailable):
            self._store.give_back(self._waiter, [ticket.parts() for ticket in tickets])

    def _gather_due(self) -> None:
        """Finds the tickets that should ask again, and lets go of those that must leave."""
        now, waiting = monotonic(), self._waiting
        due, leaving = dict[str, Ticket](), dict[str, Ticket]()
        while self._keeper.news:
            tokens, records = self._keeper.news.popleft()
            due |= {token: waiting[token] for token in tokens & waiting.keys()}
            if records is None or records:
                due |= {t.token: t for t in waiting.values() if not records or t.awaited in records}
        if self._has_stalled and not self._keeper.redis_down:
            self._has_stalled = False
            due |= {t.token: t for t in waiting.values() if not t.awaited}
        while self._alarms and self._alarms[0][0] <= now:
            if ticket := waiting.get(heapq.heappop(self._alarms)[1]):
                if self._leaves_at(ticket) <= now:
                    leaving[ticket.token] = ticket
                elif ticket.ask_at <= now:
                    due[ticket.token] = ticket
        if self._has_heard_revoke:
            self._has_heard_revoke = False
            leaving |= {t.token: t for t in waiting.values() if self._is_revoked(t)}
        self._let_go(sorted(leaving.values(), key=Ticket.order), now)
        if due:
            self._due = sorted({*self._due, *due.values()}, key=Ticket.order, reverse=True)

    def _let_go(self, tickets: Sequence[Ticket], now: float) -> None:
        """They are revoked or expired, or the broker will not let them be held any longer."""
        returning = []
        for ticket in tickets:
            if ticket.request and ticket.request.revoked():
                self._take_out(ticket)
                self._keeper.remove(ticket)
            elif not ticket.request or now >= ticket.arrived_at + self._broker.longest_hold:
                returning.append(ticket)
            else:  # It may be a copy, and is judged when its turn comes.
                ticket.expires_at = math.inf
                self._set_alarm(ticket, self._leaves_at(ticket))
        if returning:
            self._give_back(returning)
        # The broker may drop an expired one, so its turn must not be kept.
        for ticket in returning:
            if not ticket.request and self._is_revoked(ticket):
                with suppress(Unavailable):
                    self._store.finish(None, ticket.parts()[1], "withdrawn")


def _shows_no_copy(verdict: Verdict) -> bool:
    """Whether Redis has said that no other delivery of the message runs or has run."""
    if isinstance(verdict, Wait):
        return verdict.cause in (None, "closing", "backoff", "rate", "paused", "order")
    return not isinstance(verdict, Copy)
