"""Waiters leave no pool slot and no lock idle, and start no faster than their task allows."""

import signal
from collections import Counter

import pytest
from celery import shared_task, signals

from celery_singleton_lock import Lock, SingletonTask, hold
from celery_singleton_lock.worker.brokers.rabbitmq import holds
from tests.support import TIMEOUT, journal
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.lines import LONG_TTL
from tests.support.stories import numbers_run, ran_on, values, wait_until_empty, work

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]

RATE = 4


@signals.worker_init.connect
def leave_waiters_in_their_queue(sender, **_):
    """One that is on its way to RabbitMQ's holding queue as its lock frees can be overtaken."""
    if __name__ in sender.app.conf.imports:
        holds.FIRST_HOLD = LONG_TTL


@shared_task(base=SingletonTask, on_duplicate="allow", locks=[Lock("api", limit=6)])
def fetch(number):
    return work(number, gate="go")


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"])
def print_page(number):
    return work(number)


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"], rate_limit=f"{RATE}/s")
def print_slowly(number):
    return work(number)


@shared_task
def unrelated(gate=None):
    return work("unrelated", gate)


def test_workers_that_are_added_share_a_backlog(celery_setup, broker):
    results = [fetch.delay(number) for number in range(30)]
    journal.wait_started(count=2)
    for _ in range(2):
        celery_setup.start_worker()

    running = Counter(run.details["worker"] for run in journal.wait_started(count=6))
    assert running == {worker.hostname(): 2 for worker in celery_setup.workers}

    journal.open("go")
    assert values(results) == list(range(30))
    wait_until_empty(broker)
    assert sorted(numbers_run()) == list(range(30))
    assert journal.max_overlap() == 6


@pytest.mark.worker(concurrency=1)
def test_a_job_whose_worker_is_busy_at_its_turn_starts_on_an_idle_one(celery_setup, broker):
    with hold("printer"):
        results = [print_page.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        unrelated.delay(gate="go")
        journal.wait_started("unrelated")
        idle = celery_setup.start_worker()

    assert values(results) == [0, 1, 2]
    assert len(journal.running("unrelated")) == 1
    journal.open("go")
    wait_until_empty(broker)
    assert numbers_run() == [0, 1, 2]
    assert [ran_on(number) for number in range(3)] == [[idle.hostname()]] * 3


def test_more_waiters_than_are_prefetched_form_a_line_that_other_tasks_pass(celery_setup, broker):
    with hold("printer"):
        results = [print_page.delay(number) for number in range(30)]

        assert values([unrelated.delay() for _ in range(10)]) == ["unrelated"] * 10
        wait_in_line(celery_setup, *results)
        assert numbers_run() == []

    assert values(results) == list(range(30))
    wait_until_empty(broker)
    assert numbers_run() == list(range(30))


@on_brokers("redis", "classic", "quorum")
def test_a_rate_limit_holds_for_the_starts_of_jobs_that_waited(celery_setup, broker):
    count = 8
    with hold("printer"):
        results = [print_slowly.delay(number) for number in range(count)]
        wait_in_line(celery_setup, *results)

    assert values(results) == list(range(count))
    first, *_, last = journal.runs()
    # Half, because a busy machine can delay the first body more than the last.
    assert last.start - first.start > (count - 1) / RATE / 2


@pytest.mark.worker(pool="solo")
@on_brokers("redis", "classic")
def test_a_solo_worker_in_a_long_job_leaves_its_waiters_to_an_idle_one(celery_setup, broker):
    with hold("printer"):
        results = [print_page.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        unrelated.delay(gate="go")
        journal.wait_started("unrelated")
        idle = celery_setup.start_worker(pool="prefork")

    assert values(results) == [0, 1, 2]
    assert [ran_on(number) for number in range(3)] == [[idle.hostname()]] * 3
    journal.open("go")
    idle.signal(signal.SIGTERM)
    idle.wait(TIMEOUT)
    assert values([print_page.delay(3)]) == [3]  # It fetches again.
