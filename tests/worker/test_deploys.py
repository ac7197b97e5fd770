"""Waiters outlast the worker that had them, and ``"wait"`` keeps the order of the calls."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, TTL, journal, max_overlap, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.lines import LONG_TTL
from tests.support.stories import (
    begin_warm_shutdown,
    numbers_run,
    ran_on,
    shut_down,
    values,
    wait_until_empty,
    work,
)

CONCURRENCY = 2
PREFETCH_COUNT = 4 * CONCURRENCY
#: More than a worker prefetches.
BACKLOG = 20

pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL),
    pytest.mark.worker(concurrency=CONCURRENCY),
]


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], locks=["ledger"])
def post(number):
    return work(number)


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[])
def in_turn(number):
    return work(number)


@shared_task
def unrelated():
    return work("unrelated", gate="unrelated")


@shared_task(acks_late=True)
def fills_the_window():
    work("window", gate="window")


def line_up(celery_setup):
    results = [post.delay(number) for number in range(BACKLOG)]
    wait_in_line(celery_setup, *results)
    return results


def assert_each_ran_once_and_in_order(results, broker):
    assert values(results) == list(range(len(results)))
    wait_until_empty(broker)
    assert numbers_run() == list(range(len(results)))


def test_waiters_go_on_while_their_worker_drains_an_unrelated_job(celery_setup, broker):
    old = celery_setup.worker
    draining = unrelated.delay()
    journal.wait_started("unrelated")
    with hold("ledger"):
        results = line_up(celery_setup)
        new = celery_setup.start_worker()
        begin_warm_shutdown(old)

    assert_each_ran_once_and_in_order(results, broker)
    assert {name for number in range(BACKLOG) for name in ran_on(number)} == {new.hostname()}
    assert len(journal.running("unrelated")) == 1

    journal.open("unrelated")
    assert draining.get(TIMEOUT) == "unrelated"
    assert old.wait(TIMEOUT) == 0
    wait_until_empty(broker)  # A worker gives back what it still has as it exits.
    assert numbers_run() == list(range(BACKLOG))


@pytest.mark.worker(pool="prefork", concurrency=1)
def test_a_warm_shutdown_frees_the_locks_of_a_message_that_waits_for_a_slot(celery_setup, broker):
    old = celery_setup.worker
    unrelated.delay()
    journal.wait_started("unrelated")
    result = post.delay(0)
    wait_until(lambda: post.lock_status(0).locks.get("ledger"), "the lock to be reserved")
    begin_warm_shutdown(old)
    broker.wait_for(ready=1, unacknowledged=0)
    journal.open("unrelated")
    assert old.wait(TIMEOUT) == 0

    celery_setup.start_worker()
    assert_each_ran_once_and_in_order([result], broker)


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=TTL)
@pytest.mark.parametrize(
    ("broker_server", "sigterm_first"),
    [("redis", False), ("redis", True), ("classic", False), ("quorum", True)],
    indirect=["broker_server"],
)
def test_the_waiters_of_a_killed_worker_all_run_once(celery_setup, broker, sigterm_first):
    old = celery_setup.worker
    unrelated.delay()
    journal.wait_started("unrelated")
    with hold("ledger", ttl=LONG_TTL, wait=TIMEOUT):
        results = line_up(celery_setup)
        if sigterm_first:
            begin_warm_shutdown(old)
        old.kill()
        celery_setup.start_worker()

    assert values(results) == list(range(BACKLOG))
    wait_until_empty(broker)
    assert sorted(numbers_run()) == list(range(BACKLOG))
    assert max_overlap(run for run in journal.runs() if run.label != "unrelated") == 1


def test_wait_keeps_its_order_across_a_warm_restart(celery_setup, broker):
    with hold("ledger"):
        results = line_up(celery_setup)
        shut_down(celery_setup.worker)
        results += [post.delay(BACKLOG + number) for number in range(5)]
    celery_setup.start_worker()

    assert_each_ran_once_and_in_order(results, broker)


def test_a_lost_connection_changes_neither_the_order_nor_the_prefetch_count(celery_setup, broker):
    with hold("ledger"):
        results = line_up(celery_setup)
        broker.cut()
        celery_setup.wait_for_log("Connected to", count=2)
        results += [post.delay(BACKLOG + number) for number in range(5)]

    assert_each_ran_once_and_in_order(results, broker)

    for _ in range(BACKLOG):
        fills_the_window.delay()
    journal.wait_started("window", count=CONCURRENCY)
    wait_until(lambda: broker.unacknowledged() >= PREFETCH_COUNT, "a full window")
    assert celery_setup.app.control.ping(limit=1, timeout=TIMEOUT)  # It could have taken more.
    # The room that was made for the last jobs is taken away only after a moment.
    assert broker.unacknowledged() <= PREFETCH_COUNT + CONCURRENCY


@pytest.mark.worker(count=2)
@on_brokers("redis", "classic", "quorum")
def test_one_callers_calls_run_in_order_on_two_workers(celery_setup, broker):
    assert_each_ran_once_and_in_order([in_turn.delay(number) for number in range(80)], broker)


@on_brokers("redis")
def test_later_calls_wait_for_one_that_is_slow_to_arrive(celery_setup, broker):
    results = [in_turn.apply_async([0], queue="slow"), in_turn.delay(1), in_turn.delay(2)]
    celery_setup.start_worker(args=["--queues=slow"])

    assert_each_ran_once_and_in_order(results, broker)


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=TTL)
@pytest.mark.worker(count=0)
@on_brokers("redis")
def test_calls_that_never_arrive_hold_up_the_rest_for_one_lease(celery_setup, broker):
    lost = TIMEOUT // TTL + 5  # A lease for each of them would be too long.
    for number in range(lost):
        in_turn.delay(-1 - number)
    assert celery_setup.app.control.purge() == lost
    results = [in_turn.delay(number) for number in range(5)]
    celery_setup.start_worker()

    assert_each_ran_once_and_in_order(results, broker)
