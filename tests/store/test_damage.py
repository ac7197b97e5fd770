"""Kinds of damage to a key that are too rare to leave to the fuzzer."""

import json

import pytest

from celery_singleton_lock import Lock
from celery_singleton_lock.config.locks import PermitSpec
from celery_singleton_lock.store import BadKey, admin, keys
from tests.support.command_line import PREFIX
from tests.support.stage import JOB, kind

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]

LOCK = keys.lock("a")


def test_a_message_may_be_named_as_a_records_own_field(stage):
    stage.store.acquire(stage.holder(Lock("a", 2)))
    delivery = stage.receive(stage.message("allow", call="state"), Lock("a", 2))
    stage.ask(delivery, reserve=True)
    stage.give_back(delivery)

    assert kind(stage.store.acquire(stage.holder("a"))) == "wait"
    assert kind(stage.deliver(delivery.message, Lock("a", 2)).verdict) == "granted"


@pytest.mark.parametrize("number", ["1e300", "9000000000000.5", "NaN"])
def test_a_time_that_redis_cannot_take_is_named_and_stops_no_sweep(stage, number):
    stage.client.hset(PREFIX + LOCK, "state", f'{{"ends": {number}, "longest": {number}}}')

    assert admin.look_at_all(stage.store).unreadable == [PREFIX + LOCK]
    assert list(admin.sweep(stage.store)) == [[(LOCK, "foreign")]]


def test_a_damaged_ticket_does_not_spread_to_the_record(stage):
    stage.store.acquire(holder := stage.holder("a"))
    waiter = stage.deliver(stage.message("allow"), "a").holder.waiter
    stage.client.zadd(PREFIX + keys.line(LOCK), {json.dumps(["token", 1, waiter, 7, ""]): 0})

    with pytest.raises(BadKey):
        stage.store.release(holder)
    assert admin.look_at_all(stage.store).unreadable == [PREFIX + keys.line(LOCK)]


def test_a_stored_text_need_not_be_utf8(stage):
    stage.start(stage.send(id="ID"))
    for field, text in stage.client.hgetall(PREFIX + JOB).items():
        stage.client.hset(PREFIX + JOB, field, text.encode().replace(b'"ID"', b'"\xff"'))

    assert stage.claim(stage.message()).id == "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("is_text", [True, False])
def test_a_damaged_index_of_variants_stops_no_call_and_no_look(stage, is_text):
    index = PREFIX + keys.variants(JOB)
    if is_text:
        stage.client.set(index, "text")
    else:
        stage.client.zadd(index, {b"\xff": "inf"})
    stage.send()
    stage.send(variant="tenant")

    snapshot, _ = admin.look_at_job(stage.store, PermitSpec("same", task="task"), [])
    assert len(snapshot.entries) == (1 if is_text else 2)


def test_a_started_run_without_its_messages_name_is_named(stage):
    stage.start(stage.send())
    state = json.loads(stage.client.hget(PREFIX + JOB, "state"))
    del state["started"]["call"]
    stage.client.hset(PREFIX + JOB, "state", json.dumps(state))

    with pytest.raises(BadKey, match="'job'"):
        stage.send()


def test_a_list_in_place_of_names_is_named(stage):
    stage.client.hset(PREFIX + LOCK, "state", '{"ends": 9000000000000, "waiters": [1]}')

    assert admin.look_at_all(stage.store).unreadable == [PREFIX + LOCK]
