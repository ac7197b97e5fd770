"""A deploy and a kill on each kind of connection to a broker, with ordinary tasks looking on."""

from collections import Counter

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import LONG_TTL, TIMEOUT, TTL, journal, max_overlap, wait_until
from tests.support.brokers import CONNECTIONS, on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.stories import (
    begin_warm_shutdown,
    numbers_run,
    ran_on,
    values,
    wait_for_delivery,
    wait_until_empty,
    work,
)

#: More than a worker prefetches.
BACKLOG = 12
NUMBERS = list(range(BACKLOG))

pytestmark = pytest.mark.worker(concurrency=2)

on_each_connection = on_brokers(
    *(
        pytest.param(kind, marks=pytest.mark.core) if kind == "sentinel" else kind
        for kind in CONNECTIONS
    )
)


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], locks=["ledger"])
def post(number):
    return work(number)


@shared_task
def ordinary(label, gate=None):
    return work(label, gate)


@shared_task(acks_late=True)
def ordinary_acks_late(label, gate=None):
    return work(label, gate)


def line_up(celery_setup):
    results = [post.delay(number) for number in NUMBERS]
    wait_in_line(celery_setup, *results)
    return results


def ordinary_runs():
    return Counter(run.label for run in journal.runs() if isinstance(run.label, str))


def assert_no_complaint(celery_setup):
    for action in ("plain_path", "broker_write_failed", "bug"):
        assert celery_setup.records(action) == []


@pytest.mark.settings(singleton_lock_ttl=LONG_TTL)
@on_each_connection
def test_a_deploy(celery_setup, broker):
    old = celery_setup.worker
    with hold("ledger"):
        results = line_up(celery_setup)
        draining = [ordinary.delay("early", "go"), ordinary_acks_late.delay("late", "go")]
        journal.wait_started(count=2)
        prefetched = ordinary.delay("prefetched")
        wait_for_delivery(old, prefetched)
        new = celery_setup.start_worker()
        begin_warm_shutdown(old)

    # The waiters go on while their worker drains.
    assert values(results) == NUMBERS
    assert {name for number in NUMBERS for name in ran_on(number)} == {new.hostname()}
    assert ordinary.delay("meanwhile").get(TIMEOUT) == "meanwhile"
    assert len(journal.running()) == 2

    journal.open("go")
    assert values([*draining, prefetched]) == ["early", "late", "prefetched"]
    assert old.wait(TIMEOUT) == 0
    wait_until_empty(broker)  # A worker gives back what it still has as it exits.
    assert numbers_run() == NUMBERS
    assert ordinary_runs() == dict.fromkeys(["early", "late", "prefetched", "meanwhile"], 1)
    assert_no_complaint(celery_setup)


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=TTL)
@on_each_connection
def test_a_kill(celery_setup, broker):
    old, is_rabbit = celery_setup.worker, broker.kind in {"classic", "quorum"}
    with hold("ledger", ttl=LONG_TTL, wait=TIMEOUT):
        results = line_up(celery_setup)
        ordinary.delay("early", "go")
        ordinary_acks_late.delay("late", "go")
        journal.wait_started(count=2)
        broker.wait_for(ready=0, unacknowledged=BACKLOG + 1)
        if broker.kind in {"prefixed", "quorum"}:  # As when a deploy runs out of patience.
            begin_warm_shutdown(old)
        old.kill()
        broker.wait_until_nobody_fetches()
        journal.open("go")
        after = ordinary.delay("after")
        celery_setup.start_worker()

    assert values([*results, after]) == [*NUMBERS, "after"]
    # As in plain Celery, RabbitMQ delivers the acks_late task again at once, and a Redis broker
    # after its visibility timeout.
    broker.wait_for(ready=0, unacknowledged=0 if is_rabbit else 1)
    assert ordinary_runs() == {"early": 1, "late": 2 if is_rabbit else 1, "after": 1}
    assert sorted(numbers_run()) == NUMBERS
    assert max_overlap(run for run in journal.runs() if run.label in NUMBERS) == 1
    assert_no_complaint(celery_setup)


@pytest.mark.settings(singleton_lock_ttl=LONG_TTL)
@on_brokers("sentinel")
def test_waiters_outlast_a_failover_to_a_master_that_lacks_them(celery_setup, broker):
    group = broker.group
    with hold("ledger"):
        results = line_up(celery_setup)
        wait_until(lambda: group.replica.client.hlen("unacked") == BACKLOG, "the replica")
        group.replication.blackhole()
        results += [post.delay(BACKLOG + number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        assert group.replica.client.hlen("unacked") == BACKLOG

        group.master.stop()
        broker.fail_over()

        wait_until(lambda: celery_setup.logs().count("Connected to") == 2, "the new master")

    assert values(results) == numbers_run() == list(range(len(results)))
    assert ordinary.delay("after").get(TIMEOUT) == "after"
    wait_until_empty(broker)
    assert len(numbers_run()) == len(results)
