"""A job that waits is served in order, at once, and costs no pool slot, retry or message."""

import itertools
import statistics

import pytest
from celery import chain, shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import POOLS, TIMEOUT, journal
from tests.support.lines import in_line, wait_for_tickets


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], max_retries=0)
def append(name, gate=None):
    journal.work(name, gate=gate)
    return name


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"], max_retries=0)
def print_page(name):
    journal.work(name)
    return name


@shared_task
def unrelated(value=None, seconds=0):
    journal.work("unrelated", seconds=seconds)
    return value


def labels():
    return [run.label for run in journal.runs() if run.label != "unrelated"]


@pytest.mark.core
@pytest.mark.worker(concurrency=2)
def test_under_wait_all_calls_run_in_order_and_leave_the_pool_to_others(celery_setup):
    results = [append.delay(0, gate="go"), *(append.delay(n) for n in range(1, 30))]

    assert unrelated.delay("ran").get(TIMEOUT) == "ran"
    journal.open("go")
    assert [result.get(TIMEOUT) for result in results] == labels() == list(range(30))
    assert {result.joined for result in results} == {False}
    assert {run.retries for run in journal.runs()} == {0}


@pytest.mark.worker(concurrency=1)
@pytest.mark.parametrize("pool", POOLS)
def test_in_every_pool_waiters_take_no_slot_and_are_woken_in_order(celery_setup, redis_server):
    with hold("printer"):
        results = [print_page.delay(n) for n in range(12)]  # more than it would prefetch
        assert unrelated.delay("ran").get(TIMEOUT) == "ran"
        wait_for_tickets(redis_server.client, 12)
        assert labels() == []

    assert [result.get(TIMEOUT) for result in results] == labels() == list(range(12))
    assert {run.retries for run in journal.runs()} == {0}
    assert {celery_setup.logs().count(f"[{result.id}] received") for result in results} == {1}
    # With no wake-up, each would wait for its worker's next look at the line, a second later.
    hand_offs = [b.start - a.end for a, b in itertools.pairwise(journal.runs()[1:])]
    assert statistics.median(hand_offs) < 0.5


@pytest.mark.worker(count=0, concurrency=2)
def test_the_order_of_arrival_holds_across_two_workers(celery_setup):
    workers = [celery_setup.start_worker(args=["-Q", queue], wait=False) for queue in "ab"]
    for worker in workers:
        worker.wait_ready()
    append.apply_async(("first", "go"), queue="a")
    journal.wait_started()
    queues = "bbabaaabba"
    results = [
        in_line(celery_setup, append.apply_async((n,), queue=queue))
        for n, queue in enumerate(queues)
    ]
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == labels()[1:]
    assert journal.max_overlap() == 1


@pytest.mark.worker(concurrency=1)
def test_a_backlog_of_other_tasks_does_not_starve_the_line(celery_setup, redis_server):
    with hold("printer"):
        results = [print_page.delay(n) for n in range(5)]
        wait_for_tickets(redis_server.client, 5)
        for _ in range(200):
            unrelated.apply_async(kwargs={"seconds": 0.1}, ignore_result=True)
        before = len(journal.runs("unrelated"))

    results[-1].get(TIMEOUT)
    celery_setup.app.control.purge()
    last = journal.runs(4)[0]
    assert sum(run.start < last.start for run in journal.runs("unrelated")) - before < 50


def test_a_countdown_takes_its_place_in_line_when_it_is_due(celery_setup):
    with hold("printer"):
        later = print_page.apply_async(("later",), countdown=1.5)
        in_line(celery_setup, print_page.delay("now"))
        in_line(celery_setup, later)

    later.get(TIMEOUT)
    assert labels() == ["now", "later"]


def test_a_chain_of_jobs_on_one_lock_goes_on_after_waiting(celery_setup, redis_server):
    with hold("printer"):
        result = chain(print_page.s("page"), print_page.s(), unrelated.s()).delay()
        wait_for_tickets(redis_server.client, 1)

    assert result.get(TIMEOUT) == "page"
    assert labels() == ["page", "page"]


@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(worker_eta_task_limit=3, worker_prefetch_multiplier=1)
def test_past_worker_eta_task_limit_the_rest_stay_on_the_broker_and_all_run(celery_setup):
    with hold("printer"):
        results = [print_page.delay(n) for n in range(15)]
        in_line(celery_setup, results[1])
        assert len(celery_setup.queued()) >= 10

    assert [result.get(TIMEOUT) for result in results] == labels() == list(range(15))
    assert unrelated.delay("ran").get(TIMEOUT) == "ran"


@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(worker_prefetch_multiplier=1)
def test_once_its_line_is_gone_a_worker_prefetches_no_more_than_before(celery_setup, redis_server):
    with hold("printer"):
        results = [print_page.delay(n) for n in range(20)]
        wait_for_tickets(redis_server.client, 20)
    results[-1].get(TIMEOUT)

    (stats,) = celery_setup.app.control.inspect(timeout=TIMEOUT, limit=1).stats().values()
    assert stats["prefetch_count"] == 1


@pytest.mark.worker(concurrency=1)
@pytest.mark.parametrize(
    "extra_settings",
    [
        {"task_acks_late": True, "worker_prefetch_multiplier": 1},
        {"worker_disable_prefetch": True},
        {"task_default_rate_limit": "50/s"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_waiters_leave_the_pool_to_others_however_the_worker_takes_messages(celery_setup):
    with hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(3)]
        assert unrelated.delay("ran").get(TIMEOUT) == "ran"

    assert [result.get(TIMEOUT) for result in results] == labels() == [0, 1, 2]


@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(broker_transport_options={"ack_emulation": False})
def test_a_worker_that_cannot_hold_messages_puts_its_waiters_off(celery_setup):
    with hold("printer"):
        results = [print_page.delay(n) for n in range(3)]
        for result in results:
            celery_setup.wait_for_log(f"[{result.id}] received", count=2)
        assert unrelated.delay("ran").get(TIMEOUT) == "ran"
        assert labels() == []

    assert [result.get(TIMEOUT) for result in results] == sorted(labels()) == [0, 1, 2]
    assert {run.retries for run in journal.runs()} == {0}
