"""The Lua scripts on a real server, against a model of who may hold what, and what may run.

Hypothesis plays callers, workers and the broker in any order, and repeats any request as a client
does after a lost reply. The one change to the scripts is that they read the time from a key, so
leases lapse without a sleep and every run of this test is the same.
"""

import itertools
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from celery_singleton_lock import Lock
from celery_singleton_lock.store import Message, Restorable
from celery_singleton_lock.store.keys import owner_of
from tests.support.leaks import library_keys
from tests.support.stage import LEASE, Delivery, kind

INTERVAL, MAX_WAIT, MOST_TRIES = 20.5, 12.5, 3

PERMITS = """
local permits = {}
for _, key in ipairs(redis.call('KEYS', '{*}:1:[lj]o[cb]*')) do
  permits[key] = redis.call('HGETALL', key)
end
return cjson.encode(permits)
"""


class Call(NamedTuple):
    #: Its policy, which also names its job. "paced" is "join" with a ``min_interval``.
    job: str
    locks: list
    acks_late: bool
    watched: bool
    delay: int
    #: Otherwise it is sent as by ``send_task``, or in an outage.
    claims: bool


READ_A, READ_B = Lock("a", shared=True), Lock("b", shared=True)
lock_lists = st.sampled_from(
    [
        [],
        ["a"],
        ["b"],
        ["a", "b"],
        [READ_A],
        ["a", READ_B],  # These two line up in opposite orders.
        ["b", READ_A],
        [Lock("a", 2)],
        [Lock("a", 2), Lock("b", 3)],
        [Lock("a", 3), Lock("b", 2)],
        ["c", Lock("a", 2), READ_B],
        [],
    ]
)
picks, coins = st.integers(0, 11), st.booleans()
mostly = st.sampled_from([True, True, True, False])
jobs = st.sampled_from(["allow", "allow", "wait", "wait", "join", "paced", "rerun", "latest"])
calls = st.builds(Call, jobs, lock_lists, coins, mostly, st.sampled_from([0, 0, 0, 5]), mostly)


@dataclass(eq=False)
class Sent:
    """A message, from its call until the broker has no copy of it."""

    message: Message
    locks: list
    sent_at: float
    #: What its caller has to confirm.
    due: int = 0
    published: bool = False
    was_delivered: bool = False
    #: How often its body has started since Redis last forgot; and whether it has had an outcome.
    starts: int = 0
    over: bool = False
    #: Whether the broker delivers it again, unless a worker has it.
    unacknowledged: bool = True
    #: Whether Redis has heard of that outcome, and still knows it.
    known_over: bool = False
    #: The runs that it has started. Without a claim, it is placed anew at each delivery.
    run_names: set = field(default_factory=set)
    #: Whether a call has been given its id.
    joined: bool = False
    #: Under "wait": whether no later call may start before it is over.
    has_turn: bool = False


@dataclass(eq=False)
class Attempt(Delivery):
    sent: Sent | None = None
    #: From which name on, and until when, its ticket or reservation surely counts.
    counts_from: str = ""
    counts_until: float = 0
    #: Until when it holds its locks, and in which epoch Redis last heard of that.
    holds_until: float = 0
    epoch: str = ""
    sealed: bool = False
    retried: bool = False

    @property
    def records(self):
        return set(self.holder.records)

    @property
    def runs(self):
        return kind(self.verdict) == "granted"

    @property
    def awaited(self):
        lock = getattr(self.verdict, "lock", 0)
        return self.holder.records[lock - 1] if lock else None


def pick(items, index):
    return items[index % len(items)]


