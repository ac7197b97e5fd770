"""In a worker that has a singleton, an ordinary task fares as it does without the library."""

import os
import signal
import threading

import psutil
import pytest
from celery import shared_task
from celery.worker.control import inspect_command

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.stories import wait_for_delivery

pytestmark = pytest.mark.worker(concurrency=1)


@shared_task(base=SingletonTask)
def singleton():
    return threading.active_count()


@shared_task
def ordinary(gate=None):
    journal.work(gate=gate)
    return psutil.Process().num_threads()


@inspect_command()
def jobs_in_children(state):
    return sum(bool(job._write_to) for job in state.consumer.pool._pool._cache.values())


def test_a_child_has_no_thread_of_the_librarys_until_it_takes_a_lock(celery_setup):
    assert ordinary.delay().get(TIMEOUT) == 1
    assert singleton.delay().get(TIMEOUT) > 1


@pytest.mark.settings(singleton_lock_options={"socket_timeout": 4 * TIMEOUT})
def test_a_revoke_does_not_wait_for_a_silent_redis_and_is_noted_later(celery_setup, lock_server):
    lock_server.freeze()
    for task_id in ("first", "second"):
        assert celery_setup.app.control.revoke(task_id, reply=True, limit=1, timeout=TIMEOUT / 2)
    assert ordinary.delay().get(TIMEOUT / 2)
    lock_server.thaw()

    wait_until(lambda: lock_server.client.zcard("{singleton}:1:revoked") == 2, "both to be noted")


@pytest.mark.leaves_keys
@pytest.mark.worker(concurrency=2)
@on_brokers("redis")
def test_at_a_lost_connection_the_pool_remembers_only_singletons(celery_setup, broker):
    def in_children():
        control = celery_setup.app.control
        replies = control.broadcast("jobs_in_children", reply=True, limit=1, timeout=1)
        return replies[0][celery_setup.worker.hostname()] if replies else None

    for _ in range(2):
        ordinary.delay("go")
    children = [run.pid for run in journal.wait_started(count=2)]
    journal.open("go")
    wait_until(lambda: in_children() == 0, "both children to be idle")
    for child in children:  # They will be sent their jobs, and accept none.
        os.kill(child, signal.SIGSTOP)
    wait_for_delivery(celery_setup, ordinary.delay(), singleton.delay())
    wait_until(lambda: in_children() == 2, "both jobs to be sent")
    celery_setup.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=TIMEOUT)

    broker.cut()

    celery_setup.wait_for_log("Connected to", count=2)
    assert wait_until(in_children, "an answer") == 1
