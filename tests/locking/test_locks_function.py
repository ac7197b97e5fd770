"""``locks=`` a function: asked once for each message, and never in a worker's main process."""

import os

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, Lock, SingletonTask, hold
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_in_line

pytestmark = pytest.mark.worker(concurrency=3)


def by_plan(customer):
    journal.work("asked", lease="none: this is no body")
    return Lock(f"{{api}}:{customer}", limit=2 if customer == "pro" else 1)


@shared_task(base=SingletonTask, locks=by_plan)
def fetch(customer, page=0):
    journal.work(customer, gate="go")


@shared_task(base=SingletonTask, locks=lambda items: (f"item:{item}" for item in items))
def ship(items):
    return items


@shared_task(base=SingletonTask, locks=lambda given: given)
def echo(given):
    pass


def test_limits_follow_the_function_which_a_duplicate_and_a_waiter_do_not_ask_again(celery_setup):
    results = [fetch.delay(customer, page) for customer in ("pro", "free") for page in range(3)]
    assert fetch.delay("pro", 0).joined
    wait_in_line(celery_setup, results[2], *results[4:])
    journal.wait_started("pro", count=2)
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == [None] * 6
    assert (journal.max_overlap("pro"), journal.max_overlap("free")) == (2, 1)
    assert [run.pid for run in journal.runs("asked")] == [os.getpid()] * 6


def test_for_a_message_that_was_sent_by_name_the_pool_asks_once(celery_setup):
    journal.open("go")
    with hold("{api}:free"):  # Names are literal.
        result = celery_setup.app.send_task(fetch.name, ["free"])
        wait_in_line(celery_setup, result)

    result.get(TIMEOUT)
    (asked,) = journal.runs("asked")
    assert asked.pid not in (os.getpid(), celery_setup.worker.pid)


def test_each_item_of_a_list_has_its_lock(celery_setup):
    with hold("item:2"):
        waits = ship.delay([1, 2])
        wait_in_line(celery_setup, waits)
        assert [ship.delay(items).get(TIMEOUT) for items in ([3, 4], [])] == [[3, 4], []]

    assert waits.get(TIMEOUT) == ship([1, 2]) == [1, 2]


@pytest.mark.parametrize("given", [7, [7], ["a"] * 101], ids=["number", "in a list", "too many"])
def test_what_is_no_list_of_locks_fails_the_call_and_leaves_nothing(app, given):
    with pytest.raises(ConfigurationError, match="locks function"):
        echo.delay(given)