class Scripts(RuleBasedStateMachine):
    def __init__(self, stage, seen):
        super().__init__()
        stage.reset()
        self.stage, self.store, self.seen = stage, stage.store, seen
        self.fence = self.grace_until = self.travels_until = 0
        self.waiters = [self.new_waiter(), self.new_waiter()]
        self.sent: list[Sent] = []
        self.attempts: list[Attempt] = []  # Those in a live worker.
        self.dead: list[Attempt] = []
        self.ended: list[tuple[Attempt, str]] = []
        #: The runs that more than one call has been placed in.
        self.merged: set[str] = set()
        #: The jobs that may keep a claim, a ticket or a reservation that nobody comes for.
        self.lingering: set[str] = set()

    # The model

    @property
    def now(self):
        return self.stage.now

    def new_waiter(self):
        return f"worker-{next(self.stage.names)}/1/a"

    def holders(self, record=None):
        everyone = (*self.attempts, *self.dead)
        return [a for a in everyone if a.holds_until > self.now and record in (None, *a.records)]

    def limits(self, record):
        holders = (each.holder for each in self.holders(record))
        return [holder.permit_specs[holder.records.index(record)].limit for holder in holders]

    def has_room(self, holder):
        return all(
            len(limits := self.limits(record)) < min([*limits, need.limit])
            for record, need in zip(holder.records, holder.permit_specs, strict=True)
        )

    def undelivered(self):
        busy = {attempt.sent for attempt in self.attempts}
        return [sent for sent in self.sent if sent.unacknowledged and sent not in busy]

    def waiting(self):
        return [attempt for attempt in self.attempts if not attempt.runs]

    def running(self):
        return [attempt for attempt in self.attempts if attempt.runs]

    def same_job(self, message):
        return [sent for sent in self.sent if sent.message.record == message.record]

    def with_id(self, message, task_id):
        """A message and its retries."""
        found = [sent for sent in self.same_job(message) if sent.message.id == task_id]
        assert found
        return found

    def ahead_of(self, sent):
        return [other for other in self.sent[: self.sent.index(sent)] if other.has_turn]

    def permits(self):
        """Each permit that has not lapsed, by record and token."""
        found = {}
        for key, flat in dict(json.loads(self.stage.client.eval(PERMITS, 0))).items():
            fields = dict(zip(flat[::2], map(json.loads, flat[1::2]), strict=True))
            state, permits = fields.pop("state"), fields.values()
            assert (state.get("taken") or {}) == Counter(str(permit["limit"]) for permit in permits)
            assert state.get("kept", 0) == sum("kept" in permit for permit in permits)
            assert state.get("reserved", 0) == sum(not {"kept", "fence"} & set(s) for s in permits)
            for token, permit in fields.items():
                if permit["ends"] > self.now * 1000:
                    found[key.removeprefix(self.store.settings.prefix), token] = permit
        return found

    # Callers

    @initialize(crowd=st.lists(st.tuples(calls, picks), min_size=2, max_size=5), main=jobs)
    def begin_with_a_crowd(self, crowd, main):
        """Half of all calls are for the ``main`` job, so that they meet."""
        self.main = main
        for call, worker in crowd:
            self.arrive(call, is_main=worker < 6, worker=worker, reserve=False, twice=False)

    @rule(call=calls, is_main=coins, needs_own_id=coins, confirmed=coins, twice=coins)
    def call(self, call, is_main, needs_own_id, confirmed, twice):
        job = self.main if is_main else call.job
        message = self.stage.message("join" if job == "paced" else job, max_wait=MAX_WAIT)
        message.identity = message.identity and job
        message.stores_result, message.requires = call.watched, "value" if call.watched else None
        message.needs_own_id, message.delay, message.acks_late = (
            needs_own_id,
            call.delay,
            call.acks_late,
        )
        message.min_interval = INTERVAL if job == "paced" else 0
        self.send(Sent(message, call.locks, self.now), call.claims, confirmed, twice)

    def send(self, sent, claims, confirmed, twice):
        message = sent.message
        if claims and message.policy.merges:
            verdicts = [self.store.claim(message) for _ in range(1 + twice)]
            verdict = verdicts[-1]
            assert len({each.run_name == message.call for each in verdicts}) == 1
            if not message.is_retry:
                self.merged |= {each.run_name for each in verdicts} - {message.call}
            if kind(verdict) == "joined":
                assert not message.needs_own_id
                self.check_join(message, verdict.id)
                return
            message.assign_run(verdict.run_name, verdict.rank)
            sent.due = verdict.due
        elif claims and message.policy.keeps_order and not message.delay:
            assert len({self.store.draw_ticket(message) for _ in range(1 + twice)}) == 1
            sent.has_turn = True
        self.sent.append(sent)
        if confirmed and sent.due:
            self.confirm(0, twice)

    def check_join(self, message, task_id):
        self.seen["a call joined"] += 1
        originals = self.with_id(message, task_id)
        running = [each for each in self.holders() if each.sent in originals and not each.sealed]
        assert any(each.published for each in originals)
        assert not (message.policy.name == "rerun" and running and len(originals) == 1)
        if not message.min_interval:
            assert not all(each.over for each in originals)
            originals[-1].joined = True

    @precondition(lambda self: any(sent.due for sent in self.sent))
    @rule(which=picks, twice=coins)
    def confirm(self, which, twice):
        """At any time: a worker can be quicker than the caller."""
        sent = pick([sent for sent in self.sent if sent.due][::-1], which)
        sent.published = True
        for _ in range(1 + twice):
            self.stage.confirm(sent.message, sent.due)
        sent.due = 0

    @precondition(lambda self: any(not sent.published for sent in self.sent))
    @rule(which=picks, twice=coins)
    def fail_to_publish(self, which, twice):
        sent = pick([sent for sent in self.sent if not sent.published], which)
        self.sent.remove(sent)
        self.lingering.add(sent.message.record)
        for _ in range(1 + twice):
            self.store.finish(None, sent.message, "withdrawn")

    # The broker

    @rule(call=calls, is_main=coins, worker=picks, reserve=coins, twice=coins)
    def arrive(self, call, is_main, worker, reserve, twice):
        self.call(
            call._replace(delay=0), is_main, needs_own_id=True, confirmed=not twice, twice=False
        )
        self.receive(self.sent[-1], worker, reserve, twice)

    @precondition(undelivered)
    @rule(which=picks, worker=picks, reserve=coins, twice=coins)
    def deliver(self, which, worker, reserve, twice):
        sent = pick(self.undelivered(), which)
        if (early := sent.sent_at + sent.message.delay - self.now) > 0:
            self.pass_time(int(early + 1))
        self.receive(sent, worker, reserve, twice)

    @precondition(lambda self: self.attempts)
    @rule(which=picks, worker=picks, reserve=coins, twice=coins)
    def deliver_a_copy(self, which, worker, reserve, twice):
        sent = pick([sent for sent in self.sent if sent.was_delivered], which)
        self.receive(sent, worker, reserve, twice)

    def receive(self, sent, worker, reserve, twice=False):
        how = {"is_redelivered": sent.was_delivered, "needs_own_id": bool(sent.message.requires)}
        how["waiter"] = pick(self.waiters, worker)
        delivery = self.stage.receive(sent.message, *sent.locks, **how)
        sent.published = sent.was_delivered = True
        sent.unacknowledged |= not sent.known_over
        self.attempts.append(Attempt(delivery.holder, delivery.message, sent=sent))
        self.ask(self.attempts[-1], reserve, twice)

    # Workers

    @precondition(waiting)
    @rule(which=picks, reserve=coins, twice=coins)
    def ask_again(self, which, reserve, twice):
        self.ask(pick(self.waiting(), which), reserve, twice)

    def ask(self, attempt, reserve=False, twice=False):
        sent, message = attempt.sent, attempt.message
        others = [other for other in (*self.waiting(), *self.dead) if other is not attempt]
        has_company = any(s.unacknowledged for s in self.same_job(message) if s is not sent)
        has_rivals = (
            any(other.records & attempt.records for other in others)
            or self.now < self.travels_until
            or (message.policy.keeps_order and (attempt.awaited or has_company))
        )
        is_open = self.has_room(attempt.holder) and self.now > self.grace_until
        promised = kind(attempt.verdict) == "reserved" and attempt.counts_until > self.now

        for _ in range(1 + twice):
            # Nothing is placed in a message whose reply was lost.
            attempt.message = replace(message)
            said = self.stage.ask(attempt, reserve=reserve)
        message, verdict = attempt.message, attempt.verdict
        if attempt.counts_until < self.now or not attempt.awaited:
            attempt.counts_from = f"token-{next(self.stage.names)}"
        attempt.counts_until = self.now + LEASE
        if sent.message.run_name is None and (
            run_name := getattr(verdict, "run_name", None) or message.run_name
        ):
            self.merged.update({run_name} - {message.call})
        self.seen.update([said, getattr(verdict, "cause", None)])
        self.seen["kept a permit"] += getattr(verdict, "keeps", False)

        assert said == "copy" or not sent.known_over
        if said == "wait" and verdict.cause != "backoff":
            assert not is_open or has_rivals, "it waits for nothing"
            assert not promised, "its reservation was not honoured"
        elif said in ("granted", "reserved"):
            assert is_open
            if said == "granted":
                self.start(attempt)
        elif said != "wait":
            self.check_that_it_need_not_run(attempt)
            if reserve and said in ("joined", "copy"):  # The main process only acknowledges these.
                self.attempts.remove(attempt)
                sent.over, sent.has_turn, sent.unacknowledged = True, False, False
            else:
                self.end(attempt, "discarded")

    def start(self, attempt):
        sent, message, granted = attempt.sent, attempt.message, attempt.verdict
        assert int(granted.fence) > self.fence
        sent.run_names.add(message.run_name)
        if sent.starts:
            self.seen["ran again"] += 1
            may_be_joined = sent.run_names & self.merged or (message.run_name and self.grace_until)
            assert message.acks_late or (may_be_joined and not message.policy.replaces)
            assert sent.starts < MOST_TRIES
        if sent.has_turn:
            self.seen["took its turn"] += 1
            assert not self.ahead_of(sent), "it has passed an earlier call"
        self.fence, sent.starts = int(granted.fence), sent.starts + 1
        attempt.holds_until, attempt.epoch = self.now + LEASE, granted.epoch

    def check_that_it_need_not_run(self, attempt):
        sent, message, verdict = attempt.sent, attempt.message, attempt.verdict
        if kind(verdict) == "follow":
            assert any(s.over and s.was_delivered for s in self.with_id(message, verdict.id))
        elif kind(verdict) == "joined":
            assert not message.requires
            self.with_id(message, verdict.id)
        elif kind(verdict) == "replaced":
            ranks = [
                s.message.rank for s in self.same_job(message) if s.published and s is not sent
            ]
            assert any(rank is None or rank > message.rank for rank in ranks)
        elif kind(verdict) == "copy":
            assert sent.over or (sent.starts and not message.requires)  # It has just been dropped.
        else:
            assert verdict.tries == sent.starts or self.grace_until
            assert verdict.tries == MOST_TRIES or not (message.acks_late or self.is_owed(sent))

    def is_owed(self, sent):
        """A call has joined it, and no other message has had a part in that run."""
        same_run = [other for other in self.sent if other.message.run_name == sent.message.run_name]
        return sent.joined and same_run == [sent]

    @rule(worker=picks, twice=coins)
    def heartbeat(self, worker, twice):
        self.renew_tickets(worker, twice)

    def renew_tickets(self, worker, twice=False):
        """Returns the attempts that a worker would now have ask again."""
        waiter = pick(self.waiters, worker)
        mine = [attempt for attempt in self.waiting() if attempt.holder.waiter == waiter]
        awaited = {attempt.awaited for attempt in mine}
        records = {r: r in awaited for r in sorted({r for a in mine for r in a.records})}
        for _ in range(1 + twice):
            standing = self.store.renew_tickets(waiter, records, LEASE)
        for attempt in mine:
            if attempt.counts_until > self.now:
                attempt.counts_until = self.now + LEASE
        called = {token for token, _, is_kept in standing.reserved if not is_kept}
        return [a for a in mine if a.holder.token in called or a.awaited in standing.absent]

    @precondition(running)
    @rule(which=picks, own=coins, twice=coins)
    def renew(self, which, own, twice):
        """By the holder itself, or by its parent, which can restore nothing."""
        attempt = pick(self.running(), which)
        alive, message = attempt.holds_until > self.now, attempt.message
        run = {"call": message.call, "gen": message.run_name, "stored": message.stores_result}
        facts = Restorable(
            attempt.epoch, int(attempt.verdict.fence), 0, run | {"sealed": attempt.sealed}
        )
        restores = own and (alive or attempt.epoch == self.store.server.epoch_id)
        for _ in range(1 + twice):
            epoch, lost, failed = self.store.renew([(attempt.holder, facts if restores else None)])

        kept = alive and (own or attempt.epoch == epoch)
        assert (lost, failed) == (set() if kept else {attempt.holder.token}, set())
        self.seen["restored" if kept and attempt.epoch != epoch else f"renewed: {kept}"] += 1
        if kept:
            attempt.holds_until, attempt.epoch = self.now + LEASE, epoch

    @precondition(running)
    @rule(which=picks, twice=coins)
    def mark_closing(self, which, twice):
        attempt = pick(self.running(), which)
        if attempt.message.policy.merges and not attempt.retried:
            attempt.sealed = True
            for _ in range(1 + twice):
                self.store.mark_closing(attempt.holder, attempt.message.min_interval)

    @precondition(running)
    @rule(which=picks, delay=st.sampled_from([0, 5]), ends=mostly, twice=coins)
    def retry(self, which, delay, ends, twice):
        attempt = pick(self.running(), which)
        if not (attempt.sealed or attempt.retried):
            attempt.sealed = attempt.retried = True
            retry = self.stage.retry_of(attempt.message, delay=delay, is_redelivered=False)
            sent = Sent(retry, attempt.sent.locks, self.now, published=True)
            self.send(sent, claims=True, confirmed=True, twice=twice)
            if ends:
                self.end(attempt, "discarded", twice)
            for waiter in self.waiting():  # Its followers are woken.
                if ends and waiter.message.run_name == retry.run_name:
                    self.ask(waiter)

    @precondition(running)
    @rule(which=picks, outcome=st.sampled_from(["succeeded", "died", "failed"]), twice=coins)
    def finish(self, which, outcome, twice):
        attempt = pick(self.running(), which)
        self.end(attempt, "discarded" if attempt.retried and outcome != "died" else outcome, twice)

    @precondition(waiting)
    @rule(which=picks, twice=coins)
    def give_back(self, which, twice):
        attempt = pick(self.waiting(), which)
        for _ in range(1 + twice):
            self.stage.give_back(attempt)
        self.attempts.remove(attempt)
        self.travels_until = self.now + 3
        if attempt.sent.over:
            self.lingering.add(attempt.message.record)

    @precondition(waiting)
    @rule(which=picks, twice=coins)
    def revoke(self, which, twice):
        attempt = pick(self.waiting(), which)
        self.store.revoke([attempt.message.id])
        self.lingering.add(attempt.message.record)
        self.end(attempt, "discarded", twice)

    def end(self, attempt, outcome, twice=False):
        for _ in range(1 + twice):
            self.stage.finish(attempt, outcome)
        self.attempts.remove(attempt)
        self.ended.append((attempt, outcome))
        if outcome != "died":
            attempt.sent.over = attempt.sent.known_over = True
            attempt.sent.has_turn = attempt.sent.unacknowledged = False

    @precondition(lambda self: self.ended)
    @rule(which=picks)
    def repeat_an_old_finish_and_renewal(self, which):
        attempt, outcome = pick(self.ended[::-1], which)
        self.stage.finish(attempt, outcome)
        facts = Restorable(self.store.server.epoch_id, self.fence, 0)
        assert self.store.renew([(attempt.holder, facts)])[1] == {attempt.holder.token}

    # Faults

    @rule(seconds=st.sampled_from([4, 7, 11]))
    def pass_time(self, seconds):
        self.stage.wait(seconds)
        self.let_absent_messages_be_passed()

    @precondition(
        lambda self: self.attempts and not any(a.counts_until > self.now for a in self.dead)
    )
    @rule(worker=st.sampled_from([0, 1]))
    def kill_a_worker(self, worker):
        self.dead += [a for a in self.attempts if a.holder.waiter == self.waiters[worker]]
        self.attempts = [attempt for attempt in self.attempts if attempt not in self.dead]
        self.waiters[worker] = self.new_waiter()
        self.lingering |= {
            a.message.record for a in self.dead if a.message.policy.keeps_order or not a.runs
        }

    @precondition(lambda self: self.ended and not self.grace_until)
    @rule(noticed=coins)
    def forget_everything(self, noticed):
        self.stage.wait(0.125)
        self.stage.flush()
        self.grace_until = self.now + LEASE
        for attempt in self.waiting():
            attempt.counts_until = 0
        for sent in self.sent:
            sent.starts, sent.known_over, sent.has_turn = 0, False, False
            sent.unacknowledged |= any(each.sent is sent for each in self.attempts)
            sent.joined &= any(each.sent is sent for each in self.holders())
        for which in range(len(self.running()) if noticed else 0):
            self.renew(which, own=True, twice=False)

    # What must hold

    @invariant()
    def let_absent_messages_be_passed(self):
        """Under "wait", a message that no worker answers for is sure of its turn for one lease."""
        present = {a.sent for a in self.waiting() if a.counts_until > self.now}
        present |= {attempt.sent for attempt in self.holders()}
        for sent in self.sent:
            sent.has_turn &= sent in present or self.now < sent.sent_at + LEASE

    @invariant()
    def no_limit_is_exceeded(self):
        for record in {record for holder in self.holders() for record in holder.records}:
            assert len(self.limits(record)) <= min(self.limits(record))

    @invariant()
    def permits_are_as_the_model_says(self):
        permits = self.permits()
        # A lease ends only by its owner's release, or by lapsing.
        leases = {place for place, permit in permits.items() if "fence" in permit}
        known = (each for each in self.holders() if each.epoch == self.store.server.epoch_id)
        assert leases == {(record, h.holder.token) for h in known for record in h.records}

        # Among jobs with one lock, nobody passes an older ticket.
        plain = [a for a in self.attempts if len(a.records) == 2 and not a.message.identity]
        for first, second in itertools.permutations(plain, 2):
            if (
                first.counts_until > self.now
                and first.counts_from < second.holder.token
                and not second.message.is_redelivered
                and (first.awaited, second.holder.token) in permits
                and int(first.holder.ticket) < int(second.holder.ticket or 2**60)
            ):
                assert (first.awaited, first.holder.token) in permits

    def teardown(self):
        if sys.exc_info()[0] is None:
            self.drive_everyone_on()
            assert all(sent.over for sent in self.sent)
            left = {owner_of(key.split(":1:")[1]) for key in library_keys(self.stage.client)}
            assert left <= self.lingering
            self.stage.wait(4 * 3600)
            assert self.stage.client.keys("{*") == [self.store.server.epoch_key.decode()]

    def drive_everyone_on(self):
        """With the clock stopped and every wake-up lost, a waiter asks only when a worker would."""
        if self.dead or self.now < max(self.grace_until, self.travels_until):
            for _ in range(3):
                self.pass_time(4)
                self.renew_tickets(0)
                self.renew_tickets(1)
        while self.undelivered():
            self.deliver(0, len(self.attempts), reserve=True, twice=False)
        for _ in range(4 * len(self.attempts) + 1):
            for attempt in self.running():
                self.end(attempt, "discarded" if attempt.retried else "succeeded")
            called = self.renew_tickets(0) + self.renew_tickets(1)
            for attempt in self.waiting():
                lapsed = attempt.counts_until < self.now
                if lapsed or attempt in called or not attempt.awaited:
                    self.ask(attempt)
            self.no_limit_is_exceeded()
            if not self.attempts:
                return
        stuck = [f"{a.holder.token} waits for {a.awaited}: {a.verdict}" for a in self.attempts]
        pytest.fail("\n".join(["deadlock:", *stuck, f"permits: {sorted(self.permits())}"]))


@pytest.mark.usefixtures("same_examples")
@pytest.mark.leaves_keys  # Each example makes this check itself.
def test_the_scripts_keep_their_promises_in_any_order_of_events(stage):
    seen = Counter()

    run_state_machine_as_test(
        lambda: Scripts(stage, seen),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=int(os.environ.get("MODEL_EXAMPLES", "120")),
            stateful_step_count=40,
            suppress_health_check=list(HealthCheck),
        ),
    )

    verdicts = {"granted", "reserved", "wait", "joined", "follow", "copy", "replaced", "lost"}
    cases = {"a call joined", "kept a permit", "took its turn", "ran again", "backoff", "restored"}
    assert verdicts | cases | {"renewed: True", "renewed: False"} <= set(+seen)
