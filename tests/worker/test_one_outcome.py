"""A message has one outcome, also when the broker has a copy of it while its job runs."""

import os
import signal
import time

import pytest
from celery import shared_task
from celery.signals import worker_init

from celery_singleton_lock import SingletonTask
from celery_singleton_lock.worker.brokers.copies import MessageCopy
from celery_singleton_lock.worker.brokers.rabbitmq import holds, moved
from tests.support import TIMEOUT, journal, short_lease, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_until_settled
from tests.support.leaks import library_keys
from tests.support.stories import wait_until_empty


@worker_init.connect
def renew_messages_early(sender, **_):
    if __name__ in sender.app.conf.imports:
        holds.FIRST_HOLD_IF_RUNNING = 1


@shared_task(base=SingletonTask)
def usual(label):
    journal.work(label, gate=label)


@shared_task(base=SingletonTask, acks_late=True)
def late(label):
    journal.work(label, gate=label)


@shared_task(base=SingletonTask, acks_late=True, max_hold=2, on_lock_lost="continue")
def goes_on(label):
    journal.work(label, gate=label)


@shared_task
def errback(request, exc, traceback):
    journal.work(f"{request.args[0]} failed", error=type(exc).__name__)


@shared_task
def callback(_):
    journal.work("callback")


def errors(label):
    return [run.details["error"] for run in journal.runs(f"{label} failed")]


@pytest.mark.worker(concurrency=5)
@on_brokers("classic")
def test_the_copy_that_renews_a_long_jobs_message_never_acts_while_its_worker_lives(
    celery_setup, broker, redis_server
):
    def all_that_run_have_copies():
        """On a slow machine, the time limit can end its job before the last copy is made."""
        running = len(results) - bool(errors("too long"))
        return broker.control.counts(broker.vhost, "celery.singleton") == (0, running)

    tasks = {"killed": usual, "killed late": late, "terminated": usual, "unlocked": goes_on}
    results = {
        name: task.apply_async([name], link_error=errback.s()) for name, task in tasks.items()
    }
    results["too long"] = late.apply_async(["too long"], link_error=errback.s(), time_limit=3)
    wait_until(all_that_run_have_copies)

    for label in ("killed", "killed late"):
        os.kill(journal.wait_started(label)[0].pid, signal.SIGKILL)
    results["terminated"].revoke(terminate=True)
    journal.wait_ended("terminated")
    celery_setup.wait_for_record("lost", task_id=results["unlocked"].id)
    for label in ("killed", "killed late", "too long"):
        journal.wait_ended(f"{label} failed")
    journal.open("unlocked")

    assert results["unlocked"].get(TIMEOUT) is None
    wait_until_empty(broker)
    wait_until_settled(redis_server)
    assert {label: len(journal.runs(label)) for label in results} == dict.fromkeys(results, 1)
    assert errors("killed") == errors("killed late") == ["WorkerLostError"]
    assert (set(errors("too long")), errors("unlocked")) == ({"TimeLimitExceeded"}, [])


@short_lease
@pytest.mark.worker(concurrency=2)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_that_was_taken_for_dead_keeps_its_outcome_to_itself(celery_setup, redis_server):
    frozen = celery_setup.worker
    result = usual.apply_async(["job"], link=callback.s(), link_error=errback.s())
    journal.wait_started("job")
    celery_setup.start_worker()
    frozen.freeze()
    journal.wait_ended("job failed")
    journal.open("job")
    frozen.thaw()

    frozen.wait_for_record("copy", task_id=result.id)
    wait_until_settled(redis_server)
    assert (errors("job"), journal.runs("callback")) == (["JobLost"], [])


@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(singleton_lock_ttl=6)  # After half a lease, a marker stays anyway.
@pytest.mark.settings(worker_enable_remote_control=False)  # Kombu would block the loop for it.
@on_brokers("redis", "classic")
def test_a_job_whose_acknowledgement_a_silent_link_has_swallowed_runs_once(
    celery_setup, broker, lock_server
):
    def markers():
        return lock_server.client.keys("*:ran:call:*")

    journal.open("heard")
    usual.delay("heard").get(TIMEOUT)
    wait_until(lambda: not library_keys(lock_server.client) and not markers(), "a confirmation")

    result = usual.delay("unheard")
    journal.wait_started("unheard")
    broker.proxy.blackhole()
    journal.open("unheard")
    result.get(TIMEOUT)
    time.sleep(2.5)  # No pause may take the place of the confirmation.
    assert markers()
    celery_setup.worker.kill()
    broker.proxy.refuse()
    broker.proxy.heal()

    celery_setup.start_worker().wait_for_record("copy", task_id=result.id)
    assert len(journal.runs("unheard")) == 1


@pytest.mark.leaves_keys
@pytest.mark.worker(count=0)
@pytest.mark.settings(singleton_lock_ttl=30)  # After half a lease, a marker stays anyway.
@on_brokers("classic")
def test_a_job_runs_once_if_the_worker_that_moved_it_dies_before_its_ack(
    celery_setup, broker, lock_server
):
    """The test plays that worker, which could not reach Redis to leave a marker either."""
    journal.open("moved")
    journal.open("next")
    result = usual.delay("moved")
    with celery_setup.app.connection_for_write() as connection:
        original = wait_until(lambda: connection.default_channel.basic_get("celery"), "the message")
        header = moved.header_for(original, "dying@worker")
        MessageCopy.of(original, "celery", header).publish(connection, TIMEOUT)
        celery_setup.start_worker()
        result.get(TIMEOUT)

        later = usual.delay("next")
        later.get(TIMEOUT)
        # The later job's marker is written as its record goes, and deleted after the first's.
        wait_until(lambda: not lock_server.client.keys("*:job:*"), "both jobs to end")
        marker = f"*:ran:call:{later.message.call}"
        wait_until(lambda: not lock_server.client.keys(marker), "markers to be deleted")

    celery_setup.wait_for_record("copy", task_id=result.id)
    assert len(journal.runs("moved")) == 1
