"""Rates, ``min_interval`` as a rate, and pauses, as short stories on a set clock."""

from dataclasses import replace

import pytest

from celery_singleton_lock import Lock
from celery_singleton_lock.config.locks import UNLIMITED, Rate
from celery_singleton_lock.merging.variants import job_permit_specs
from celery_singleton_lock.store import admin, keys
from tests.support.leaks import library_keys
from tests.support.records import logged
from tests.support.released_store import ReleasedStore, released
from tests.support.stage import JOB, LEASE, kind

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]

API, RATED, TASK = keys.lock("api"), Lock("api", rate="1/s"), keys.whole_task("task")
INTERVAL, EXEMPT = Rate(5), Rate(0)


def arrive(stage, lock=RATED):
    """As in a worker's main process."""
    delivery = stage.receive(stage.message("allow"), lock)
    stage.ask(delivery, reserve=True)
    return delivery


def of_job(stage, message, rate=INTERVAL):
    delivery = stage.receive(message)
    permit_specs = job_permit_specs(message, stage.store.settings, rate)
    delivery.holder = replace(delivery.holder, permit_specs=permit_specs)
    stage.ask(delivery)
    return delivery


def why(delivery):
    return delivery.verdict.cause, delivery.verdict.lasts


def tokens(*deliveries):
    return [each.holder.token for each in deliveries]


def test_only_the_front_of_a_line_is_told_when_to_ask(stage, woken):
    stage.start(stage.message("allow"), RATED)
    stage.wait(0.25)
    first, second, third = (arrive(stage) for _ in range(3))
    assert list(map(why, (first, second, third))) == [("rate", 750), ("rate", 0), ("rate", 0)]
    assert stage.renew_tickets(API) == woken() == []

    stage.wait(0.75)
    assert stage.ask(first, reserve=True) == "reserved"
    assert woken() == tokens(first, second)
    assert stage.ask(first) == "granted"
    assert (stage.ask(second), why(second)) == ("wait", ("rate", 1000))
    stage.finish(second, "discarded")
    assert woken() == tokens(third)


def test_permits_that_waited_for_a_slot_do_not_start_in_a_bunch(stage):
    jobs = [arrive(stage) for _ in range(4)]
    for _ in range(2):
        stage.wait(1)
        called = stage.renew_tickets(API)
    assert sorted(called) == tokens(*jobs[:3])

    assert [stage.ask(job) for job in jobs[:3]] == ["granted", "wait", "wait"]
    stage.wait(1)
    assert stage.renew_tickets(API) == tokens(jobs[1])


def test_a_job_that_came_too_soon_keeps_its_place_whatever_else_it_holds(stage):
    jobs = [stage.receive(stage.message("allow"), f"own {n}", RATED) for n in range(3)]
    for job in jobs:
        stage.ask(job, reserve=True)
    stage.wait(1)
    stage.renew_tickets(API)

    assert [stage.ask(job) for job in jobs[:2]] == ["granted", "wait"]
    assert jobs[1].verdict.lasts  # Only the front of the line is told.


def test_a_turn_that_is_given_up_goes_to_the_next_at_once(stage):
    first, second = arrive(stage), arrive(stage)
    assert (kind(first.verdict), kind(second.verdict)) == ("reserved", "wait")
    stage.finish(first, "discarded")
    assert stage.ask(second) == "granted"


def test_a_burst_is_earned_back_at_the_rate(stage):
    def starts():
        holders = (stage.holder(Lock("api", rate="1/s", burst=3)) for _ in range(5))
        return [kind(stage.store.acquire(each)) for each in holders].count("granted")

    assert starts() == 3
    stage.wait(2)
    assert starts() == 2
    stage.wait(9)
    assert starts() == 3


@pytest.mark.parametrize(("late", "gap"), [(1 / 64, 985), (0.5, 980)])
def test_a_start_that_is_a_little_late_does_not_slow_the_line(stage, late, gap):
    stage.start(stage.message("allow"), RATED)
    first, second = arrive(stage), arrive(stage)
    stage.wait(1 + late)
    assert stage.ask(first) == "granted"
    stage.ask(second)
    assert why(second) == ("rate", gap)


def test_a_limit_applies_beside_the_rate(stage):
    lock = Lock("api", 1, rate="1/s")
    running = stage.start(stage.message("allow"), lock)
    stage.wait(2)
    waiting = arrive(stage, lock)
    assert why(waiting) == (None, 0)
    stage.finish(running)
    assert stage.ask(waiting) == "granted"


