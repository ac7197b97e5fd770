"""The Lua scripts on a real server, against a model of who may hold what.

Hypothesis plays callers, workers and holders in any order, and repeats any request as a client
does after a lost reply. The one change to the scripts is that they read the time from a key, so
leases lapse without a sleep and every run of this test is the same.
"""

import itertools
import json
import logging
import os
import sys
from collections import Counter
from dataclasses import dataclass, field, replace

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
from celery_singleton_lock.config import locks
from celery_singleton_lock.config.settings import Settings
from celery_singleton_lock.merging.envelope import Envelope
from celery_singleton_lock.store import Bid, Call, Restorable, Store, Verdict
from tests.support.clock import START, set_clock, use_the_tests_clock
from tests.support.leaks import library_keys

#: Time passes in whole seconds, so no step lands on a deadline.
TTL = 10.5

SEATS = """
local seats = {}
for _, key in ipairs(redis.call('KEYS', '{*}:1:[lj]o[cb]*')) do
  seats[key] = redis.call('HGETALL', key)
end
return cjson.encode(seats)
"""

READ_A, READ_B = Lock("a", shared=True), Lock("b", shared=True)
lock_lists = st.sampled_from(
    [
        ["a"],
        ["b"],
        ["a", "b"],
        [READ_A],
        ["a", READ_B],  # these two line up in opposite orders
        ["b", READ_A],
        [Lock("a", 2)],
        [Lock("a", 2), Lock("b", 3)],
        [Lock("a", 3), Lock("b", 2)],
        ["c", Lock("a", 2), READ_B],
        [],
    ]
)
policies = st.sampled_from(["allow", "allow", "allow", "wait", "join", "rerun", "latest"])
picks, coins = st.integers(0, 11), st.booleans()


@dataclass(eq=False)
class Message:
    call: Call
    needs: list[locks.Need]
    due: int = 0
    published: bool = False
    #: Whether a run of it has started, and whether it has had an outcome.
    started: bool = False
    over: bool = False

    @property
    def id(self):
        return self.call.envelope.id


@dataclass(eq=False)
class Delivery:
    message: Message
    bid: Bid
    verdict: Verdict | None = None
    #: From which name on, and until when, its ticket or reservation surely counts.
    counts_from: str = ""
    counts_until: float = 0
    #: Until when it holds its locks, and in which epoch Redis last heard of that.
    holds_until: float = 0
    epoch: str = ""
    records: set[str] = field(init=False)

    def __post_init__(self):
        self.records = {need.record for need in self.bid.needs}

    @property
    def runs(self):
        return bool(self.verdict and self.verdict.kind == "run")

    @property
    def awaited(self):
        lock = self.verdict.lock if self.verdict else 0
        return self.bid.needs[lock - 1].record if lock else None


def pick(items, index):
    return items[index % len(items)]


