"""Seeded stories of one "latest" job, whose calls are plain, steps or variants, in any order of
arrival. ``STORIES`` makes more of them."""

import os
import random
from dataclasses import replace

import pytest

from celery_singleton_lock.store import admin
from tests.support.leaks import library_keys
from tests.support.released_store import ReleasedStore
from tests.support.stage import LEASE, kind

pytestmark = pytest.mark.leaves_keys

STORIES = int(os.environ.get("STORIES", "25"))


class Story:
    def __init__(self, stage, stores, seed):
        stage.reset()
        self.stage, self.stores, self.random = stage, stores, random.Random(seed)
        #: The ids of the calls, of those that nothing may replace, and of each start.
        self.calls, self.steps, self.starts = [], set(), []
        self.queued, self.waiting, self.running = [], [], []

    def tell(self):
        events = [self.call, self.deliver, self.ask, self.ask, self.give_back, self.end, self.retry]
        for event in [self.call, *self.random.choices(events, k=50)]:
            self.stage.store = self.random.choice(self.stores)
            event()

    def take(self, items):
        return items.pop(self.random.randrange(len(items))) if items else None

    def call(self):
        fields = self.random.choice([{}, {}, {"is_step": True}, {"variant": "a"}, {"variant": "b"}])
        message = self.stage.send("latest", variants_exclude=True, **fields)
        self.calls.append(message.id)
        self.steps |= {message.id} if message.is_step else set()
        self.queued.append(message)

    def deliver(self):
        if message := self.take(self.queued):
            self.waiting.append(self.stage.receive(message))

    def ask(self, delivery=None):
        if not (delivery := delivery or (self.waiting and self.random.choice(self.waiting))):
            return
        for _ in range(self.random.choice([1, 1, 2])):  # A reply can be lost.
            said = self.stage.ask(delivery, reserve=False)
        if said == "granted":
            assert not self.running
            self.running.append(delivery)
            self.starts.append(delivery.message.id)
        elif said == "replaced":
            self.stage.finish(delivery, "discarded")
        if said != "wait":
            assert kind(delivery.verdict) in ("granted", "replaced")
            self.waiting.remove(delivery)

    def give_back(self):
        if delivery := self.take(self.waiting):
            self.stage.give_back(delivery)
            self.queued.append(replace(delivery.message, is_redelivered=True))

    def retry(self):
        if delivery := self.take(self.running):
            self.queued.append(self.stage.publish(self.stage.retry_of(delivery.message)))
            self.stage.finish(delivery, "discarded")

    def end(self):
        if delivery := self.take(self.running):
            self.stage.finish(delivery)

    def drain(self, rounds, seconds=0):
        while self.queued:
            self.deliver()
        for _ in range(rounds):
            for delivery in list(self.waiting):
                self.end()
                self.ask(delivery)
            self.end()
            if self.waiting:
                self.stage.wait(seconds)


def test_runs_start_in_the_order_of_their_calls_and_nothing_waits_in_vain(stage):
    for seed in range(STORIES):
        story = Story(stage, [stage.store], seed)
        story.tell()
        story.drain(rounds=2 * len(story.calls))  # The clock stands still.

        assert not story.waiting, seed
        assert story.starts == sorted(story.starts), seed
        assert story.starts[-1] == story.calls[-1], seed
        assert story.steps <= set(story.starts), seed
        assert library_keys(stage.client) == [], seed


def test_after_a_purge_steady_calls_that_replace_each_other_still_run(stage):
    for seed in range(STORIES // 2):
        story = Story(stage, [stage.store], seed)
        story.tell()
        story.queued.clear()
        while story.waiting or story.running:  # Those that have reached a worker are revoked.
            stage.finish(story.take(story.waiting or story.running), "discarded")

        began = stage.now
        while kind(stage.deliver(stage.send("restart")).verdict) != "granted":
            assert stage.now - began < 4 * LEASE, seed
            stage.wait(story.random.choice([1, 4, 9]))


def test_beside_the_released_version_every_call_still_ends(stage, monkeypatch):
    current = stage.store
    stores = [ReleasedStore(current.settings, monkeypatch), current]
    for seed in range(STORIES):
        story = Story(stage, stores, seed)
        story.tell()
        assert admin.look_at_all(current).unreadable == [], seed
        stage.store, began = current, stage.now
        story.drain(rounds=60, seconds=1)

        assert not story.waiting, seed
        assert stage.now - began < 4 * LEASE, seed
        assert story.steps | {story.calls[-1]} <= set(story.starts), seed