def test_a_grant_whose_reply_was_lost_is_one_start(stage):
    first = stage.start(stage.message("allow"), RATED)
    stage.wait(0.5)
    assert stage.ask(first) == "granted"
    second = arrive(stage)
    assert why(second) == ("rate", 1000)

    stage.wait(1)
    assert stage.ask(second) == "granted"
    assert stage.ask(first, ticket_ttl=0) == "wait"  # Its body has still not begun.
    stage.wait(1)
    assert stage.ask(first) == "granted"


def test_a_rate_outlasts_its_holder_and_then_ends_by_itself(stage):
    slow = Lock("api", rate="1/m")
    stage.finish(stage.start(stage.message("allow"), slow))
    stage.wait(59)
    assert kind(stage.store.acquire(stage.holder(slow))) == "wait"
    stage.wait(2 + LEASE)
    assert not stage.client.exists(stage.store.server.key(API))


@pytest.mark.parametrize("policy", ["rerun", "latest", "wait"])
def test_runs_of_a_job_start_an_interval_apart(stage, policy):
    stage.finish(of_job(stage, stage.send(policy)), "failed")
    stage.wait(4)
    second = of_job(stage, stage.send(policy))
    assert why(second) == ("rate", 1000)
    assert [e.cause for e in stage.look() if e.state == "waiting"] == ["min_interval"]
    stage.wait(1)
    assert stage.ask(second) == "granted"


def test_a_replaced_call_does_not_use_up_the_interval(stage):
    stage.finish(of_job(stage, stage.send("latest")))
    older = of_job(stage, stage.send("latest"))
    newer = stage.send("latest")
    stage.wait(5)
    assert stage.renew_tickets() == tokens(older)
    assert stage.ask(older) == "replaced"
    assert kind(of_job(stage, newer).verdict) == "granted"


@pytest.mark.parametrize("policy", ["rerun", "wait"])
def test_an_exempt_call_passes_the_waiters_and_never_overlaps(stage, policy):
    running = of_job(stage, stage.send(policy))
    waiting = of_job(stage, stage.send(policy))
    exempt = of_job(stage, stage.send("wait"), EXEMPT)
    assert kind(exempt.verdict) == "wait"
    stage.finish(running)
    assert stage.renew_tickets() == tokens(exempt)
    assert stage.ask(exempt) == "granted"
    stage.finish(exempt)

    another = of_job(stage, stage.send("wait"), EXEMPT)
    assert kind(another.verdict) == "granted"
    stage.finish(another)
    assert (stage.ask(waiting), why(waiting)) == ("wait", ("rate", 5000))


def test_a_follower_learns_the_outcome_through_an_interval_and_a_pause(stage):
    own, follower = stage.send("rerun"), stage.send("rerun", needs_own_id=True)
    running = of_job(stage, own)
    of_job(stage, stage.send("rerun"))
    admin.pause(stage.store, TASK, None)
    following = of_job(stage, follower)
    stage.finish(running)
    assert stage.renew_tickets() == tokens(following)
    assert stage.ask(following) == "follow"


@pytest.mark.parametrize("record", [API, TASK])
def test_a_pause_holds_back_even_a_reserved_permit_and_leaves_nothing(stage, woken, record):
    lock = Lock("api", shared=True)
    running, reserved = stage.start(stage.message("allow"), lock), arrive(stage, lock)
    admin.pause(stage.store, record, None)
    assert stage.renew(running)
    assert (stage.ask(reserved), why(reserved)) == ("wait", ("paused", 0))
    revoked, given_back = arrive(stage, lock), arrive(stage, lock)
    stage.finish(revoked, "discarded")
    stage.give_back(given_back)
    assert stage.renew_tickets(record) == woken() == []

    assert admin.resume(stage.store, record)
    assert woken() == tokens(reserved)
    assert stage.ask(reserved) == "granted"
    stage.wait(LEASE + 1)  # Both holders die.
    assert not [key for key in library_keys(stage.client) if "api" in key or key.endswith(":all")]


def test_a_pause_for_a_time_ends_by_itself(stage):
    admin.pause(stage.store, TASK, 3)
    waiting = stage.deliver(stage.send())
    stage.wait(2)
    assert stage.renew_tickets(TASK) == []
    stage.wait(2)
    assert stage.renew_tickets(TASK) == tokens(waiting)