class Scripts(RuleBasedStateMachine):
    def __init__(self, store, client, seen):
        super().__init__()
        self.store, self.client, self.seen = store, client, seen
        self.names = (f"{number:04}" for number in itertools.count())
        self.now, self.fence, self.grace_until = START, 0, 0
        self.waiters = [next(self.names), next(self.names)]
        self.messages: list[Message] = []
        self.deliveries: list[Delivery] = []  # in a live worker
        self.dead: list[Delivery] = []
        self.released: list[tuple[Delivery, str]] = []
        self.withdrawn: set[str] = set()
        store.server.epoch = b""
        self.empty_the_server()

    # The model

    def holders(self, record=None):
        everyone = (*self.deliveries, *self.dead)
        return [d for d in everyone if d.holds_until > self.now and record in (None, *d.records)]

    def limits(self, record):
        needs = (need for holder in self.holders(record) for need in holder.bid.needs)
        return [need.limit for need in needs if need.record == record]

    def has_room(self, bid):
        return all(
            len(limits := self.limits(need.record)) < min([*limits, need.limit])
            for need in bid.needs
        )

    def undelivered(self):
        busy = {delivery.message for delivery in self.deliveries}
        return [message for message in self.messages if not message.over and message not in busy]

    def waiting(self):
        return [delivery for delivery in self.deliveries if not delivery.runs]

    def running(self):
        return [delivery for delivery in self.deliveries if delivery.runs]

    def same_job(self, message):
        return {m.id: m for m in self.messages if m.call.record == message.call.record}

    # The server

    def empty_the_server(self):
        self.client.flushall()
        set_clock(self.client, self.now)
        self.store.link.greet()
        self.epoch = self.store.server.epoch.split()[0].decode()

    def seats(self):
        """Each seat that has not lapsed, by record and token."""
        found = {}
        for key, flat in dict(json.loads(self.client.eval(SEATS, 0))).items():
            fields = dict(zip(flat[::2], map(json.loads, flat[1::2]), strict=True))
            counted = fields.pop("state").get("taken") or {}
            assert counted == Counter(str(seat["limit"]) for seat in fields.values())
            for token, seat in fields.items():
                if seat["ends"] > self.now * 1000:
                    found[key.removeprefix(self.store.settings.prefix), token] = seat
        return found

    # Callers

    @initialize(jobs=st.lists(st.tuples(policies, lock_lists, picks), min_size=3, max_size=6))
    def begin_with_a_crowd(self, jobs):
        for policy, wanted, worker in jobs:
            self.arrive(policy, wanted, worker, reserve=False, twice=False)

    @rule(policy=policies, wanted=lock_lists, pinned=coins, twice=coins)
    def call(self, policy, wanted, pinned, twice):
        name = next(self.names)
        record = f"job:{policy}:{name if policy == 'allow' else 'same'}"
        envelope = Envelope(f"id-{name}", name, watched=True)
        call = Call(envelope, record, policy, TTL, stored=True, wants_result=True, pinned=pinned)
        message = Message(call, [locks.Need(record), *locks.needs(locks.declared(wanted))])
        if policy not in ("wait", "allow"):
            verdicts = [self.store.claim(call) for _ in range(1 + twice)]
            claim = verdicts[-1]
            assert (claim.kind, claim.id, claim.gen) == verdicts[0][:2] + verdicts[0][3:4]
            if claim.kind == "joined":
                self.seen["joined"] += 1
                original = self.same_job(message)[claim.id]
                assert original.published
                assert not original.over
                assert not pinned
                assert not (policy == "rerun" and original in [h.message for h in self.holders()])
                return
            envelope.gen, envelope.rank, message.due = claim.gen, claim.rank, claim.due
        self.messages.append(message)

    @rule(policy=st.sampled_from(["join", "rerun"]), wanted=lock_lists, confirmed=coins)
    def call_and_duplicate(self, policy, wanted, confirmed):
        self.call(policy, wanted, pinned=True, twice=False)
        if confirmed:
            self.confirm(0, twice=False)
        self.call(policy, wanted, pinned=False, twice=False)

    @precondition(lambda self: any(message.due for message in self.messages))
    @rule(which=picks, twice=coins)
    def confirm(self, which, twice):
        """At any time: a worker can be quicker than the caller."""
        message = pick([message for message in self.messages if message.due][::-1], which)
        message.published = True
        for _ in range(1 + twice):
            self.store.confirm(message.call, message.due)
        self.store.link.command("PING")  # nobody waits for a confirmation

    @precondition(lambda self: any(not message.published for message in self.messages))
    @rule(which=picks, twice=coins)
    def fail_to_publish(self, which, twice):
        message = pick([message for message in self.messages if not message.published], which)
        self.messages.remove(message)
        self.withdrawn.add(message.call.record)
        for _ in range(1 + twice):
            self.store.release(Bid(next(self.names), message.needs[:1], TTL, call=message.call))

    # Workers

    @rule(policy=policies, wanted=lock_lists, worker=picks, reserve=coins, twice=coins)
    def arrive(self, policy, wanted, worker, reserve, twice):
        self.call(policy, wanted, pinned=True, twice=False)
        self.deliver(-1, worker, reserve, twice)

    @precondition(undelivered)
    @rule(which=picks, worker=picks, reserve=coins, twice=coins)
    def deliver(self, which, worker, reserve, twice):
        message = pick(self.undelivered(), which)
        message.published = True
        call = replace(message.call, envelope=replace(message.call.envelope))
        bid = Bid(next(self.names), message.needs, TTL, task_id=message.id, call=call)
        bid.waiter = pick(self.waiters, worker)
        self.deliveries.append(Delivery(message, bid))
        self.acquire(self.deliveries[-1], reserve, twice)

    @precondition(waiting)
    @rule(which=picks, reserve=coins, twice=coins)
    def ask_again(self, which, reserve, twice):
        self.acquire(pick(self.waiting(), which), reserve, twice)

    def acquire(self, delivery, reserve=False, twice=False):
        bid, message, before = delivery.bid, delivery.message, delivery.verdict
        others = [d for d in (*self.waiting(), *self.dead) if d is not delivery]
        rivals = [other for other in others if other.records & delivery.records]
        is_open = self.has_room(bid) and self.now > self.grace_until
        promised = before and before.kind == "ready" and delivery.counts_until > self.now

        for _ in range(1 + twice):
            verdict = self.store.acquire(bid, patience=TTL, reserve=reserve)
        if delivery.counts_until < self.now:
            delivery.counts_from = next(self.names)
        delivery.verdict, delivery.counts_until = verdict, self.now + TTL
        self.seen[verdict.kind] += 1
        self.seen["kept a seat"] += verdict.keeps

        if verdict.kind == "wait":
            assert not is_open or rivals, "it waits for nothing"
            assert not promised, "its reservation was not honoured"
        elif verdict.kind in ("run", "ready"):
            assert is_open
            if verdict.kind == "run":
                assert int(verdict.fence) > self.fence
                self.fence, message.started = int(verdict.fence), True
                delivery.holds_until, delivery.epoch = self.now + TTL, verdict.epoch
        else:
            if verdict.kind == "follow":
                original = self.same_job(message)[verdict.id]
                assert (original.started, original.over) == (True, True)
            else:
                assert verdict.kind == "replaced"
                assert any(
                    m.published and m.id > message.id for m in self.same_job(message).values()
                )
            self.release(delivery, "merged")

    @rule(worker=picks, twice=coins)
    def heartbeat(self, worker, twice):
        self.tend(worker, twice)

    def tend(self, worker, twice=False):
        waiter = pick(self.waiters, worker)
        mine = [delivery for delivery in self.waiting() if delivery.bid.waiter == waiter]
        records = sorted({record for delivery in mine for record in delivery.records})
        for _ in range(1 + twice):
            lines = self.store.tend(waiter, records, TTL)
        for delivery in mine:
            if delivery.counts_until > self.now:
                delivery.counts_until = self.now + TTL
        return [
            d
            for d in mine
            if (d.bid.token, d.awaited) in lines.reserved or d.awaited in lines.absent
        ]

    @precondition(running)
    @rule(which=picks, own=coins, twice=coins)
    def renew(self, which, own, twice):
        """By the holder itself, or by its parent, which can restore nothing."""
        delivery = pick(self.running(), which)
        alive = delivery.holds_until > self.now
        facts = Restorable(delivery.epoch, int(delivery.verdict.fence), 0, sealed=False)
        restores = own and (alive or delivery.epoch == self.epoch)
        for _ in range(1 + twice):
            epoch, lost = self.store.renew([(delivery.bid, facts if restores else None)])

        kept = alive and (own or delivery.epoch == self.epoch)
        assert lost == (set() if kept else {delivery.bid.token})
        self.seen["restored" if kept and delivery.epoch != epoch else f"renewed: {kept}"] += 1
        if kept:
            delivery.holds_until, delivery.epoch = self.now + TTL, epoch

    @precondition(running)
    @rule(which=picks, outcome=st.sampled_from(["success", "failure", "lost"]), twice=coins)
    def finish(self, which, outcome, twice):
        self.release(pick(self.running(), which), outcome, twice)

    @precondition(waiting)
    @rule(which=picks, revoked=coins, twice=coins)
    def leave_the_line(self, which, revoked, twice):
        delivery = pick(self.waiting(), which)
        if revoked:
            self.store.revoke([delivery.message.id])
            self.withdrawn.add(delivery.bid.call.record)
        self.release(delivery, "lost" if revoked else "waiting", twice)
        delivery.message.over = revoked
        delivery.message.call.envelope.ticket = delivery.bid.ticket

    def release(self, delivery, outcome, twice=False):
        for _ in range(1 + twice):
            self.store.release(delivery.bid, outcome, readable=True)
        self.deliveries.remove(delivery)
        self.released.append((delivery, outcome))
        delivery.message.over = outcome not in ("lost", "waiting")

    @precondition(lambda self: self.released)
    @rule(which=picks)
    def repeat_an_old_release_and_renewal(self, which):
        delivery, outcome = pick(self.released[::-1], which)
        self.store.release(delivery.bid, outcome, readable=True)
        facts = Restorable(self.epoch, self.fence, 0, sealed=False)
        assert self.store.renew([(delivery.bid, facts)])[1] == {delivery.bid.token}

    # Faults

    @rule(seconds=st.sampled_from([4, 7, 11]))
    def pass_time(self, seconds):
        self.now += seconds
        set_clock(self.client, self.now)

    @precondition(lambda self: self.deliveries and not self.dead)
    @rule(worker=st.sampled_from([0, 1]))
    def kill_a_worker(self, worker):
        self.dead = [d for d in self.deliveries if d.bid.waiter == self.waiters[worker]]
        self.deliveries = [delivery for delivery in self.deliveries if delivery not in self.dead]
        self.waiters[worker] = next(self.names)

    @precondition(lambda self: self.released and not self.grace_until)
    @rule()
    def forget_everything(self):
        self.now += 0.125
        self.empty_the_server()
        self.grace_until = self.now + TTL
        for delivery in self.waiting():
            delivery.counts_until = 0

    # What must hold

    @invariant()
    def no_limit_is_exceeded(self):
        for record in {record for holder in self.holders() for record in holder.records}:
            assert len(self.limits(record)) <= min(self.limits(record))

    @invariant()
    def a_lease_ends_only_by_its_owners_release_or_by_lapsing(self):
        leases = {place for place, seat in self.seats().items() if "fence" in seat}
        known = (holder for holder in self.holders() if holder.epoch == self.epoch)
        assert leases == {(record, h.bid.token) for h in known for record in h.records}

    @invariant()
    def among_jobs_with_one_lock_nobody_passes_an_older_ticket(self):
        seats = self.seats()
        plain = [d for d in self.deliveries if len(d.records) == 2 and d.bid.call.policy == "allow"]
        for first, second in itertools.permutations(plain, 2):
            if (
                first.counts_until > self.now
                and first.counts_from < second.bid.token
                and (first.awaited, second.bid.token) in seats
                and int(first.bid.ticket) < int(second.bid.ticket or 2**60)
            ):
                assert (first.awaited, first.bid.token) in seats

    def teardown(self):
        if sys.exc_info()[0] is None:
            self.drive_everyone_on()
            # A withdrawn message leaves its claim, for a time, to others that may share it.
            left = library_keys(self.client)
            assert [key for key in left if key.split(":1:")[1] not in self.withdrawn] == []
            self.pass_time(4 * 3600)
            assert self.client.keys("{*") == [self.store.server.epoch_key.decode()]

    def drive_everyone_on(self):
        """With the clock stopped and every wake-up lost, a waiter asks only when a worker would."""
        if self.dead or self.now < self.grace_until:
            for _ in range(3):
                self.pass_time(4)
                self.tend(0)
                self.tend(1)
        while self.undelivered():
            self.deliver(0, len(self.deliveries), reserve=True, twice=False)
        for _ in range(4 * len(self.deliveries) + 1):
            for delivery in self.running():
                self.release(delivery, "success")
            called = self.tend(0) + self.tend(1)
            for delivery in self.waiting():
                lapsed = delivery.counts_until < self.now
                if lapsed or delivery in called or delivery.verdict.delay or not delivery.awaited:
                    self.acquire(delivery)
            self.no_limit_is_exceeded()
            if not self.deliveries:
                return
        stuck = [
            f"{d.bid.token} with ticket {d.bid.ticket} waits for {d.awaited} ({d.verdict.delay} ms)"
            for d in self.deliveries
        ]
        pytest.fail("\n".join(["deadlock:", *stuck, f"seats: {sorted(self.seats())}"]))


@pytest.mark.leaves_keys  # each example makes this check itself
@pytest.mark.settings(singleton_lock_ttl=TTL)
def test_the_scripts_keep_their_promises_in_any_order_of_events(
    app, redis_server, monkeypatch, caplog
):
    use_the_tests_clock(monkeypatch)
    caplog.set_level(logging.ERROR, "celery_singleton_lock")
    store, seen = Store(Settings.of(app)), Counter()

    run_state_machine_as_test(
        lambda: Scripts(store, redis_server.client, seen),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=int(os.environ.get("MODEL_EXAMPLES", "100")),
            stateful_step_count=40,
            suppress_health_check=list(HealthCheck),
        ),
    )

    cases = {"joined", "run", "ready", "wait", "kept a seat", "follow", "replaced", "restored"}
    assert cases | {"renewed: True", "renewed: False"} <= set(+seen)
