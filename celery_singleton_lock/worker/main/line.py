"""Waiting in line, in the main process: when a waiter asks Redis for its locks, and what follows
from the verdict. Its message stays unacknowledged, and takes no pool slot and no prefetch slot."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ...locking.ticket_renewer import TicketRenewer
from ...runtime import report, threads
from ...store import BadKey, Holder, Message, Unavailable, cancelling, waiter_name
from ...store.loop_store import LoopStore
from ...store.verdicts import Copy, Joined, Reserved, Verdict, Wait
from ..brokers import Broker, was_moved
from ..patches.consumer import PoolSubmitter
from ..patches.worker_state import WorkerState
from .backlog import Backlog
from .deadlines import Deadlines
from .idle_workers import IdleWorkers
from .loop import Loop, Woken
from .mover import Mover
from .phase import Phase
from .ready_jobs import ReadyJobs
from .request import SingletonRequest
from .schedule import DueWaiters
from .waiter import Waiter
from .waiter_table import WaiterTable

#: Waiters past this number keep their prefetch slots, so the worker stops fetching and the rest of
#: a backlog stays on the broker. AMQP's prefetch count ends at 65,535. Celery's
#: ``worker_eta_task_limit``, if it is set, takes this number's place.
MOST_WAITERS = 60_000
#: A *slice*: while many waiters are due, they ask Redis for this many seconds at a time. Celery
#: then has the loop for as long, so that other tasks are not held up.
_SLICE = 0.01
#: Seconds between checks whether Redis is back, while waiters are due and it is down.
_CHECK_REDIS_EVERY = 0.05
#: Seconds before a waiter asks again, if one of its keys in Redis holds what the scripts cannot
#: read.
_ASK_AFTER_BAD_KEY = 1.0
#: A follower of a run that waits for a retry asks again after at most this many seconds. It gets no
#: wake-up if that retry is revoked, or comes early.
_ASK_IN_BACKOFF = 5.0


class Line:
    """This worker's part in all lines, for one connection to the broker. It runs on the consumer's
    loop, under the mutex of its ``WaiterTable``. Only ``_is_fetching`` and
    ``leave_waiters_to_idle_workers`` are called from other threads."""

    def __init__(
        self,
        store: LoopStore,
        consumer: Any,
        broker: Broker,
        pool: PoolSubmitter,
        make_mover: Callable[[WaiterTable], Mover],
    ) -> None:
        self._store, self._broker = store, broker
        self._celery = celery = WorkerState(consumer)
        #: Seconds for which Redis keeps this worker's tickets if it stops renewing them.
        self._ticket_ttl = store.settings.ttl
        self._most_waiters = consumer.app.conf.get("worker_eta_task_limit") or MOST_WAITERS
        self._due = DueWaiters()
        #: Whether a timer is set for the next slice. Until it fires, the loop is Celery's.
        self._has_timer = False
        #: Whether waiters that Redis did not answer during an outage have yet to ask again. It is
        #: true from the first failed request until no waiter is due.
        self._is_resuming_after_outage = False
        #: The records at which ``control.cancel`` has ended messages since the last tick, as its
        #: wake-ups have told.
        self._records_with_a_cancel: set[str] = set()
        #: The worker's queues, and its count of accepted jobs, when they were last looked at.
        self._queues, self._accepted_count = set(celery.queues()), 0

        name = waiter_name(consumer.hostname)
        self._renewer = TicketRenewer[Waiter](store, name, self._ticket_ttl, self._is_fetching)
        self.loop = Loop(consumer, self._renewer.wakeups)
        self._renewer.renew_in_background()
        self.waiters = waiters = WaiterTable(self._renewer)
        self.mover = mover = make_mover(waiters)
        self.deadlines = Deadlines(store, broker, celery, waiters, mover)
        self._backlog = Backlog(broker, celery, waiters, mover)
        self._idle_workers = IdleWorkers(store, self.loop.wakeups, consumer)
        self.ready = ReadyJobs(broker, celery, pool, waiters, mover, self.loop, self._idle_workers)

    # Joining a line

    def is_waiting_for_redis(self) -> bool:
        """Whether every new job must join the line, even one that usually goes straight to the
        pool. There it would block a slot until Redis timed out, or overtake jobs that wait here. On
        the plain path, ``Watcher`` publishes such a job again with a countdown instead."""
        return self._is_resuming_after_outage or self._is_redis_down()

    def admit(self, request: SingletonRequest) -> bool:
        """Makes a request a waiter, and asks Redis for its locks. ``Watcher`` calls this as a
        request falls due, and when one has come back from the pool to wait.

        After true, the request need not be waiting: it may be in the pool already, or have ended.
        After false, the caller must send it to the pool. That is for a request whose ``locks``
        function has yet to be called, and for one that the pool will fail: its arguments make no
        job, or it is a step of its own job's workflow.
        """
        request.write_pool_context(self.waiters.process_name)
        if not ((delivery := request.delivery()) and delivery.can_line_up):
            request.may_be_a_copy = False
            return False
        delivery.store = self._store  # The app's own store would connect, and wait, on the loop.
        waiter = Waiter(request, delivery)
        with self.waiters.mutex:
            self.mover.move(Phase.WAITING, waiter)
            verdict = self._advance(waiter, is_new=True)
            if isinstance(verdict, Wait) and not self.deadlines.discard_if_revoked(waiter):
                if not request.has_waited:
                    report.waiting(request.task, delivery.holder, verdict)
                request.has_waited = True
                self._prepare_to_wait(waiter, request)
            if self._is_resuming_after_outage:
                self._catch_up()
            self._plan_slice()
        self.ready.submit()
        return True

    def _prepare_to_wait(self, waiter: Waiter, request: SingletonRequest) -> None:
        """Frees a new waiter's prefetch slot, unless the worker has too many waiters. It counts the
        body's memory, which may drop bodies or give waiters back, even this one. And it sets the
        timer for the waiter's expiry or the broker's limit."""
        broker, message = self._broker, waiter.message
        # A revoked or expired message is still here only because it may be a copy. Without its body
        # it would be given back for being revoked, and be delivered and given back without end.
        keeps_body = request.may_be_a_copy and self.deadlines.is_revoked_or_expired(waiter)
        if len(self.waiters.waiting) <= self._most_waiters:
            broker.free_prefetch_slot(message)
        if broker.has(message) and not keeps_body:
            self.waiters.budget.add(waiter, can_drop_body=broker.can_drop_body(message))
        self._drop_excess_bodies()
        self.deadlines.set_leave_timer(waiter)

    def _drop_excess_bodies(self) -> None:
        """Drops the newest waiters' bodies and requests until the rest fit the memory budget. Such
        a waiter keeps its ticket, and its message stays held. At its turn it is given back, to be
        delivered whole. On RabbitMQ, one that can only go back as a copy is given back now
        instead."""
        budget = self.waiters.budget
        for waiter in budget.pop_excess(len(self.waiters.waiting)):
            if self._broker.can_drop_body(waiter.message):
                self._celery.forget(waiter.request)
                self._broker.drop_body(waiter.message)
                waiter.drop_body()
            else:
                # It can drop its body when it returns from RabbitMQ's holding queue. All earlier
                # waiters of its kind go there first, so that the holding queue is in line order.
                self.mover.move(Phase.GIVEN_BACK, *budget.needing_bodies | {waiter: None})

    # What makes a waiter ask again: a wake-up, a rate's timer (``_ask_again``), and what ``tick``
    # finds. After an outage, ``_plan_next_ask`` has left the waiters due already.

    def wake(self, woken: Woken) -> None:
        """Takes the wake-ups that Redis has published for this worker, and lets their waiters ask.
        One for a waiter that is ready or in the pool is ignored, and one for an unknown token has
        its permit freed. A cancel's wake-up for ``EVERY_TOKEN`` is only noted, for the next
        tick."""
        unknown: dict[str, str] = {}
        with self.waiters.mutex:
            for token, record in woken:
                if token == cancelling.EVERY_TOKEN:
                    self._records_with_a_cancel.add(record)
                elif waiter := self.waiters.waiting.get(token):
                    # After a cancel, a wake-up does not mean that a permit is reserved.
                    self._due.add(waiter, None if record in self._records_with_a_cancel else record)
                elif not self._renewer.has(token):
                    unknown[token] = record
            if unknown:
                self._free_permits(unknown)
        self._ask_due()

    def _free_permits(self, records: dict[str, str]) -> None:
        """Frees the permits that Redis has reserved for waiters which this worker no longer has.
        ``records`` is by token. The renewal of tickets would free one such permit a second, and a
        Redis that restarts from an old snapshot can have a whole line of them."""
        with suppress(Unavailable):
            name, asked = self.waiters.process_name, dict.fromkeys(records.values(), False)
            self._store.renew_tickets(name, asked, self._ticket_ttl, unwanted=records)

    def tick(self) -> None:
        """Runs on the loop about five times a second, for all that no wake-up announces. It gives
        back the waiters of queues that the worker no longer consumes, and has ``Deadlines`` remove
        those that may not stay. Those ask Redis again that have missed a wake-up, lost a ticket,
        belong to a cancelled job or have reached their ``ask_at``. Last, it tells other workers
        whether this one is idle. It renews no ticket: a thread does."""
        with self.waiters.mutex:
            before, self._queues = self._queues, set(self._celery.queues())
            if removed := before - self._queues:  # `celery control cancel_consumer` does this.
                self._give_back_waiters_of(removed)
            for waiter in (
                *self._found_by_renewal(),
                *self._waiters_of_cancelled_jobs(),
                *self.deadlines.check(),
            ):
                self._due.add(waiter)
        self._ask_due()
        self.ready.announce_free_slots()

    def _found_by_renewal(self) -> list[Waiter]:
        """The waiters that have missed a wake-up or lost their tickets, as their renewal showed. If
        Redis may have lost all tickets, after a new epoch or a late renewal, that is every waiter.
        It only reads what the renewer's thread has found, and asks Redis nothing."""
        waiting, found = self.waiters.waiting, list[Waiter]()
        while self._renewer.to_ask_again:
            tokens, records = self._renewer.to_ask_again.popleft()
            found += (waiting[token] for token in tokens & waiting.keys())
            if records is None or records:
                found += (w for w in waiting.values() if not records or w.awaited in records)
        return found

    def _waiters_of_cancelled_jobs(self) -> list[Waiter]:
        """The waiters of the jobs that were cancelled since the last tick. One that waits for a
        named lock has no ticket in its job's record, so cancel.lua does not know its token. They
        only ask Redis again, and deliver.lua decides whether each is cancelled."""
        jobs, self._records_with_a_cancel = set(map(hash, self._records_with_a_cancel)), set()
        return [w for w in self.waiters.waiting.values() if w.job_hash in jobs] if jobs else []

    def _ask_again(self, token: str) -> None:
        """The timer of a waiter that waits for a rate or for ``min_interval``. It makes the waiter
        due, unless that has stopped waiting. Other timers are in ``Deadlines``."""
        with self.waiters.mutex:
            if waiter := self.waiters.waiting.get(token):
                self._due.add(waiter)
        self._ask_due()

    def _is_fetching(self) -> bool:
        """Whether this worker has been taking messages from its queues since the last call: it has
        started a job since then, or it has a free pool slot. The ticket renewer's thread asks this,
        without the mutex. While it is false, this worker's renewals let no placeholder time out,
        since that message may simply be unfetched."""
        before, self._accepted_count = self._accepted_count, self._celery.accepted_count()
        return self._accepted_count != before or self._celery.free_slots() > 0

    # Asking Redis

    def _is_redis_down(self) -> bool:
        """Whether the last renewal of tickets has failed, or the loop's store has no connection or
        still has writes queued. It is about the locks' Redis, and sends nothing."""
        return self._renewer.redis_down or not self._store.is_ready()

    def _ask_due(self, is_timer: bool = False) -> None:
        """Lets the due waiters ask Redis for one slice of time, and then starts what is ready.
        While the timer for the next slice is set, only that timer may begin one."""
        with self.waiters.mutex:
            if is_timer or not self._has_timer:
                self._has_timer, until = False, monotonic() + _SLICE
                while self._due and monotonic() < until and not self._is_redis_down():
                    self._ask_next()
                self._is_resuming_after_outage &= bool(self._due)
                # Waiters that leave a line make Redis wake the next ones at once. The timer keeps
                # those from starting another slice before Celery has had the loop.
                self._plan_slice(even_if_none_due=self._backlog.flush(is_last=not self._due))
        self.ready.submit()

    def _ask_next(self) -> None:
        """Takes the due waiter with the lowest ticket number, and gets its verdict. One that has
        stopped waiting since it became due is skipped."""
        token, woken_at = self._due.pop()
        if waiter := self.waiters.waiting.get(token):
            threads.log_errors(partial(self._advance, waiter, woken_at))

    def _catch_up(self) -> None:
        """Lets two due waiters ask Redis, outside any slice. ``admit`` calls this for each new
        waiter after an outage, since that one is due behind those that the outage held up. On a
        busy worker, the slices alone could fall behind the arrivals for so long that a "wait" job
        lost its turn."""
        for _ in range(2):
            if self._due and not self._is_redis_down():
                self._ask_next()
        self._is_resuming_after_outage = bool(self._due)
        self._backlog.flush(is_last=not self._due)

    def _plan_slice(self, even_if_none_due: bool = False) -> None:
        """Sets the one timer for ``_ask_due``, if waiters are due. While Redis is down, that timer
        only polls for its return. ``even_if_none_due`` is for after a backlog was given back: the
        timer then keeps the wake-ups that this causes from starting a slice at once."""
        if (even_if_none_due or self._due) and not self._has_timer:
            self._has_timer = True
            pause = _CHECK_REDIS_EVERY if self._is_redis_down() else _SLICE
            self.loop.after(pause, partial(self._ask_due, is_timer=True))

    def _advance(
        self, waiter: Waiter, woken_at: str | None = None, is_new: bool = False
    ) -> Verdict | None:
        """Gets a verdict for a waiter and acts on it. After ``Wait`` it stays in line, and after
        ``Joined`` or ``Copy`` it is acknowledged. Any other verdict makes it ready, even
        ``Cancelled`` or ``TimedOut``, because the pool ends those. It may instead be given back, in
        a backlog or for lack of a body.

        ``woken_at`` is the record that its wake-up named. It returns None, without asking, for a
        waiter that is about to be given back: by ``Backlog.flush``, or by ``close`` at a shutdown.
        Once it has let go of the mutex, the caller must call ``ready.submit``.
        """
        if self._celery.is_stopping() or self._backlog.take_without_asking(waiter, woken_at):
            return None
        holder, message = waiter.holder_and_message()
        request, waited_at = waiter.request, waiter.awaited
        may_be_a_copy = request and request.may_be_a_copy
        verdict: Verdict
        is_reserved = not may_be_a_copy and _wake_up_is_enough(holder, message, waited_at, woken_at)
        if is_reserved:
            verdict = Reserved()
        elif not may_be_a_copy and is_new and self._is_resuming_after_outage:
            verdict = Wait(cause="outage")  # It asks later, behind those that the outage held up.
        else:
            verdict = self._ask(waiter, holder, message)
        self.waiters.note_verdict(waiter, holder, message, verdict)
        # Redis may have given the message a run, a rank or a ticket number. A wake-up gives none.
        if request and not is_reserved and (delivery := waiter.delivery):
            request.write_header(delivery.header_now())
            request.may_be_a_copy &= not _rules_out_a_copy(verdict)

        if isinstance(verdict, Wait):
            self._plan_next_ask(waiter, verdict)
        elif request and isinstance(verdict, (Joined, Copy)):
            _acknowledge_without_running(request, verdict)
        elif is_new or not self._backlog.take(waiter, waited_at, len(self._due)):
            # With a verdict other than ``Reserved`` the message needs no locks, but it does need
            # its request to end. So if its body was dropped, it is given back at once.
            is_ready = request or isinstance(verdict, Reserved)
            self.mover.move(Phase.READY if is_ready else Phase.GIVEN_BACK, waiter)
        return verdict

    def _ask(self, waiter: Waiter, holder: Holder, message: Message) -> Verdict:
        """Asks Redis to reserve the waiter's permits, or else to give it a ticket. A reserved
        permit is not yet a lock: the pool asks again, and may still be told to wait. An outage or a
        bad key is not raised, but returned as a ``Wait`` with that cause."""
        if self._is_redis_down():
            return Wait(cause="outage")
        try:
            if delivery := waiter.delivery:
                return delivery.ask(ticket_ttl=self._ticket_ttl, reserve=True)
            return self._store.deliver(holder, message, ticket_ttl=self._ticket_ttl, reserve=True)
        except BadKey:
            return Wait(cause="bad key")
        except Unavailable:
            return Wait(cause="outage")

    def _plan_next_ask(self, waiter: Waiter, verdict: Wait) -> None:
        """Sets when a waiter asks again without a wake-up. None comes at the end of a rate's
        interval, a timed pause, a retry's backoff or its ``lock_wait``, so the verdict's ``lasts``
        has that time. After an outage the waiter stays due, and asks as soon as Redis is back."""
        seconds = math.inf
        if verdict.cause == "backoff":
            seconds = min(verdict.lasts / 1000, _ASK_IN_BACKOFF)
        elif verdict.cause == "rate" and verdict.lasts:
            # ``Deadlines`` is read only at each tick, which would cap the rate. So this wait has a
            # timer of Celery's loop.
            self.loop.after(verdict.lasts / 1000, partial(self._ask_again, waiter.token))
        elif verdict.lasts and verdict.cause in (None, "paused", "copy", "order", "closing"):
            seconds = verdict.lasts / 1000
        elif verdict.cause == "bad key":
            seconds = _ASK_AFTER_BAD_KEY
        self.deadlines.ask_again_in(waiter, seconds)
        if verdict.cause == "outage":
            self._is_resuming_after_outage = True
            self._due.add(waiter)
        elif verdict.cause == "paused" and waiter.awaited:
            self._backlog.note_pause(waiter.awaited)

    # Leaving many lines at once

    def close(self) -> list[Any]:
        """Takes every waiter that has no pool slot out of its line. Redis keeps their ticket
        numbers. It also ends the renewals, the ticks and the subscription. It is called at a
        shutdown, and when the connection to the broker is lost.

        Their messages stay held, and may be requeued only once the worker has stopped fetching, or
        it would get them again. This returns them in line order, in which ``_stop_early`` in
        step.py gives them back. ``stop`` ignores the list: there ``Broker.stop`` gives back all
        held messages in the order of their arrival, and only the ticket numbers keep the line's
        order.
        """
        with self.waiters.mutex:
            self._renewer.stop()
            records, leaving = self._renewer.records(), self._unstarted()
            self.mover.move(Phase.GIVEN_BACK, *leaving, requeue="later")
            # This runs renew_tickets.lua with a TTL of 0, so whatever is left under this worker's
            # name lapses at once. That includes the permits reserved for jobs already in the pool,
            # which are not given back. Locks that have been granted are not touched.
            self._store.leave_lines(self.waiters.process_name, records)
        self.loop.close()
        return [waiter.message for waiter in leaving]

    def leave_waiters_to_idle_workers(self) -> None:
        """For the solo pool, while a long job blocks the loop and no waiter here can take its turn.
        Gives back all waiters of each queue that has an idle worker. Only if there is such a queue
        does it stop fetching, which ``SoloPoolThread`` resumes when the job ends."""
        with self.waiters.mutex, suppress(Unavailable):
            self.ready.announce_free_slots()
            queues = {waiter.message.singleton_queue for waiter in self._unstarted_and_held()}
            if with_idle_workers := set(filter(self._idle_workers.count, queues)):
                self._broker.pause()
                self._give_back_waiters_of(with_idle_workers)

    def _give_back_waiters_of(self, queues: set[str]) -> None:
        """Gives back the held waiters that came from these queues and have no pool slot, also ready
        ones. They keep their ticket numbers. It is for a queue that this worker no longer consumes,
        and for one that has an idle worker during a long solo job."""
        leaving = [
            waiter
            for waiter in self._unstarted_and_held()
            if waiter.message.singleton_queue in queues
        ]
        self.mover.move(Phase.GIVEN_BACK, *leaving)

    def _unstarted(self) -> list[Waiter]:
        """The waiters that have no pool slot, in the order in which they would get one: those in
        the queue in front of a prefork pool, the ready ones, and then those in line."""
        return [*self.ready.without_slot(), *self.waiters.waiting_in_order()]

    def _unstarted_and_held(self) -> list[Waiter]:
        """Those of ``_unstarted`` that the broker can deliver again. A Redis broadcast is not
        one."""
        return [waiter for waiter in self._unstarted() if self._broker.has(waiter.message)]


