"""Cold and soft shutdowns, ``cancel_consumer`` and broadcasts lose no message and stall no line."""

import os
import signal

import pytest
from celery import shared_task
from celery.exceptions import Reject
from celery.signals import celeryd_init, worker_init
from kombu import Queue
from kombu.common import Broadcast

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.main import budget
from celery_singleton_lock.worker.main.line import Line
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.stories import numbers_run, ran_on, values, work

pytestmark = pytest.mark.worker(concurrency=2)


@worker_init.connect
def prepare(sender, **_):
    if sender.app.conf.get("no_bodies"):
        budget.BYTES = budget._LEAST_FOR_BODIES = 0
    if sender.app.conf.get("quits_in_a_tick"):
        Line._found_by_renewal = quit_once_if_told


def quit_once_if_told(line, found_by_renewal=Line._found_by_renewal):
    """Each tick calls this while it has the waiters' mutex."""
    if journal.is_open("quit"):
        journal.close("quit")
        signal.raise_signal(signal.SIGQUIT)
        journal.wait_at("end of the tick")
    return found_by_renewal(line)


@celeryd_init.connect
def listen_to_broadcasts(conf, **_):
    if "BROADCAST" in os.environ:
        conf.task_queues = [Queue("celery"), Broadcast("everyone")]


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], locks=["printer"])
def in_turn(number, rejects=False):
    work(number)
    if rejects:
        raise Reject(requeue=True)
    return number


@shared_task(acks_late=True)
def plain(label):
    return work(label, gate="never")


@shared_task
def fails():
    raise ValueError


@shared_task(base=SingletonTask, locks=["printer"])
def clean_up(request, exc, traceback):
    journal.work("clean up")


@pytest.mark.leaves_keys
@on_brokers("redis", "classic")
def test_a_cold_shutdown_gives_everything_back_without_an_error(celery_setup, broker):
    with hold("printer"):
        wait_in_line(celery_setup, *[in_turn.delay(number) for number in range(3)])
        plain.delay("long")
        journal.wait_started()
        celery_setup.worker.begin_cold_shutdown()
        celery_setup.worker.wait(TIMEOUT)

    broker.wait_for(ready=4, unacknowledged=0)
    assert "AttributeError" not in celery_setup.logs()


@pytest.mark.leaves_keys
@pytest.mark.settings(worker_soft_shutdown_timeout=90)
@on_brokers("redis", "classic")
def test_waiters_and_new_calls_go_on_during_a_soft_shutdown(celery_setup, broker):
    with hold("printer"):
        results = [in_turn.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        plain.delay("long")
        journal.wait_started()
        celery_setup.worker.begin_cold_shutdown()
        celery_setup.wait_for_log("Initiating Soft Shutdown")
        results.append(in_turn.delay(3))
        celery_setup.start_worker()

    assert values(results) == numbers_run() == [0, 1, 2, 3]


quits_in_a_tick = pytest.mark.settings(
    worker_soft_shutdown_timeout=90, worker_enable_soft_shutdown_on_idle=True, quits_in_a_tick=True
)


@quits_in_a_tick
def test_a_change_to_the_line_that_never_ends_does_not_prevent_a_soft_shutdown(celery_setup):
    journal.open("quit")

    celery_setup.wait_for_log("Initiating Soft Shutdown")


@pytest.mark.leaves_keys
@quits_in_a_tick
@on_brokers("redis", "classic")
def test_waiters_go_on_if_a_soft_shutdown_interrupts_a_change_to_the_line(celery_setup, broker):
    with hold("printer"):
        results = [in_turn.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        journal.open("end of the tick")
        journal.open("quit")
        celery_setup.wait_for_log("Initiating Soft Shutdown")
        celery_setup.start_worker()

    assert values(results) == numbers_run() == [0, 1, 2]


@on_brokers("redis", "classic")
def test_cancel_consumer_gives_waiters_back_and_loses_no_call(celery_setup, broker):
    first = celery_setup.worker
    with hold("printer"):
        results = [in_turn.delay(number) for number in range(3)]
        wait_in_line(celery_setup, *results)
        celery_setup.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=TIMEOUT)
        results.append(in_turn.delay(3))  # On Redis, the last BRPOP is still waiting.
        broker.wait_for(ready=4, unacknowledged=0)
    celery_setup.start_worker()

    assert values(results) == numbers_run() == [0, 1, 2, 3]
    assert all(first.hostname() not in ran_on(number) for number in range(4))


def test_a_rejected_message_that_will_not_return_holds_up_nobody(celery_setup):
    in_turn.delay(0, rejects=True)

    assert in_turn.delay(1).get(TIMEOUT) == 1


@pytest.mark.settings(no_bodies=True)
@on_brokers("redis", "classic")
def test_waiters_without_bodies_run_in_order_past_revoked_and_expired_ones(celery_setup, broker):
    with hold("printer"):
        results = [in_turn.apply_async([n], expires=2 if n == 2 else None) for n in range(5)]
        wait_in_line(celery_setup, *results)
        results[3].revoke()
        wait_until(lambda: sum(broker.counts()) == 3, "two to leave")

    assert values([*results[:2], results[4]]) == numbers_run() == [0, 1, 4]


@pytest.mark.worker(count=2, concurrency=1, env={"BROADCAST": "1"})
@on_brokers("classic")
def test_a_broadcast_runs_on_every_worker_and_holds_up_no_later_call(celery_setup, broker):
    celery_setup.app.conf.task_queues = [Queue("celery"), everyone := Broadcast("everyone")]
    in_turn.apply_async([0], exchange=everyone.exchange, queue=everyone)

    journal.wait_ended(0, count=2)
    assert sorted(ran_on(0)) == sorted(worker.hostname() for worker in celery_setup.workers)
    assert in_turn.delay(1).get(TIMEOUT) == 1


@pytest.mark.worker(args=["--queues=other"])
def test_an_errback_that_must_wait_goes_to_the_failed_tasks_queue(celery_setup):
    with hold("printer"):
        fails.apply_async(queue="other", link_error=clean_up.s())
        celery_setup.wait_for_record("waiting")

    journal.wait_ended("clean up")
