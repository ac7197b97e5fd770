"""Every state of a run, and of a lock, by every event: through the real scripts, on a set clock."""

import re
from importlib.resources import files
from typing import get_args

import pytest

from celery_singleton_lock.store import admin, keys
from tests.support.stage import LEASE, WAITER, kind

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]

# A cell has all the runs that the job has afterwards; "." is for no change.
RUNS = """
         | call           | confirm | clear_id       | retry           | start        | close
none     | unsure         | .       | unsure         | backoff         | running      | .
unsure   | .              | queued  | .              | backoff         | running      | .
queued   | .              | .       | unsure         | backoff         | running      | .
backoff  | .              | .       | unsure         | .               | running      | .
running  | .              | .       | running unsure | backoff closing | .            | closing
spanning | .              | .       | spanning unsure | backoff closing | .           | closing
closing  | closing unsure | .       | closing unsure | backoff closing | .            | .
done     | .              | .       | .              | backoff done    | done running | .
lost     | lost unsure    | .       | lost unsure    | backoff lost    | running      | .

         | finish | drop | die  | a_lease_passes | hours_pass
none     | .      | .    | .    | .              | .
unsure   | none   | none | none | none           | none
queued   | none   | none | none | unsure         | none
backoff  | none   | none | none | unsure         | none
running  | done   | none | lost | lost           | none
spanning | done   | none | .    | .              | none
closing  | done   | none | lost | lost           | none
done     | .      | .    | .    | .              | none
lost     | none   | none | .    | .              | none

         | span
none     | .
unsure   | .
queued   | .
backoff  | .
running  | spanning
spanning | .
closing  | .
done     | .
lost     | .
"""

# What others are told about a run in each state. A follower is another message of that run.
ANSWERS = """
         | a_call  | a_rerun_call | a_follower   | an_unwatched_follower | a_copy
none     | new run | new run      | granted      | granted               | granted
unsure   | follows | follows      | granted      | granted               | granted
queued   | joined  | joined       | granted      | granted               | granted
backoff  | joined  | joined       | wait backoff | joined                | copy
running  | joined  | new run      | wait         | joined                | wait copy
spanning | follows | new run      | wait         | joined                | wait copy
closing  | new run | new run      | wait closing | wait closing          | wait copy
done     | joined  | new run      | follow       | joined                | copy
lost     | new run | new run      | granted      | granted               | granted
"""

# One holder's state at a lock. While it waits, another holds that.
LOCKS = """
         | ask  | other_releases | release | give_back | a_lease_passes | beat_for_two_leases
none     | held | .              | .       | .         | .              | .
waiting  | .    | reserved       | none    | none      | none           | .
reserved | held | .              | none    | none      | none           | .
held     | .    | .              | none    | .         | none           | .
"""


def cells(text):
    found = {}
    for table in text.strip("\n").split("\n\n"):
        (_, *events), *rows = ([*map(str.strip, row.split("|"))] for row in table.split("\n"))
        for state, *results in rows:
            for event, result in zip(events, results, strict=True):
                found[state, event] = state if result == "." else result
    return found


def played(table, stage, actor):
    found = {}
    for state, event in cells(table):
        stage.reset()
        subject = actor(stage, state)
        assert subject.state() == state
        found[state, event] = getattr(subject, event)() or subject.state()
    return found


