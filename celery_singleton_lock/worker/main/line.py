"""Waiting in line, in the main process. A message stays unacknowledged until its locks are
reserved for it. It takes no pool slot, and no room in the prefetch window."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ...config.headers import HEADER, stamp_names
from ...merging.header import Header
from ...runtime import report, threads
from ...store import BadKey, Holder, Message, Unavailable, keys, waiter_name
from ...store.loop_store import LoopStore
from ...store.verdicts import Copy, Joined, Reserved, Verdict, Wait
from ..brokers import Broker
from ..brokers.moved import was_moved
from ..delivery import Delivery
from .budget import Budget
from .keeper import Keeper
from .loop import Loop, Woken
from .pipeline import Pipeline
from .request import WatchedRequest
from .schedule import Alarms, DueTickets
from .starts import Starts, broker_namespace
from .ticket import Ticket

#: Past this many waiters, the rest of a backlog stays on the broker. AMQP cannot count much higher.
MOST_WAITERS = 60_000
#: While many tickets are due, the loop takes turns of this many seconds between them and Celery.
_SLICE = 0.01
#: Seconds between looks whether Redis is back, while tickets are due.
_LOOK_FOR_REDIS = 0.05
#: This many due tickets are a backlog, and not a few hand-offs that have come together.
_BACKLOG = 25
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
        self, store: LoopStore, consumer: Any, pipeline: Pipeline, broker: Broker, ticket_ttl: float
    ) -> None:
        self._store, self._pipeline, self._broker = store, pipeline, broker
        self._ticket_ttl = ticket_ttl
        self._waiter = waiter_name(consumer.hostname)
        self._most_waiters = consumer.app.conf.get("worker_eta_task_limit") or MOST_WAITERS
        self._waiting: dict[str, Ticket] = {}
        self._budget, self._jobs_seen = Budget(), 0
        #: The waiting tickets whose bodies can be dropped only after a pass through the broker.
        self._needing_bodies: dict[Ticket, None] = {}
        self._alarms = Alarms(self._waiting, lambda each: (each.ask_at, self._leaves_at(each)))
        self._due, self._has_timer = DueTickets(), False
        #: The tickets of this slice that go to the back of their queues, as the pool has too much
        #: to do. Once one has, the rest of its backlog must follow, or they would pass it. That is
        #: every ticket that is due, and every ticket behind these tasks' pauses.
        self._overflow: list[Ticket] = []
        self._is_overflowing, self._overflowing_pauses = False, set[str]()
        self._queues = set(pipeline.queues())
        self._has_heard_revoke = False
        #: Whether tickets are due because Redis did not answer them.
        self._is_catching_up = False
        self._mutex = threading.RLock()
        self.loop = Loop(consumer, store.wakeups(self._waiter))
        self._keeper = Keeper(store, self._waiter, ticket_ttl, self._is_fetching)
        self.starts = Starts(
            store, pipeline, self.loop, self._mutex, self._give_back, broker_namespace(consumer)
        )

    def is_waiting_for_redis(self) -> bool:
        """Whether a new job must line up here, even one that would usually go to the pool. It
        would hold a slot until its request timed out, or pass the jobs that came before it."""
        return self._is_catching_up or self._is_redis_down()

    def _is_redis_down(self) -> bool:
        return self._keeper.redis_down or not self._store.is_ready()

    def admit(self, request: WatchedRequest) -> bool:
        """Takes a request into the line. False if only the pool can say what its job is."""
        request.write_receipt(self._waiter)
        if not ((delivery := request.delivery()) and delivery.can_line_up):
            request.may_be_a_copy = False
            return False
        self._pipeline.set_aside(request)
        delivery.store = self._store  # The app's own store would connect, and wait, on the loop.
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
            self._plan_slice()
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
            self._waiting.clear()
            self._leave_lines(tickets)
            self._store.leave_lines(self._waiter, records)
        self.loop.close()
        return tickets

    def shed(self) -> None:
        """The loop is busy for a long time. An idle worker can mind these tickets better."""
        with self._mutex, suppress(Unavailable):
            self.starts.update_offer()
            queues = {ticket.raw.singleton_queue for ticket in self._held()}
            if served := set(filter(self.starts.idle_workers, queues)):
                self._broker.pause()
                self._leave_queues(served)

    def _held(self) -> list[Ticket]:
        return [t for t in (*self.starts.waiting(), *self.waiting()) if self._broker.has(t.raw)]

    def _leave_queues(self, queues: set[str]) -> None:
        leaving = [ticket for ticket in self._held() if ticket.raw.singleton_queue in queues]
        self.starts.take_back(leaving)
        self._give_back(leaving)

    def wake(self, woken: Woken) -> None:
        unknown: dict[str, str] = {}
        with self._mutex:
            for token, record in woken:
                if ticket := self._waiting.get(token):
                    self._due.add(ticket, woken_at=record)
                elif not self._keeper.has(token):
                    unknown[token] = record
            if unknown:
                self._free_permits(unknown)
        self._ask_due()

    def _free_permits(self, records: dict[str, str]) -> None:
        """Frees the permits that Redis has reserved for tokens which have left this worker. An old
        snapshot can bring back a whole line of those, and the keeper takes seconds for each."""
        with suppress(Unavailable):
            asked = dict.fromkeys(records.values(), False)
            self._store.renew_tickets(self._waiter, asked, self._ticket_ttl, unwanted=records)

    def _ask_again(self, token: str) -> None:
        with self._mutex:
            if ticket := self._waiting.get(token):
                self._due.add(ticket)
        self._ask_due()

    def tick(self) -> None:
        with self._mutex:
            before, self._queues = self._queues, set(self._pipeline.queues())
            if cancelled := before - self._queues:  # By `celery control cancel_consumer`.
                self._leave_queues(cancelled)
            self._gather_due()
        self._ask_due()

    def _ask_due(self, is_timer: bool = False) -> None:
        """Lets the due tickets ask for one slice, unless it is Celery's turn."""
        with self._mutex:
            if is_timer or not self._has_timer:
                self._has_timer, until = False, monotonic() + _SLICE
                while self._due and monotonic() < until and not self._is_redis_down():
                    token, woken_at = self._due.pop()
                    if ticket := self._waiting.get(token):
                        threads.log_errors(partial(self._advance, ticket, woken_at))
                if not self._due:
                    self._is_catching_up = self._is_overflowing = False
                self._send_overflow()
        self.starts.advance()

    def _send_overflow(self) -> None:
        overflow, self._overflow = self._overflow, []
        if overflow:
            self._leave_lines(overflow)
            self._broker.send_to_back([ticket.raw for ticket in overflow])
        # Leaving a line wakes the next tickets at once, which must not take Celery's turn.
        self._plan_slice(anyway=bool(overflow))

    def _plan_slice(self, anyway: bool = False) -> None:
        if (anyway or self._due) and not self._has_timer:
            self._has_timer = True
            pause = _LOOK_FOR_REDIS if self._is_redis_down() else _SLICE
            self.loop.after(pause, partial(self._ask_due, is_timer=True))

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
            if not self._broker.can_drop_body(ticket.raw):
                self._needing_bodies[ticket] = None
        for excess in self._budget.excess(len(self._waiting)):
            if self._broker.can_drop_body(excess.raw):
                self._pipeline.forget(excess.request)
                self._broker.drop_body(excess.raw)
                excess.drop_body()
            else:  # The earlier ones go first, so that the broker has them all in order.
                self._give_back(list(self._needing_bodies | {excess: None}))
        self._alarms.set(ticket, self._leaves_at(ticket))

    def _is_revoked(self, ticket: Ticket) -> bool:
        stamps = ticket.stamps and stamp_names(self._pipeline.revoked_stamps())
        by_stamp = any(stamp in stamps for stamp in ticket.stamps)
        return (
            by_stamp
            or self._pipeline.is_revoked(ticket.task_id)
            or ticket.expires_at <= monotonic()
        )

    def _leaves_at(self, ticket: Ticket) -> float:
        return min(self._held_until(ticket), ticket.expires_at)

    def _held_until(self, ticket: Ticket) -> float:
        return self._broker.may_hold_until(ticket.raw, ticket.arrived_at)

    def _advance(
        self, ticket: Ticket, woken_at: str | None = None, is_new: bool = False
    ) -> Verdict | None:
        if self._pipeline.is_stopping():
            return None
        if woken_at in self._overflowing_pauses and self._can_overflow(ticket):
            self._take_out(ticket)
            self._overflow.append(ticket)
            return None
        holder, message = ticket.parts()
        request, awaited = ticket.request, ticket.awaited
        has_its_only_lock = (
            len(holder.needs) <= 2
            and woken_at == ticket.awaited == holder.records[-1]
            and not any(need.rate for need in holder.needs)  # Then it may be woken to set a timer.
        )
        if has_its_only_lock and not (request and request.may_be_a_copy) and not message.rank:
            verdict: Verdict = Reserved()
        elif is_new and self._is_catching_up and not (request and request.may_be_a_copy):
            verdict = Wait(cause="outage")  # It asks after those that came before it.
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
        elif not is_new and self._must_overflow(ticket):
            self._is_overflowing = True
            if awaited == keys.whole_task(message.task):
                self._overflowing_pauses.add(awaited)
            self._overflow.append(ticket)
        elif not isinstance(verdict, Reserved) and not request:
            self._give_back([ticket])
        else:
            self._keeper.add(ticket)
            self._broker.take_up(ticket.raw)
            self.starts.add(ticket, is_movable=self._broker.has(ticket.raw))
        return verdict

    def _must_overflow(self, ticket: Ticket) -> bool:
        """Whether it is part of a backlog that has had its turn at once. That waits on the broker,
        in order, where all workers take it at the pace of their pools."""
        needs_the_broker = not ticket.request and len(self._due) >= _BACKLOG
        is_backlog = self._is_overflowing or needs_the_broker or self.starts.is_flooded()
        return is_backlog and self._can_overflow(ticket)

    def _can_overflow(self, ticket: Ticket) -> bool:
        """Under "wait", a message that is away for longer than a lease would lose its turn."""
        keeps_order = ticket.delivery and ticket.delivery.message.policy.keeps_order
        return self._broker.has(ticket.raw) and not keeps_order

    def _ask(self, ticket: Ticket, holder: Holder, message: Message) -> Verdict:
        if self._is_redis_down():
            return Wait(cause="outage")
        try:
            if ticket.delivery:
                return ticket.delivery.ask(ticket_ttl=self._ticket_ttl, reserve=True)
            return self._store.deliver(holder, message, ticket_ttl=self._ticket_ttl, reserve=True)
        except BadKey:
            return Wait(cause="bad key")
        except Unavailable:
            return Wait(cause="outage")

    def _plan_next_ask(self, ticket: Ticket, verdict: Wait) -> None:
        pause = math.inf
        if verdict.cause == "backoff":
            pause = min(verdict.lasts / 1000, _ASK_IN_BACKOFF)
        elif verdict.cause == "rate" and verdict.lasts:  # An alarm would wait for the next tick.
            self.loop.after(verdict.lasts / 1000, partial(self._ask_again, ticket.token))
        elif verdict.lasts and verdict.cause in (None, "paused", "copy", "order"):
            pause = verdict.lasts / 1000
        elif verdict.cause == "bad key":
            pause = _ASK_AGAIN
        ticket.ask_at = monotonic() + pause if pause < math.inf else math.inf
        self._alarms.set(ticket, ticket.ask_at)
        if verdict.cause == "outage":
            self._is_catching_up = True
            self._due.add(ticket)
        elif verdict.cause == "paused" and ticket.awaited:
            self._overflowing_pauses.discard(ticket.awaited)

    def _take_out(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket.token, None)
        self._needing_bodies.pop(ticket, None)
        self._budget.remove(ticket)

    def _drop(self, request: WatchedRequest, verdict: Joined | Copy) -> None:
        if isinstance(verdict, Joined):
            report.merged(request.task, request.id, verdict.id)
        elif not was_moved(request.message):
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
            if ticket.delivery and (header := _header_for_a_copy(ticket.delivery)):
                ticket.raw.headers[HEADER] = header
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
        for ticket in self._alarms.pop_due(now):
            if (leaves_at := self._leaves_at(ticket)) <= now:
                leaving[ticket.token] = ticket
                continue
            self._alarms.set(ticket, leaves_at)  # The broker may have put that time off.
            if ticket.ask_at <= now:
                due[ticket.token] = ticket
        if self._has_heard_revoke:
            self._has_heard_revoke = False
            leaving |= {t.token: t for t in waiting.values() if self._is_revoked(t)}
        self._let_go(sorted(leaving.values(), key=Ticket.order), now)
        for ticket in due.values():
            self._due.add(ticket)

    def _let_go(self, tickets: Sequence[Ticket], now: float) -> None:
        """They are revoked or expired, or the broker will not let them be held any longer."""
        returning = []
        for ticket in tickets:
            if ticket.request and ticket.request.revoked():
                self._take_out(ticket)
                self._keeper.remove(ticket)
            elif not ticket.request or now >= self._held_until(ticket):
                returning.append(ticket)
            else:  # It may be a copy, and is judged when its turn comes.
                ticket.expires_at = math.inf
                self._alarms.set(ticket, self._leaves_at(ticket))
        if returning:
            self._give_back(returning)
        # The broker may drop an expired one, so its turn must not be kept.
        for ticket in returning:
            if not ticket.request and self._is_revoked(ticket):
                with suppress(Unavailable):
                    self._store.finish(None, ticket.parts()[1], "withdrawn")


def _header_for_a_copy(delivery: Delivery) -> Header | None:
    """A broker may give a message back as a copy, which then keeps its run, rank and number.

    None for a message that could share its name with another, and must not pass for its copy.
    """
    if delivery.message.name_may_repeat and not delivery.message.policy.merges:
        return None
    return delivery.header_now(put_offs=delivery.header.get("put_offs", 0) + 1)


def _shows_no_copy(verdict: Verdict) -> bool:
    """Whether Redis has said that no other delivery of the message runs or has run."""
    if isinstance(verdict, Wait):
        return verdict.cause in (None, "closing", "backoff", "rate", "paused", "order")
    return not isinstance(verdict, Copy)
