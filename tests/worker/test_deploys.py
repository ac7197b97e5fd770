"""Waiters outlast the worker that had them, and ``"wait"`` keeps the order of the calls."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, TTL, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.lines import LONG_TTL
from tests.support.stories import (
    begin_warm_shutdown,
    numbers_run,
    shut_down,
    values,
    wait_until_empty,
    work,
)

CONCURRENCY = 2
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


def line_up(celery_setup):
    results = [post.delay(number) for number in range(BACKLOG)]
    wait_in_line(celery_setup, *results)
    return results


def assert_each_ran_once_and_in_order(results, broker):
    assert values(results) == list(range(len(results)))
    wait_until_empty(broker)
    assert numbers_run() == list(range(len(results)))


@pytest.mark.worker(pool="prefork", concurrency=1)
@on_brokers("redis", "classic")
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


def test_wait_keeps_its_order_across_a_warm_restart(celery_setup, broker):
    with hold("ledger"):
        results = line_up(celery_setup)
        shut_down(celery_setup.worker)
        results += [post.delay(BACKLOG + number) for number in range(5)]
    celery_setup.start_worker()

    assert_each_ran_once_and_in_order(results, broker)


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