class Run:
    """Brings a run into a state. Its ``min_interval`` keeps it in sight once it is done."""

    def __init__(self, stage, state):
        self.stage, self.store, self.is_claimed = stage, stage.store, False
        self.first = stage.message(min_interval=60, acks_late=True)
        self.first.assign_run(self.first.call, None)
        #: The message that is to take the run forward, and the delivery that has last tried to.
        self.message, self.delivery = self.first, stage.receive(self.first)
        started = [self.call, self.confirm, self.start]
        steps = {
            "none": [],
            "unsure": started[:1],
            "queued": started[:2],
            "running": started,
            "backoff": [*started, self.retry, self.drop, self.turn_to_the_retry],
            "spanning": [*started, self.span],
            "closing": [*started, self.close],
            "done": [*started, self.finish, self.turn_to_a_follower],
            "lost": [*started, self.die],
        }
        for step in steps[state]:
            step()

    def state(self):
        return self.stage.runs()

    def follower(self, **fields):
        return self.stage.message(run_name=self.first.run_name, min_interval=60, **fields)

    def turn_to_the_retry(self):
        self.message, self.delivery = self.retried, self.stage.receive(self.retried)
        self.confirm()

    def turn_to_a_follower(self):
        self.message = self.follower()

    def call(self):
        self.stage.claim(self.stage.message() if self.is_claimed else self.first)
        self.is_claimed = True

    def confirm(self):
        self.stage.confirm(self.message)

    def clear_id(self):
        self.store.revoke([self.first.id])
        self.call()

    def retry(self):
        self.retried = self.stage.retry_of(self.first)
        self.stage.claim(self.retried)

    def start(self):
        self.delivery = self.stage.receive(self.message)
        self.delivery.holder.max_hold = 3600
        self.stage.ask(self.delivery, cannot_follow=True)

    def span(self):
        self.store.hold_for_workflow(self.delivery.holder)

    def close(self):
        self.store.mark_closing(self.delivery.holder)

    def finish(self):
        self.stage.finish(self.delivery)

    def drop(self):
        self.stage.finish(self.delivery, "discarded")

    def die(self):
        self.stage.finish(self.delivery, "died")

    def a_lease_passes(self):
        self.stage.wait(11)

    def hours_pass(self):
        self.stage.wait(2 * 3600)

    def a_call(self, policy="join"):
        verdict = self.stage.claim(self.stage.message(policy))
        if kind(verdict) == "send":
            return "follows" if verdict.run_name == self.first.run_name else "new run"
        assert verdict.id == self.first.id
        return kind(verdict)

    def a_rerun_call(self):
        return self.a_call("rerun")

    def a_follower(self):
        return self.told(self.follower())

    def an_unwatched_follower(self):
        return self.told(self.follower(requires=None))

    def a_copy(self):
        return self.told(self.first, is_redelivered=True)

    def told(self, message, **fields):
        verdict = self.stage.deliver(message, **fields).verdict
        return f"{kind(verdict)} {getattr(verdict, 'cause', None) or ''}".strip()


class Permit:
    """Brings a holder into a state at the lock "a"."""

    def __init__(self, stage, state):
        self.stage, self.store = stage, stage.store
        self.other, self.delivery = stage.holder("a"), stage.receive(stage.message("allow"), "a")
        if state in ("waiting", "reserved"):
            self.store.acquire(self.other)
        if state != "none":
            self.ask()
        if state == "reserved":
            self.other_releases()

    def state(self):
        token = self.delivery.holder.token
        [state] = [e.state for e in self.stage.look(keys.lock("a")) if e._token == token] or [
            "none"
        ]
        return "held" if state == "running" else state

    def ask(self):
        self.stage.ask(self.delivery)

    def other_releases(self):
        self.store.release(self.other)

    def release(self):
        self.store.release(self.delivery.holder)

    def give_back(self):
        self.store.save_turns(WAITER, [(self.delivery.holder, self.delivery.message)])

    def a_lease_passes(self):
        self.stage.wait(11)

    def beat_for_two_leases(self):
        for _ in range(4):
            self.stage.wait(LEASE // 2 + 1)
            self.store.renew([(self.other, None), (self.delivery.holder, None)])
            self.stage.renew_tickets(*self.delivery.holder.records)


@pytest.mark.parametrize(
    ("table", "actor"),
    [(RUNS, Run), (ANSWERS, Run), (LOCKS, Permit)],
    ids=["runs", "answers", "locks"],
)
def test_each_event_in_each_state(stage, table, actor):
    assert played(table, stage, actor) == cells(table)


def test_the_table_has_every_transition_of_the_scripts():
    text = (files("celery_singleton_lock.store") / "lua" / "_runs.lua").read_text()
    source = re.search(r"(?ms)^local function transitions_from.*?^end$", text)[0]
    source = re.sub("--.*", "", source)
    rows = dict(re.findall(r"state == '(\w+)' then\s*return {(.*?)}", source, re.DOTALL))
    transitions = {
        (state, event): after
        for state, row in rows.items()
        for event, after in re.findall(r"(\w+) *= *'(\w+)'", row)
    }
    expected = cells(RUNS)

    assert len(transitions) == source.count(" = '")
    assert set(rows) == {state for state, _ in expected} == {"none", *get_args(admin.RunState)}
    assert set(rows) == {state for state, _ in cells(ANSWERS)}
    for (state, event), after in transitions.items():
        assert after in expected[state, event].split(), (state, event)
