"""A pool child's parent covers a ``hold()`` in a task as it covers the task's own locks."""

import os
import signal

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from tests.support import TIMEOUT, TTL, journal
from tests.support.lines import LONG_TTL

pytestmark = pytest.mark.worker(concurrency=1)


def hold_the_ledger():
    with hold("ledger", wait=TIMEOUT) as lease:
        journal.work(gate="go")
        return lease.held


@shared_task(base=SingletonTask)
def in_a_singleton():
    return hold_the_ledger()


@shared_task
def in_a_plain_task():
    return hold_the_ledger()


each_task = pytest.mark.parametrize("name", ["in_a_singleton", "in_a_plain_task"])


def start(name):
    result = globals()[name].delay()
    (run,) = journal.wait_started()
    return result, run.pid


@each_task
@pytest.mark.settings(singleton_lock_ttl=LONG_TTL)
def test_the_lock_of_a_killed_child_frees_long_before_its_lease_ends(celery_setup, name):
    _, child = start(name)
    os.kill(child, signal.SIGKILL)

    with hold("ledger", wait=TIMEOUT) as lease:
        assert lease.held


@each_task
def test_a_frozen_child_keeps_its_lock_past_its_lease(celery_setup, name):
    result, child = start(name)
    os.kill(child, signal.SIGSTOP)

    with pytest.raises(LockUnavailable), hold("ledger", wait=1.75 * TTL):
        pass

    os.kill(child, signal.SIGCONT)
    journal.open("go")
    assert result.get(TIMEOUT) is True
