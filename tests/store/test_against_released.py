"""Seeded stories, told to the released scripts and to the current ones: apart, and taking turns."""

import json
import os
import random
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest

from celery_singleton_lock import Lock
from celery_singleton_lock.store import admin
from tests.support.released_store import ReleasedStore
from tests.support.stage import LEASE, kind

pytestmark = pytest.mark.leaves_keys

STORIES, STEPS = int(os.environ.get("STORIES", "100")), 40
WAITERS = ["one/1/a", "two/2/b"]
LOCKS = [[], [], ["a"], ["a", "b"], [Lock("a", 2)], ["b", Lock("a", shared=True)]]
DUMP = """
local found = {}
for _, key in ipairs(redis.call('KEYS', '{*')) do
  local how = ({hash = {'HGETALL', key}, zset = {'ZRANGE', key, 0, -1}})[redis.call('TYPE', key).ok]
  found[string.match(key, ':1:(.*)')] = redis.call(unpack(how or {'GET', key}))
end
return cjson.encode(found)
"""


class Story:
    """One job's life, mostly the ordinary way. Each caller and worker has one of the stores."""

    def __init__(self, stage, stores, seed):
        self.stage, self.stores, self.random = stage, stores, random.Random(seed)
        self.pick = self.random.choice
        self.policy = self.pick(["join", "join", "raise", "rerun", "latest", "wait", "allow"])
        self.locks, self.stores_results = self.pick(LOCKS), self.pick([True, True, False])
        self.interval = self.pick([0, 0, 20]) if self.policy in ("join", "raise") else 0
        self.unconfirmed, self.queued, self.deliveries = [], [], []
        self.has_pinned = False
        #: Until when each delivery may rely on its locks.
        self.leases = {}
        stage.store = stores[0]
        stage.reset()
        for store in stores[1:]:
            store.server.epoch = b""
            store.pool.greet()

    def tell(self):
        """After each step, its name and what it was told."""
        usual = [self.call, self.confirm, self.deliver, self.ask_again, self.finish]
        others = [self.call, self.hold, self.tend, self.renew, self.seal, self.pass_time]
        rare = [self.retry, self.copy, self.revoke, self.withdraw, self.die, self.forget_all]
        for _ in range(STEPS):
            step = self.pick(usual * 6 + others * 2 + rare)
            self.stage.store = self.pick(self.stores)
            self.stage.wait(1 / 128)
            yield step.__name__, step()

    def rarely(self, *values, usual=None):
        return self.pick(values) if self.random.random() < 0.1 else usual

    def one_that(self, *kinds):
        found = [each for each in self.deliveries if kind(each.verdict) in kinds]
        if found := found and self.pick(found):
            self.stage.store = found.store
        return found

    def call(self):
        stores = self.rarely(True, False, usual=self.stores_results)
        message = self.stage.message(self.policy, stores=stores, wants="value" if stores else None)
        message.pinned, message.route = self.rarely(True), self.rarely("gpu")
        message.delay, message.expires = self.rarely(5, 30, usual=0), self.rarely(3, 100)
        message.parent = self.rarely(None, *(each.message.id for each in self.deliveries))
        message.min_interval, message.acks_late = self.interval, self.rarely(False, usual=True)
        self.has_pinned |= bool(message.pinned)
        return self.send(message)

    def send(self, message):
        if not message.policy.merges or self.rarely(not message.is_retry):  # It makes no claim.
            return self.queued.append(message)
        if kind(verdict := self.stage.claim(message)) == "send":
            self.unconfirmed.append((message, verdict.due))
            self.queued.append(message)
        return verdict

    def confirm(self):
        if self.unconfirmed:
            self.stage.confirm(*self.unconfirmed.pop())

    def withdraw(self):
        if self.unconfirmed and (message := self.unconfirmed.pop()[0]) in self.queued:
            self.queued.remove(message)
            self.stage.store.finish(None, message, "withdrawn")

    def revoke(self):
        self.stage.store.revoke([message.id for message in self.queued])

    def deliver(self):
        if self.queued:
            message = self.queued.pop(self.rarely(-1, usual=0))
            return self.receive(message, self.rarely(*LOCKS, usual=self.locks))
        return None

    def copy(self):
        if first := self.deliveries and self.pick(self.deliveries).message:
            return self.receive(replace(first, is_redelivered=True), self.locks)
        return None

    def receive(self, message, locks):
        waiter = WAITERS[self.stores.index(self.stage.store)]
        delivery = self.stage.receive(message, *locks, waiter=waiter, expires=None)
        delivery.store = self.stage.store
        self.deliveries.append(delivery)
        return self.ask(delivery, reserve=self.pick([True, False]))

    def ask_again(self):
        return self.ask(delivery) if (delivery := self.one_that("wait", "reserved")) else None

    def ask(self, delivery, **how):
        if (said := self.stage.ask(delivery, **how)) == "granted":
            self.leases[delivery] = self.stage.now + LEASE
        elif said not in ("wait", "reserved"):
            self.end(delivery, "void")
        # The two versions differ in whether a holder that is in no line is given a number.
        if not getattr(delivery.verdict, "lock", 0):
            delivery.holder.ticket = None
        return delivery.verdict

    def hold(self):
        delivery = self.stage.receive(self.stage.message("allow"))
        delivery.holder = self.stage.holder(*self.pick(LOCKS[2:]), waiter=None)
        if kind(verdict := self.stage.store.acquire(delivery.holder)) == "granted":
            self.leases[delivery] = self.stage.now + LEASE
            if self.rarely(False, usual=True):
                self.check_limits()
                self.stage.store.release(delivery.holder)
                del self.leases[delivery]
        return verdict

    def tend(self):
        waiter = WAITERS[self.stores.index(self.stage.store)]
        mine = [each.holder for each in self.deliveries if each.holder.waiter == waiter]
        records = sorted({record for holder in mine for record in holder.records})
        return sorted(self.stage.tend(*records, waiter=waiter))

    def renew(self):
        delivery = self.one_that("granted")
        if delivery and self.leases[delivery] > self.stage.now:
            assert self.stage.renew(delivery)
            self.leases[delivery] = self.stage.now + LEASE

    def seal(self):
        if (delivery := self.one_that("granted")) and delivery.message.policy.merges:
            self.stage.store.seal(delivery.holder, self.interval)

    def retry(self):
        if delivery := self.one_that("granted"):
            verdict = self.send(self.stage.retry_of(delivery.message, delay=5))
            self.end(delivery, "void")
            return verdict
        return None

    def finish(self):
        if delivery := self.one_that("granted"):
            self.end(delivery, self.rarely("failed", "ignored", usual="succeeded"))

    def die(self):
        if delivery := self.one_that("granted"):
            self.end(delivery, "died")
            self.queued.append(replace(delivery.message, is_redelivered=True))

    def end(self, delivery, outcome):
        self.stage.finish(delivery, outcome, followable=outcome != "ignored")
        if not delivery.message.is_redelivered:
            self.stage.store.forget([delivery.message.call])
        self.deliveries.remove(delivery)
        self.leases.pop(delivery, None)

    def pass_time(self):
        self.stage.wait(self.rarely(5000, usual=self.pick([1, 4, 6, 11])))

    def forget_all(self):
        self.stage.flush()

    def check_limits(self):
        limits = {}
        for holder in (each.holder for each, ends in self.leases.items() if ends > self.stage.now):
            for record, need in zip(holder.records, holder.needs, strict=True):
                limits.setdefault(record, []).append(need.limit)
        assert all(len(found) <= min(found) for found in limits.values()), limits