def test_a_holder_restores_its_permit_beside_a_pause(stage):
    running = stage.start(stage.send(), "api")
    stage.flush()
    admin.pause(stage.store, API, None)
    assert stage.renew(running)
    assert admin.look(stage.store, [API]).pauses


@pytest.mark.parametrize("is_alive", [True, False])
def test_only_a_live_holder_is_called_hung(stage, caplog, is_alive):
    running = stage.start(stage.send())
    stage.wait(5)
    stage.renew(running)
    stage.wait(7)
    if is_alive:
        stage.renew(running)
    caplog.set_level("WARNING", "celery_singleton_lock")
    for _ in range(10):
        stage.claim(stage.message())
    assert len(logged(caplog, "stuck")) == is_alive
    assert [entry.state for entry in stage.look(JOB)] == ["running"]


def test_a_faster_rate_shortens_what_is_left_of_a_slow_one(stage):
    stage.finish(stage.start(stage.message("allow"), Lock("api", rate="1/h")))

    assert 0 < arrive(stage).verdict.lasts <= 1001


def start_times(stage, woken, calls):
    """Lines up calls with these locks, and lets each ask only when a worker would: once it is
    woken, or its timer is due. Returns the second at which each starts."""
    jobs = [stage.receive(stage.message("allow"), *locks) for locks in calls]
    began, started = stage.now, {}
    timers = dict.fromkeys(jobs, began)
    while timers:
        job = min(timers, key=timers.get)
        stage.wait(max(timers.pop(job) - stage.now, 0))
        if all(stage.ask(job, reserve=each, ticket_ttl=600) != "wait" for each in (True, False)):
            started[job] = stage.now - began
            stage.finish(job)
        elif job.verdict.lasts:
            timers[job] = stage.now + job.verdict.lasts / 1000
        called = woken()
        timers |= {j: stage.now for j in jobs if j.holder.token in called and j not in started}
    return pytest.approx([started.get(job) for job in jobs], abs=0.025)


def test_two_rates_on_one_lock_both_hold(stage, woken):
    both = [Lock("api", rate="2/s"), Lock("api", rate="6/m", burst=4)]

    assert start_times(stage, woken, [both] * 6) == [0, 0.5, 1, 1.5, 10, 20]


@pytest.mark.parametrize(
    ("rates", "seconds"),
    [
        (["1/s", "1/s", "1/s", "20/s"], [0, 1, 2, 3]),
        (["20/s", "1/s", "20/s", "20/s", "1/s"], [0, 1, 2, 2.05, 3.05]),
        (["1/m", "1/m", "1/s", "1/s", "1/m"], [0, 60, 61, 62, 122]),
    ],
    ids=str,
)
def test_a_call_keeps_to_its_own_rate_whatever_others_name(stage, woken, rates, seconds):
    calls = [[Lock("api", rate=rate)] for rate in rates]

    assert start_times(stage, woken, calls) == seconds


def test_another_rate_in_between_gives_no_new_burst(stage):
    def starts(lock):
        return [kind(stage.store.acquire(stage.holder(lock))) for _ in range(5)].count("granted")

    hourly = Lock("api", rate="1/h", burst=4)
    assert starts(hourly) == 4
    starts(RATED)
    stage.wait(2)
    assert starts(RATED) == 1
    stage.wait(2)
    assert starts(hourly) == 0


def test_a_new_rate_at_each_call_does_not_fill_the_record(stage):
    for number in range(1, 60):
        lock = Lock("api", rate=f"{number}/h", burst=100)
        assert kind(stage.store.acquire(stage.holder(lock))) == "granted"

    assert stage.client.hget(stage.store.server.key(API), "state").count('"gap"') < 20


def test_starts_on_workers_of_the_released_version_count_against_the_slower_rate(
    stage, monkeypatch
):
    """That version knows only the slower of two rates."""
    both = [Lock("api", rate="2/s"), Lock("api", rate="6/m", burst=4)]
    old = ReleasedStore(stage.store.settings, monkeypatch)._store

    def ask_as_released():
        locks = released("config.locks")
        need = locks.Need("api", UNLIMITED, rate=locks.Rate(*both[1].rate))
        return old.acquire(released("store").Holder(f"token-{next(stage.names)}", [need], LEASE))

    verdicts = []
    for _ in range(100):
        verdicts += [stage.store.acquire(stage.holder(*both)), ask_as_released()]
        stage.wait(0.625)

    assert 4 + 6 - 1 <= list(map(kind, verdicts)).count("granted") <= 4 + 6 + 1
    assert admin.look_at_all(stage.store).unreadable == []
