"""A worker loses its connection to the broker, with jobs that wait and jobs that run."""

import pytest
from celery import shared_task, signals, states, uuid

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.brokers.rabbitmq import holds
from tests.support import LONG_TTL, TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import is_alive, stored_state, wait_in_line
from tests.support.stories import (
    deliveries,
    numbers_run,
    values,
    wait_for_delivery,
    wait_until_empty,
    work,
)

CONCURRENCY = 2
WINDOW = 2 * CONCURRENCY


@signals.worker_init.connect
def leave_waiters_in_their_queue(sender, **_):
    """Their move to RabbitMQ's holding queue would leave extra room in the window for a moment."""
    if __name__ in sender.app.conf.imports:
        holds.FIRST_HOLD = LONG_TTL


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], locks=["ledger"])
def post(number):
    return work(number)


@shared_task(base=SingletonTask)
def job(label):
    return work(label, gate=label)


@shared_task(base=SingletonTask, acks_late=True)
def acks_late():
    earlier = journal.runs("acks late")
    alone = not any(run.end is None and is_alive(run.pid) for run in earlier)
    journal.work("acks late", gate=None if earlier else "acks late", alone=alone)
    return "done"


@shared_task(acks_late=True)
def ordinary(gate=None):
    return work("ordinary", gate)


def wait_for_reconnection(celery_setup):
    celery_setup.wait_for_log("Connected to", count=2)
    assert ordinary.delay().get(TIMEOUT) == "ordinary"


def fill_the_window(celery_setup, gate):
    """Returns how many of a backlog of ordinary tasks the worker takes, once they have run."""

    def taken():
        return sum(deliveries(celery_setup, result) for result in results)

    results = [ordinary.delay(gate) for _ in range(3 * WINDOW)]
    wait_until(lambda: taken() >= WINDOW, "a full window")
    celery_setup.worker.catch_up()  # It could have taken more meanwhile.
    count = taken()
    journal.open(gate)
    values(results)
    return count


@pytest.mark.worker(concurrency=CONCURRENCY, args=["--prefetch-multiplier=2"])
@pytest.mark.settings(worker_eta_task_limit=25)  # Celery caps its own prefetch count at this.
def test_waiters_keep_their_order_and_take_no_room_in_the_prefetch_window(celery_setup, broker):
    with hold("ledger"):
        results = [post.delay(number) for number in range(20)]
        wait_in_line(celery_setup, *results)
        assert ordinary.delay().get(TIMEOUT) == "ordinary"
        broker.wait_for(ready=0, unacknowledged=20)

        broker.cut()

        wait_for_reconnection(celery_setup)
        wait_for_delivery(celery_setup, *results, count=2)
        results += [post.delay(number) for number in range(20, 25)]
        wait_in_line(celery_setup, *results)
        (stats,) = celery_setup.app.control.inspect(limit=1, timeout=TIMEOUT).stats().values()
        assert stats["prefetch_count"] == WINDOW
        assert fill_the_window(celery_setup, "beside the waiters") == WINDOW

    assert values(results) == list(range(25))
    wait_until_empty(broker)
    assert numbers_run() == list(range(25))
    # The room that was made for the last jobs is taken away only after a moment.
    assert fill_the_window(celery_setup, "after them") <= WINDOW + CONCURRENCY


@pytest.mark.worker(concurrency=3)
@pytest.mark.settings(worker_cancel_long_running_tasks_on_connection_loss=False)
@on_brokers(pytest.param("redis", marks=pytest.mark.core), "classic")
def test_an_acks_late_job_goes_on_and_runs_once(celery_setup, broker):
    result = acks_late.delay()
    journal.wait_started()
    celery_setup.worker.catch_up()

    broker.cut()

    wait_for_reconnection(celery_setup)
    follower = acks_late.apply_async(task_id=uuid())
    wait_in_line(celery_setup, follower)
    if broker.kind == "redis":  # There the worker keeps the message. RabbitMQ sends a copy.
        assert deliveries(celery_setup, result) == 1
    else:
        wait_for_delivery(celery_setup, result, count=2)
    broker.wait_for(ready=0, unacknowledged=2)
    journal.open("acks late")
    assert values([result, follower]) == ["done", "done"]
    wait_until_empty(broker)
    assert len(journal.runs("acks late")) == 1
    assert celery_setup.logs().count("Connected to") == 2


@pytest.mark.leaves_keys  # On Redis, the ordinary message waits for its visibility timeout.
@pytest.mark.settings(worker_cancel_long_running_tasks_on_connection_loss=True)
@on_brokers("redis", "classic", "quorum")
def test_celery_cancels_only_the_jobs_that_are_acks_late(celery_setup, broker):
    """That is as in plain Celery, although the others' messages are not acknowledged either."""
    results = {label: job.delay(label) for label in ("ends meanwhile", "goes on")}
    cancelled = acks_late.delay()
    journal.wait_started(count=3)
    assert ordinary.delay().get(TIMEOUT) == "ordinary"  # By now it knows that they run.
    ordinary.delay("in hand")  # Celery restores its message on the connection that it has closed.
    journal.wait_started("ordinary", count=2)
    broker.wait_for(ready=0, unacknowledged=4)

    broker.proxy.refuse()
    celery_setup.wait_for_log("Cannot connect")
    journal.open("ends meanwhile")
    results["ends meanwhile"].get(TIMEOUT)
    broker.proxy.heal()

    runs = journal.wait_started("acks late", count=2)
    assert [(run.task_id, run.details["alone"]) for run in runs] == [(cancelled.id, True)] * 2
    journal.open_all()
    wait_for_reconnection(celery_setup)
    assert values(results.values()) == list(results)
    broker.wait_for(ready=0, unacknowledged=1 if broker.kind == "redis" else 0)
    for label, result in results.items():
        assert [run.error for run in journal.runs(label)] == [None]
        assert stored_state(result) == states.SUCCESS
    assert not any(celery_setup.records("recovered", task_id=each.id) for each in results.values())
    assert celery_setup.worker.alive