def flat(values, path="", found=None):
    """Each value by its path. Fences, tickets and ranks lose their count within a millisecond."""
    found = {} if found is None else found
    for name, value in values.items():
        if isinstance(value, dict):
            flat(value, f"{path}/{name}", found)
        elif value:
            is_number = isinstance(value, str) and len(value) == 16 and value.isdigit()
            found[f"{path}/{name}"] = value[:-3] if is_number else value
    return found


def stored(client):
    found = json.loads(client.eval(DUMP, 0))
    for key, value in found.items():
        if key.startswith(("job:", "lock:")):
            found[key] = dict(zip(value[::2], map(json.loads, value[1::2]), strict=True))
        elif key.startswith("ran:"):
            found[key] = json.loads(value)
        elif key.startswith("line:"):
            found[key] = [ticket for ticket in value if not ticket.startswith('["~')]
    return found | {"epoch": None}


def said(verdict):
    if verdict is None or isinstance(verdict, list):
        return verdict
    shared = ("id", "finished", "due", "rank", "fence", "epoch", "lock", "keeps")
    names = (*shared, "gen") if kind(verdict) == "send" else shared
    return {"kind": kind(verdict)} | {name: getattr(verdict, name, None) for name in names}


def trace(story):
    for step, verdict in story.tell():
        yield step, flat(stored(story.stage.client) | {"said": said(verdict)})


