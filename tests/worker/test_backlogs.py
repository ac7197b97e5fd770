"""Many waiters have their turn at once. They start in order, and the pool is not kept waiting."""

import pytest
from celery import shared_task, signals

from celery_singleton_lock import Lock, SingletonTask, hold
from celery_singleton_lock.store import loop_store
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.command_line import cli
from tests.support.lines import in_line, wait_for_tickets
from tests.support.stories import numbers_run, wait_until_empty

pytestmark = [pytest.mark.worker(concurrency=1), pytest.mark.settings(test_patient_loop=True)]

#: More than a worker keeps for its own pool.
COUNT = 300


@signals.worker_init.connect
def wait_for_slow_replies(sender, **_):
    """The loop takes a reply that is a quarter of a second late for an outage. A job that arrives
    then draws its ticket in the main process, perhaps before an earlier one does in the pool."""
    if sender.app.conf.get("test_patient_loop"):
        loop_store._SHORTEST_WAIT = loop_store._LONGEST_WAIT = TIMEOUT


@shared_task(base=SingletonTask, name="backlog.mail", ignore_result=True)
def mail(number):
    journal.work(number, gate="go")


@shared_task(base=SingletonTask, locks=[Lock("ledger", shared=True)], ignore_result=True)
def read(number):
    journal.work(number, gate="go")


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"])
def print_page(number):
    return number


@on_brokers("redis", "classic")
def test_calls_that_were_paused_start_in_order_and_most_wait_on_the_broker(
    celery_setup, broker, redis_server
):
    cli(celery_setup.app, "pause", mail.name)
    for number in range(COUNT):
        mail.delay(number)
    if broker.kind != "redis":  # A message that is on its way to the holding queue has no place.
        wait_until(lambda: broker.control.counts(broker.vhost, "celery") == (0, 0), interval=0.2)
    wait_for_tickets(redis_server.client, COUNT)

    cli(celery_setup.app, "resume", mail.name)
    wait_until(lambda: broker.ready() > COUNT / 3, lambda: f"more than {broker.ready()} to return")
    journal.open("go")

    journal.wait_ended(count=COUNT)
    wait_until_empty(broker)
    assert numbers_run() == list(range(COUNT))


def test_the_readers_behind_a_writer_start_in_order(celery_setup, redis_server):
    journal.open("go")
    with hold("ledger"):
        for number in range(COUNT // 2):
            read.delay(number)
        wait_for_tickets(redis_server.client, COUNT // 2)

    journal.wait_ended(count=COUNT // 2)
    assert numbers_run() == list(range(COUNT // 2))


def test_tickets_that_an_old_snapshot_brings_back_do_not_each_stall_the_line(
    celery_setup, redis_server
):
    client, line = redis_server.client, "{singleton}:1:line:lock:printer"
    with hold("printer"):
        results = [print_page.delay(number) for number in range(40)]
        wait_for_tickets(client, 40)
        saved = dict(client.zrange(line, 0, -1, withscores=True))
    results[-1].get(TIMEOUT)

    with hold("printer"):
        last = in_line(celery_setup, print_page.delay("last"))
        client.zadd(line, saved)

    assert last.get(TIMEOUT) == "last"  # The keeper's rounds alone would take over 40 s.
