"""Plays callers and workers against the real scripts, on the test's clock and with no process."""

import itertools
import logging
from dataclasses import dataclass, replace

import pytest

from celery_singleton_lock.config import locks
from celery_singleton_lock.config.policies import POLICIES
from celery_singleton_lock.config.settings import Settings
from celery_singleton_lock.merging.variants import job_permit_specs
from celery_singleton_lock.store import Holder, Message, Restorable, Store, admin, keys
from celery_singleton_lock.store.verdicts import Send, Verdict
from tests.support.clock import START, set_clock, use_the_tests_clock

#: Time passes in whole seconds, so no step lands on a deadline.
LEASE = 10.5
WAITER = "worker/1/a"
JOB = keys.job("task", "same")


def kind(verdict):
    return type(verdict).__name__.lower()


@dataclass(eq=False)
class Delivery:
    holder: Holder
    message: Message
    verdict: Verdict | None = None


class Stage:
    def __init__(self, store, client):
        self.store, self.client = store, client
        self.reset()

    def reset(self):
        """To a server that has long been in use, and has no keys."""
        self.names = (f"{number:04}" for number in itertools.count())
        self.now, self.store.server.epoch = START - 1000, b""
        self.flush()
        self.wait(1000)

    def flush(self):
        self.client.flushall()
        set_clock(self.client, self.now)
        self.store.pool.read_epoch()

    def wait(self, seconds):
        self.now += seconds
        set_clock(self.client, self.now, expire=seconds >= 1)

    def look(self, record=JOB):
        snapshot = admin.look(self.store, [record])
        assert not snapshot.unreadable
        return snapshot.entries

    def runs(self):
        return " ".join(sorted(entry.run for entry in self.look() if entry.run)) or "none"

    # Callers

    def message(self, policy="join", **fields):
        """A call whose result is stored and read. All that have an identity are of one job."""
        name, policy = next(self.names), POLICIES[policy]
        usual = {
            "call": f"call-{name}",
            "id": f"id-{name}",
            "stores_result": True,
            "requires": "value",
        }
        usual["identity"] = "same" if policy.excludes else None
        return Message("task", policy, LEASE, **usual | fields)

    def retry_of(self, message, **fields):
        name = f"retry-{next(self.names)}"
        return replace(message, call=name, is_retry=True, needs_own_id=True, **fields)

    def claim(self, message):
        verdict = self.store.claim(message)
        if isinstance(verdict, Send):
            message.assign_run(verdict.run_name, verdict.rank)
        return verdict

    def confirm(self, message, due=None):
        self.store.confirm(message, due or int((self.now + message.delay) * 1000))
        self.store.pool.command("PING")  # Nobody waits for a confirmation.

    def publish(self, message):
        """What ``apply_async`` does with a call that it cannot join."""
        if message.policy.merges:
            self.confirm(message, self.claim(message).due)
        elif message.policy.keeps_order:
            self.store.draw_ticket(message)
        return message

    def send(self, policy="join", **fields):
        return self.publish(self.message(policy, **fields))

    # Workers

    def holder(self, *names, waiter=WAITER):
        return Holder(f"token-{next(self.names)}", locks.named(names), LEASE, waiter=waiter)

    def receive(self, message, *names, waiter=WAITER, **fields):
        """The message as a worker reads it, with a holder of its job and of these locks."""
        unclaimed = message.policy.merges and not message.run_name
        message = replace(message, delay=0, unclaimed=unclaimed, **fields)
        permit_specs = [
            *job_permit_specs(message, self.store.settings),
            *locks.permit_specs(locks.declared(names)),
        ]
        token, worker = f"token-{next(self.names)}", waiter.split("/")[0]
        holder = Holder(
            token, permit_specs, LEASE, "task", message.id, worker=worker, waiter=waiter
        )
        return Delivery(holder, message)

    def ask(self, delivery, **how):
        how = {"ticket_ttl": LEASE} | how
        delivery.verdict = self.store.deliver(delivery.holder, delivery.message, **how)
        return kind(delivery.verdict)

    def deliver(self, message, *names, **fields):
        delivery = self.receive(message, *names, **fields)
        self.ask(delivery)
        return delivery

    def start(self, message, *names, **fields):
        delivery = self.deliver(message, *names, **fields)
        assert kind(delivery.verdict) == "granted"
        return delivery

    def renew(self, delivery):
        """As the holder itself does, which can restore its permits. Returns whether it has them."""
        granted, message = delivery.verdict, delivery.message
        run = {"call": message.call, "gen": message.run_name, "stored": message.stores_result}
        own = Restorable(granted.epoch, int(granted.fence), 0, run)
        return not self.store.renew([(delivery.holder, own)])[1]

    def finish(self, delivery, outcome="succeeded", **facts):
        facts = {"followable": True, "readable": delivery.message.stores_result} | facts
        self.store.finish(delivery.holder, delivery.message, outcome, **facts)

    def renew_tickets(self, *records, waiter=WAITER):
        """A waiter's heartbeat. Returns the tokens for which a permit is reserved."""
        renewal = self.store.renew_tickets(waiter, dict.fromkeys(records or [JOB], True), LEASE)
        return [token for token, *_ in renewal.reserved]

    def give_back(self, *deliveries):
        waiting = [(each.holder, each.message) for each in deliveries]
        self.store.save_turns(deliveries[0].holder.waiter, waiting)


@pytest.fixture
def stage(app, redis_server, monkeypatch, caplog):
    use_the_tests_clock(monkeypatch)
    caplog.set_level(logging.ERROR, "celery_singleton_lock")
    return Stage(Store(replace(Settings.of(app), ttl=LEASE)), redis_server.client)
