"""Seeded stories, in which the released scripts and the current ones take turns on one Redis."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from celery_singleton_lock import Lock
from celery_singleton_lock.store import admin
from tests.support.released_store import ReleasedStore
from tests.support.stage import LEASE, kind

pytestmark = pytest.mark.leaves_keys

STORIES, STEPS = int(os.environ.get("STORIES", "100")), 40
WAITERS = ["one/1/a", "two/2/b"]
LOCKS = [[], [], ["a"], ["a", "b"], [Lock("a", 2)], ["b", Lock("a", shared=True)]]


class Story:
    """One job's life, mostly the ordinary way. Each caller and worker has one of the stores."""

    def __init__(self, stage, stores, seed):
        self.stage, self.stores, self.random = stage, stores, random.Random(seed)
        self.pick = self.random.choice
        self.policy = self.pick(["join", "join", "raise", "rerun", "latest", "wait", "allow"])
        self.locks, self.stores_results = self.pick(LOCKS), self.pick([True, True, False])
        self.interval = self.pick([0, 0, 20]) if self.policy in ("join", "raise") else 0
        self.unconfirmed, self.queued, self.deliveries = [], [], []
        #: Until when each delivery may rely on its locks.
        self.leases = {}
        stage.store = stores[0]
        stage.reset()
        for store in stores[1:]:
            store.server.epoch = b""
            store.pool.read_epoch()

    def tell(self):
        """After each step, its name and what it was told."""
        usual = [self.call, self.confirm, self.deliver, self.ask_again, self.finish]
        others = [
            self.call,
            self.hold,
            self.renew_tickets,
            self.renew,
            self.mark_closing,
            self.pass_time,
        ]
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
        message = self.stage.message(
            self.policy, stores_result=stores, requires="value" if stores else None
        )
        message.needs_own_id, message.route = self.rarely(True), self.rarely("gpu")
        message.delay, message.expires = self.rarely(5, 30, usual=0), self.rarely(3, 100)
        message.parent = self.rarely(None, *(each.message.id for each in self.deliveries))
        message.min_interval, message.acks_late = self.interval, self.rarely(False, usual=True)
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
            self.end(delivery, "discarded")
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

    def renew_tickets(self):
        waiter = WAITERS[self.stores.index(self.stage.store)]
        mine = [each.holder for each in self.deliveries if each.holder.waiter == waiter]
        records = sorted({record for holder in mine for record in holder.records})
        return sorted(self.stage.renew_tickets(*records, waiter=waiter))

    def renew(self):
        delivery = self.one_that("granted")
        if delivery and self.leases[delivery] > self.stage.now:
            assert self.stage.renew(delivery)
            self.leases[delivery] = self.stage.now + LEASE

    def mark_closing(self):
        if (delivery := self.one_that("granted")) and delivery.message.policy.merges:
            self.stage.store.mark_closing(delivery.holder, self.interval)

    def retry(self):
        if delivery := self.one_that("granted"):
            verdict = self.send(self.stage.retry_of(delivery.message, delay=5))
            self.end(delivery, "discarded")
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
            self.stage.store.delete_markers([delivery.message.call])
        self.deliveries.remove(delivery)
        self.leases.pop(delivery, None)

    def pass_time(self):
        self.stage.wait(self.rarely(5000, usual=self.pick([1, 4, 6, 11])))

    def forget_all(self):
        self.stage.flush()

    def check_limits(self):
        limits = {}
        for holder in (each.holder for each, ends in self.leases.items() if ends > self.stage.now):
            for record, need in zip(holder.records, holder.permit_specs, strict=True):
                limits.setdefault(record, []).append(need.limit)
        assert all(len(found) <= min(found) for found in limits.values()), limits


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