#: The fields that only one version stores, or that it stores for longer.
OWN_FIELDS = re.compile(
    r"""
    /state/(started/|lost/|ends)  # A run outlasts its seat, should its worker die.
    | /state/(expected|gap)/      # Under "wait", a message has a placeholder.
    | /state/reserved             # Seats are reserved a hundred at a time.
    | /state/newest/              # For max_wait. The verdicts show that the ranks agree.
    | /succeeded                  # A follower that needs no value reads no result.
    | /copied                     # A marker is always left, and this decides whether it stays.
    | /lock:.*/(call|gen|stored)  # Only a job's seat is a run, also once it is restored.
    """,
    re.VERBOSE,
)


class Case(NamedTuple):
    """The first step of a story after which the versions differ."""

    step: str
    story: Story
    #: What was stored before it; and what each version has stored and said.
    before: dict
    released: dict
    current: dict
    differing: list[str]

    def had(self, pattern):
        return any(re.search(pattern, path) for path in self.before)

    def only(self, pattern):
        return all(re.search(pattern, path) for path in self.differing)

    def says(self, *kinds):
        return self.current.get("/said/kind") in kinds

    def purpose(self):
        """Why they differ, if that is meant."""
        story = self.story
        reasons = {
            "a pinned follower does not lend its id to a queued run": (
                story.has_pinned and self.only("/claims/") and self.step in ("confirm", "deliver")
            ),
            "a revoke is heard when any message of the run arrives": (
                self.had("^/revoked") and self.only("/claims/") and self.says("wait", "reserved")
            ),
            "a follower that is dropped counts as a call that has joined": (
                self.says("joined") and self.only("/(shared|merged)$")
            ),
            "min_interval holds for whatever falls due inside it": (
                self.had("/recent/")
                and (self.says("joined", "follow") or self.only("/(claims|recent)/|/gen$|/shared$"))
            ),
            "the newest rank is always kept": self.says("replaced") and self.had("/newest/"),
            "a newer call takes over the place in line": (
                self.had("/newest/ticket") and self.only("^/line:|/kept$") and self.says("wait")
            ),
            "a message keeps its turn while it travels": (
                story.policy == "wait"
                and (self.only("^/(line:)?job:|^/said/") or self.current.get("/said/lock") == 1)
            ),
            "a follower stands in no line while its run waits for a retry": (
                self.says("wait") and "/said/lock" not in self.current and self.only("^/line:")
            ),
            "a dead worker's job fails": self.says("lost"),
            "a dead worker's job runs again for those who follow it": (
                self.had("/started/|/lost/")
                and self.says("granted")
                and self.only("/(shared|lent|merged)$")
            ),
            "a record outlasts its seats": (
                self.step == "pass_time" and not any(map(self.released.get, self.differing))
            ),
            "each delivery that ends a message leaves its marker": (
                self.had("^/ran:call:") and self.only("^/ran:call:")
            ),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def test_both_versions_say_and_store_the_same(stage, monkeypatch):
    stores, seen = [ReleasedStore(stage.store.settings, monkeypatch), stage.store], Counter()
    for seed in range(STORIES):
        released, before = list(trace(Story(stage, stores[:1], seed))), {}
        story = Story(stage, stores[1:], seed)
        for (step, old), (_, new) in zip(released, trace(story), strict=True):
            paths = [path for path in sorted({*old, *new}) if old.get(path) != new.get(path)]
            if paths := [path for path in paths if not OWN_FIELDS.search(path)]:
                purpose = Case(step, story, before, old, new, paths).purpose()
                assert purpose, (
                    seed,
                    step,
                    {path: (old.get(path), new.get(path)) for path in paths},
                )
                break
            seen[new.get("/said/kind")] += 1
            before = new

    assert seen.total() > 0.75 * STORIES * STEPS
    assert {"send", "joined", "granted", "reserved", "wait", "follow", "replaced"} <= set(seen)


def test_no_limit_is_exceeded_when_the_versions_take_turns(stage, monkeypatch):
    current, seen = stage.store, Counter()
    stores = [ReleasedStore(current.settings, monkeypatch), current]
    for seed in range(STORIES):
        story = Story(stage, stores, seed)
        for _, verdict in story.tell():
            story.check_limits()
            seen[kind(verdict), stage.store is current] += 1
        assert admin.look_at_all(current).unreadable == [], seed

    kinds = ("send", "joined", "granted", "reserved", "wait", "follow", "copy", "replaced")
    assert all(seen[each, is_current] for each in kinds for is_current in (True, False)), seen
