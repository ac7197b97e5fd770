"""Whatever a header or a stored key holds, one fault stays one fault. All of it is seeded."""

import json
import logging
import os
import random
from contextlib import suppress
from functools import partial

import pytest
from celery import shared_task
from celery.app.task import Context
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_singleton_lock import Lock, SingletonTask
from celery_singleton_lock.config.headers import HEADER
from celery_singleton_lock.config.policies import POLICIES
from celery_singleton_lock.merging import header
from celery_singleton_lock.store import BadKey, admin, keys
from celery_singleton_lock.worker import delivery
from tests.support.command_line import cli
from tests.support.records import LOGGER, logged
from tests.support.stage import JOB, LEASE, WAITER, kind

pytestmark = [pytest.mark.leaves_keys, pytest.mark.usefixtures("same_examples")]

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "250"))
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(HealthCheck),
)
LOCK, OTHER_LOCK = keys.lock("a"), keys.lock("b")

# Headers

texts = st.text(st.characters(exclude_categories=()), max_size=8)  # Lone surrogates too.
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
names = st.sampled_from(["state", "1", "0", ".", "a.b", "-", "call", "x" * 200])
numbers = st.sampled_from(["0", "007", "1", "4000000000000000", "9" * 16])
#: What the reader accepts for each field, with the values at its edges.
WELL_FORMED = {
    **dict.fromkeys(("job", "gen"), names),
    **dict.fromkeys(("rank", "ticket"), numbers),
    **dict.fromkeys(("parent", "joined"), texts),
    **dict.fromkeys(("watched", "firm"), st.booleans()),
    "put_offs": st.sampled_from([0, 2**31 - 1]),
    "policy": st.sampled_from(list(POLICIES)),
}
good_headers = st.fixed_dictionaries({"v": st.just(1), "call": names}, optional=WELL_FORMED)
changes = st.dictionaries(
    st.sampled_from(list(header.Header.__annotations__)), anything, max_size=2
)


@shared_task(
    base=SingletonTask, name="fuzzed", locks=[Lock("a", 2)], min_interval=5, acks_late=True
)
def fuzzed():
    pass


@seeded
@given(good_headers, changes, anything, st.sampled_from(["whole", "header", "headers"]))
def test_reading_a_header_never_raises(good, changed, other, place):
    sent = good | {"id": "it"} | changed
    request = {"whole": {HEADER: sent}, "header": {HEADER: other}, "headers": {"headers": other}}

    found = header.read(request[place], "it")

    assert found in ({}, sent)
    assert found or changed or place != "whole"
    for name in found.keys() & {"call", "job", "gen", "rank", "ticket", "parent", "joined"}:
        assert type(found[name]) is str


def test_a_header_that_is_accepted_is_safe_in_every_script(app, stage, monkeypatch):
    monkeypatch.setattr(delivery, "store_of", lambda app: stage.store)
    store, task = stage.store, app.tasks["fuzzed"]

    def receive(sent, task_id):
        found = delivery.Delivery(task, Context({HEADER: sent}, id=task_id, args=()), in_pool=True)
        assert found.header == sent
        found.holder.waiter, found.holder.ttl = WAITER, LEASE
        return found

    @seeded
    @given(good_headers, texts.filter(bool), st.booleans())
    def check(good, task_id, is_blocked):
        stage.reset()
        sent, blocker = good | {"id": task_id}, stage.holder(Lock("a", 2))
        store.acquire(bystander := stage.holder(Lock("a", 2)))
        if is_blocked:
            store.acquire(blocker)
        first = receive(sent, task_id)
        first.ask(ticket_ttl=LEASE, reserve=True)
        store.release(blocker)
        store.save_turns(WAITER, [(first.holder, first.message)])

        second = receive(sent, task_id)
        assert kind(second.ask(ticket_ttl=LEASE)) == "granted"
        assert store.renew([(second.holder, None)])[1:] == (set(), set())
        store.is_result_shared(second.message)
        store.mark_closing(second.holder, second.message.min_interval)
        if second.message.policy.merges:
            retry = stage.publish(stage.retry_of(second.message))
            store.finish(None, retry, "withdrawn")
        assert admin.look_at_all(store).unreadable == []
        second.end(store, "succeeded")
        store.delete_markers([second.message.call])

        assert store.renew([(bystander, None)])[1:] == (set(), set())
        assert kind(store.acquire(stage.holder(Lock("a", 2)))) == "granted"

    check()


# Stored keys

ODD_VALUES = [
    *(None, True, False, 0, -1, 0.5, 1e300, -1e300, 9e12),
    *("", "text", "7", "9" * 400, "\ud800", [], [1], [[]], {}, {"x": 1}, {"x": {}}),
]
NOT_OURS = [b"", b"{", b"null", b"7", b'"text"', b"[]", b"{}", b"\xff", b'{"ends": NaN}']
NOT_OURS += [b'{"ends": 9e12, "new": NaN}', b'{"ends": 9e12, "new": "\xff"}']


