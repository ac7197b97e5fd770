"""The order of calls that can be neither merged nor replaced, as short stories on a set clock."""

import pytest

from celery_singleton_lock.store import BadKey, admin, keys
from tests.support.leaks import library_keys
from tests.support.stage import JOB, LEASE, kind

pytestmark = pytest.mark.leaves_keys

MERGING = ["join", "rerun", "latest", "restart"]


def variant(stage, name, policy="latest", **fields):
    return stage.send(policy, variant=name, variants_exclude=True, **fields)


def step(stage, **fields):
    return stage.send("latest", is_step=True, needs_own_id=True, **fields)


def is_held_back(stage, delivery):
    return stage.ask(delivery) == "wait" and delivery.verdict.cause == "order"


def run(stage, delivery):
    assert stage.ask(delivery) == "granted"
    stage.finish(delivery)


def keep_asking(stage, seconds, *deliveries, running=None):
    """As workers do, when each verdict's time is over."""
    for _ in range(seconds // 10):
        stage.wait(10)
        assert not running or stage.renew(running)
        for delivery in deliveries:
            assert stage.ask(delivery) == "wait"
            assert 0 < delivery.verdict.lasts <= LEASE * 1000


@pytest.mark.parametrize("policy", MERGING)
@pytest.mark.parametrize("names", ["abc", [None, "a", "b"], ["a", None, "b"], ["a", "b", None]])
def test_variants_run_in_the_order_of_their_calls_however_they_arrive(stage, woken, policy, names):
    first, second, third = (stage.receive(variant(stage, name, policy)) for name in names)
    assert is_held_back(stage, third)
    assert is_held_back(stage, second)

    run(stage, first)
    assert second.holder.token in woken()
    assert is_held_back(stage, third)
    run(stage, second)
    run(stage, third)
    assert library_keys(stage.client) == []


def test_a_call_that_replaces_another_does_not_take_its_place(stage):
    replaced, south, north = (stage.deliver(m) for m in [variant(stage, n) for n in "nsn"])

    assert [kind(each.verdict) for each in (replaced, south)] == ["replaced", "granted"]
    assert is_held_back(stage, north)


def test_steady_calls_do_not_keep_a_variant_at_the_back(stage):
    running = stage.start(variant(stage, "other"))
    calls = []
    for number in range(4):
        calls.append(stage.deliver(variant(stage, "steady", max_wait=1.5)))
        stage.deliver(variant(stage, f"later {number}"))
        calls = [call for call in calls if stage.ask(call) == "wait"]
        stage.wait(1)
    stage.finish(running)

    assert len(calls) == 2  # One that is overdue, and the newest.


@pytest.mark.parametrize("send", [step, lambda stage: variant(stage, "a")])
def test_the_newest_waits_through_an_older_calls_run_and_its_long_backoff(stage, send):
    older = stage.start(send(stage))
    newest = stage.deliver(stage.send("latest"))
    keep_asking(stage, 60, newest, running=older)
    retry = stage.publish(stage.retry_of(older.message, delay=180))
    stage.finish(older, "discarded")
    keep_asking(stage, 180, newest)

    run(stage, stage.receive(retry))
    run(stage, newest)


def test_the_newest_waits_for_a_step_whose_worker_died(stage):
    message = step(stage, acks_late=True)
    running = stage.start(message)
    newest = stage.deliver(stage.send("latest"))
    keep_asking(stage, 60, newest, running=running)
    stage.wait(LEASE + 4)

    assert is_held_back(stage, newest)
    run(stage, stage.receive(message, is_redelivered=True))
    run(stage, newest)


def test_the_newest_waits_for_a_step_that_waits_for_a_lock(stage):
    holder = stage.start(stage.message("allow"), "disk")
    older, newest = stage.deliver(step(stage), "disk"), stage.deliver(stage.send("latest"))

    keep_asking(stage, 60, older, newest, running=holder)


def test_nobody_waits_for_a_retry_that_is_replaced_or_revoked(stage):
    for is_step in (False, True):
        older = stage.start(variant(stage, "a", is_step=is_step))
        newest = stage.deliver(variant(stage, "a"))
        stage.publish(stage.retry_of(older.message, delay=600))
        stage.finish(older, "discarded")
        if is_step:
            assert is_held_back(stage, newest)
            stage.store.revoke([older.message.id])
        run(stage, newest)


@pytest.mark.parametrize(
    ("policy", "delay", "waits"),
    [("latest", 30, True), ("latest", 3600, False), ("join", 30, False)],
)
def test_only_a_short_countdown_under_latest_holds_up_later_calls(stage, policy, delay, waits):
    planned = variant(stage, "a", policy, delay=delay)
    later = stage.receive(variant(stage, "b", policy))

    assert is_held_back(stage, later) == waits
    if not waits:
        stage.finish(later)
        stage.wait(delay)
        run(stage, stage.receive(planned))


def test_purged_messages_cost_one_lease_together_and_a_failed_publish_nothing(stage):
    for name in "abc":
        variant(stage, name)
    stage.wait(100)
    waiting = stage.receive(variant(stage, "d"))
    assert is_held_back(stage, waiting)
    stage.wait(LEASE + 0.5)
    run(stage, waiting)

    unsent = stage.message("latest", is_step=True)
    stage.claim(unsent)
    stage.store.finish(None, unsent, "withdrawn")
    run(stage, stage.receive(step(stage)))


@pytest.mark.parametrize("purged", [1, 3])
def test_calls_that_replace_each_other_wait_one_lease_together_for_purged_ones(stage, purged):
    for _ in range(purged):
        stage.send("restart", is_step=True)
    stage.wait(100)
    for _ in range(3):
        assert is_held_back(stage, stage.receive(stage.send("restart")))
        stage.wait(4)

    run(stage, stage.receive(stage.send("restart")))


def test_a_call_made_after_the_one_that_began_to_wait_gets_a_lease_of_its_own(stage):
    step(stage)  # It is purged.
    first_to_wait, slow, last = (stage.receive(step(stage)) for _ in range(3))
    stage.wait(100)
    assert is_held_back(stage, first_to_wait)
    stage.finish(first_to_wait, "discarded")
    stage.wait(LEASE + 0.5)

    assert is_held_back(stage, last)
    run(stage, slow)
    run(stage, last)


def test_a_call_that_is_replaced_while_it_waits_for_earlier_ones_is_woken(stage, woken):
    stage.start(step(stage))
    waiting = stage.receive(stage.send("latest"))
    assert is_held_back(stage, waiting)
    woken()

    step(stage)

    assert woken() == [waiting.holder.token]
    assert stage.ask(waiting) == "replaced"


@pytest.mark.parametrize(("policy", "waits"), [("latest", True), ("join", False)])
def test_where_no_worker_can_be_woken_only_latest_keeps_the_order(stage, policy, waits):
    variant(stage, "a", policy)
    later = stage.receive(variant(stage, "b", policy), was_republished=True)
    assert is_held_back(stage, later)

    later.holder.waiter = None
    assert (stage.ask(later, ticket_ttl=0) == "wait") == waits


def test_a_delivery_that_dies_before_it_has_its_locks_leaves_no_place(stage):
    stage.finish(stage.receive(variant(stage, "a", "join")), "died")

    assert library_keys(stage.client) == []


def test_a_claim_whose_reply_was_lost_takes_one_place(stage):
    message = stage.message("latest", is_step=True)
    stage.store.claim(message)
    stage.publish(message)

    assert stage.client.zcard(stage.store.server.key(keys.order(JOB))) == 1


def test_the_sweep_keeps_an_order_for_as_long_as_it_is_in_use(stage):
    step(stage)
    key = stage.store.server.key(keys.order(JOB))

    list(admin.sweep(stage.store))
    assert stage.client.exists(key)
    stage.client.delete(stage.store.server.key(JOB))
    list(admin.sweep(stage.store))
    assert not stage.client.exists(key)


def test_a_damaged_order_is_named(stage):
    message = step(stage)
    stage.client.zadd(stage.store.server.key(keys.order(JOB)), {"[1": 0})

    with pytest.raises(BadKey, match="'order'"):
        stage.deliver(message)