def _wake_up_is_enough(
    holder: Holder, message: Message, waited_at: str | None, woken_at: str | None
) -> bool:
    """Whether a waiter can go to the pool on its wake-up alone, which saves a round trip.

    A wake-up says that one permit is reserved. That is enough if it is in the waiter's last record,
    and the waiter has at most its job's and one more: the job's own is nearly always free, and the
    pool asks for every permit again in any case. It is not enough where a rate applies, as the
    wake-up may only tell it to set a timer, nor under "latest" or "restart", as it may have been
    replaced.
    """
    return (
        len(holder.permit_specs) <= 2
        and woken_at == waited_at == holder.records[-1]
        and not holder.has_rates()
        and not message.rank
    )


def _rules_out_a_copy(verdict: Verdict) -> bool:
    """Whether Redis has said that no other delivery of the message runs or has run. From then on, a
    revoke or an expiry applies to the request: see its ``may_be_a_copy``."""
    if isinstance(verdict, Wait):
        return verdict.cause in (None, "closing", "backoff", "rate", "paused", "order")
    return not isinstance(verdict, Copy)


def _acknowledge_without_running(request: SingletonRequest, verdict: Joined | Copy) -> None:
    """Logs and acknowledges a message that has joined another run, or is a copy. That takes no pool
    slot, and stores no state: ``Waiter.note_verdict`` has already had a joined one shown as
    revoked."""
    if isinstance(verdict, Joined):
        report.merged(request.task, request.id, verdict.id)
    elif not was_moved(request.message):  # A copy that this library has caused is not logged.
        report.dropped_copy(request.task, request.id)
    request.acknowledge()