class Scene:
    """Keys of every kind, with most of the fields of the format, and a holder at another lock."""

    def __init__(self, stage):
        self.stage, self.store = stage, stage.store
        send = partial(stage.send, min_interval=600)
        self.lost = stage.start(stage.send(acks_late=True)).message
        stage.wait(11)
        first = send()
        self.follower = send(needs_own_id=True)
        stage.finish(stage.start(first))
        self.over, self.later = first, stage.send(delay=900, stamps=["stamp"])
        self.running = stage.start(stage.send("rerun", stamps=["stamp"]), Lock("a", 2))
        self.bystander = stage.holder("c")
        self.store.acquire(self.bystander)
        self.store.acquire(stage.holder("b"))
        self.keeping = stage.deliver(stage.message("allow"), Lock("a", 2), Lock("b", 3))
        self.reader = stage.deliver(stage.message("allow"), "a")
        self.waiting = stage.deliver(stage.send("latest"), Lock("a", 2))
        self.ordered = stage.send("wait")
        stage.send(variant="tenant")
        self.store.revoke(["revoked"])
        self.keys = sorted(stage.client.keys("{*"))
        self.stored = {key: stage.client.dump(key) for key in self.keys}
        self.time = stage.now

    def restore(self):
        with self.stage.client.pipeline(transaction=False) as pipe:
            pipe.flushall()
            for key, value in self.stored.items():
                pipe.restore(key, 0, value)
            pipe.execute()
        self.stage.now = self.time
        self.stage.wait(0)

    def uses(self):
        stage, store, running = self.stage, self.store, self.running
        policies = ("join", "rerun", "latest", "wait")

        def call(policy, **fields):
            message = stage.message(policy, min_interval=600, **fields)
            if not message.policy.merges:
                store.draw_ticket(message)
            elif kind(verdict := stage.claim(message)) == "send":
                stage.confirm(message, verdict.due)

        def free():
            for entry in admin.look(store, [JOB, LOCK]).entries:
                if entry._gen or entry.state == "running":
                    admin.free(store, [entry], force=True)

        sent = (self.lost, self.over, self.follower, self.later, self.ordered, running.message)
        return [
            *(partial(call, policy) for policy in policies),
            partial(call, "join", delay=900),
            partial(call, "join", variant="tenant"),
            *(partial(stage.deliver, message, Lock("b", 3), "a") for message in sent),
            *(partial(stage.deliver, stage.message(policy)) for policy in policies),
            *(partial(stage.ask, each) for each in (self.keeping, self.reader, self.waiting)),
            *(partial(stage.finish, running, outcome) for outcome in ("succeeded", "died")),
            partial(stage.claim, stage.retry_of(running.message)),
            partial(store.acquire, stage.holder("a"), ticket_ttl=LEASE, nested=True),
            partial(store.renew, [(running.holder, None), (self.bystander, None)]),
            partial(store.mark_closing, running.holder, 600),
            partial(store.release, running.holder),
            partial(stage.give_back, self.keeping, self.waiting),
            partial(stage.renew_tickets, JOB, LOCK, OTHER_LOCK),
            partial(store.is_result_shared, self.over),
            partial(store.delete_markers, [self.over.call]),
            partial(store.revoke, ["another"]),
            partial(stage.wait, 4),
            lambda: list(admin.sweep(store)),
            partial(admin.look_at_job, store, running.holder.permit_specs[0], []),
            free,
        ]


def changed(value, rng):
    """The JSON value with one part of it, at any depth, replaced or left out."""
    if not (value and isinstance(value, (dict, list))) or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    place = rng.choice(sorted(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[place]
    else:
        value[place] = changed(value[place], rng)
    return value


def damage(client, key, rng):
    """Returns what it has written."""

    def damaged(text):
        with suppress(ValueError):
            if rng.random() < 0.9:
                return json.dumps(changed(json.loads(text), rng))
        return rng.choice(NOT_OURS)

    stored_as = client.type(key)
    if rng.random() < 0.05:
        client.delete(key)
        return client.lpush(key, "a list")
    if stored_as == "string":
        client.set(key, text := damaged(client.get(key)))
    elif stored_as == "zset":
        member, score = rng.choice(client.zrange(key, 0, -1, withscores=True))
        client.zrem(key, member)
        client.zadd(key, text := {damaged(member): rng.choice([score, score, 0, "inf"])})
    else:
        field = rng.choice(["state", *sorted(client.hkeys(key))])
        client.hset(key, field, text := damaged(client.hget(key, field)))
    return text


def test_a_damaged_key_gives_an_answer_or_is_named_and_harms_no_other(
    app, stage, redis_server, caplog
):
    caplog.set_level(logging.WARNING, LOGGER)
    scene, store, bad_keys = Scene(stage), stage.store, 0
    prefix = store.settings.prefix
    assert admin.look_at_all(store).unreadable == []
    others = [
        key for key in scene.keys if key.removeprefix(prefix) not in (keys.EPOCH, keys.lock("c"))
    ]
    assert {keys.kind_of(key.removeprefix(prefix)) for key in others} == {
        *("job", "lock", "line", "ran", "revoked", "variants")
    }

    for seed in range(EXAMPLES):
        rng, errors = random.Random(seed), []
        scene.restore()
        key = rng.choice([*others, *[prefix + JOB] * 10, *[prefix + LOCK] * 3])
        case = (seed, key, damage(stage.client, key, rng))

        words = rng.choice([["list"], ["why", "a"], ["why", scene.running.message.id]])
        assert cli(app, *words, *rng.choice([[], ["--json"]])).exit_code in (0, 3), case
        for use in rng.sample(scene.uses(), 8):
            try:
                use()
            except BadKey as error:
                errors.append(error)

        assert [error.__cause__ for error in errors if "unknown" in str(error)] == [], case
        assert set(admin.look_at_all(store).unreadable) <= {key}, case
        assert store.renew([(scene.bystander, None)])[1:] == (set(), set()), case
        # A thread that an earlier test has left can warn of that test's server.
        assert f":{redis_server.port} " not in str(logged(caplog, "unavailable")), case
        bad_keys += bool(errors)

    assert bad_keys > EXAMPLES / 10
