"""The released ``Store`` and its scripts, behind the methods of the current one."""

import functools
import importlib
import sys
from types import ModuleType, SimpleNamespace

from celery_singleton_lock.store import verdicts
from harness.versions import package_of
from tests.support.clock import use_the_tests_clock

_PACKAGE = "released_singleton_lock"
_OUTCOMES = {"succeeded": "success", "failed": "failure", "ignored": "ignored", "void": "merged"}


@functools.cache
def released(name):
    """One of its modules. The package's ``__init__`` is left out, as it connects to signals."""
    package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
    package.__path__ = [str(package_of("released"))]
    return importlib.import_module(f"{_PACKAGE}.{name}")


class ReleasedStore:
    def __init__(self, settings, monkeypatch):
        users = released("store.wire"), released("store.server")
        use_the_tests_clock(monkeypatch, users, released("store.scripts").script)
        self._store = store = released("store").Store(settings)
        self.settings, self.server, self.pool = settings, store.server, store.link
        self.revoke = store.revoke

    def _call(self, message, **more):
        envelope = released("envelope").Envelope(
            message.id, message.call, gen=message.gen, rank=message.rank
        )
        envelope.watched, envelope.firm = bool(message.wants), message.is_step
        same = ("parent", "pinned", "route", "delay", "expires")
        return released("store").Call(
            envelope,
            message.record,
            message.policy.name,
            message.ttl,
            stored=message.stores,
            retry=message.is_retry,
            wants_result=message.wants == "value",
            redelivered=message.is_redelivered,
            **{name: getattr(message, name) for name in same} | more,
        )

    def _bid(self, holder, call=None):
        pairs = zip(holder.records, holder.needs, strict=True)
        return released("store").Bid(
            holder.token,
            [released("locks").Need(record, need.limit) for record, need in pairs],
            holder.ttl,
            task=holder.task and SimpleNamespace(name=holder.task),
            hostname=holder.worker,
            call=call,
            **{name: getattr(holder, name) for name in ("task_id", "max_hold", "waiter", "ticket")},
        )

    def claim(self, message):
        said = self._store.claim(self._call(message))
        if said.kind == "joined":
            return verdicts.Joined(said.id, finished=said.finished)
        return verdicts.Send(said.gen, said.due, said.rank)

    def confirm(self, message, due):
        self._store.confirm(self._call(message), due)

    def draw(self, message):
        """Its callers draw no number."""

    def acquire(self, holder, **how):
        return self.deliver(holder, None, **how)

    def deliver(self, holder, message, alone=False, **how):
        bid = self._bid(holder, message and self._call(message, alone=alone))
        said = self._store.acquire(bid, **how)
        holder.ticket = bid.ticket
        if message and message.unclaimed and bid.call.envelope.gen:
            message.place(bid.call.envelope.gen, bid.call.envelope.rank)
        return {
            "run": verdicts.Granted(said.fence, said.epoch),
            "ready": verdicts.Reserved(),
            "wait": verdicts.Wait(said.lock, said.ticket, said.keeps),
            "follow": verdicts.Follow(said.id),
            "joined": verdicts.Joined(said.id, finished=said.finished),
            "copy": verdicts.Copy(),
            "replaced": verdicts.Replaced(),
        }[said.kind]

    def renew(self, leases):
        [(holder, own)] = leases
        bid = self._bid(holder)
        if own.run:
            envelope = SimpleNamespace(call=own.run["call"], gen=own.run["gen"])
            bid.call = SimpleNamespace(envelope=envelope, stored=own.run["stored"])
        return self._store.renew([(bid, released("store").Restorable(*own[:3], sealed=False))])

    def tend(self, waiter, records, patience, unwanted=()):
        return self._store.tend(waiter, list(records), patience, unwanted)

    def seal(self, holder, interval=0):
        self._store.mark(self._bid(holder), sealed=True, interval=interval)

    def release(self, holder):
        self._store.release(self._bid(holder))

    def finish(self, holder, message, outcome, followable=False, readable=False):
        if not holder:
            return self._store.withdraw(self._call(message))
        bid, outcome = self._bid(holder, self._call(message)), _OUTCOMES.get(outcome, "lost")
        facts = {"readable": followable and readable, "copied": message.is_redelivered}
        return self._store.release(bid, outcome, interval=message.min_interval, **facts)

    def forget(self, calls):
        """It leaves a marker only for a message that has a copy."""
