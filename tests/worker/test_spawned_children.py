"""A spawned child inherits no memory, and gets the same care from its parent as a forked one."""

import ctypes
import os
import signal
import stat
import sys
from pathlib import Path

import celery
import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.store import store_of
from celery_singleton_lock.worker.pool import workflows
from tests.support import LONG_TTL, TIMEOUT, journal, wait_until
from tests.support.stories import shut_down

SHORT = 3

pytestmark = [
    pytest.mark.skipif(celery.version_info < (5, 7), reason="Celery 5.7 is the first to spawn"),
    pytest.mark.settings(worker_pool_start_method="spawn", worker_proc_alive_timeout=TIMEOUT),
    pytest.mark.worker(concurrency=1),
]


@shared_task(base=SingletonTask, bind=True, locks=["ledger"], lock_ttl=SHORT)
def keeps_the_gil(self, pipe):
    """A call through PyDLL keeps the GIL, and this one lasts until the test opens the pipe."""
    with journal.record():
        os.close(ctypes.PyDLL(None).open(pipe.encode(), os.O_RDONLY))
    return self.lease.held


@shared_task(base=SingletonTask, locks=["ledger"], lock_ttl=LONG_TTL)
def never_ends():
    journal.work("killed", gate="never")


@shared_task(base=SingletonTask, bind=True, locks=["ledger"], spans_workflow=True, max_hold=90)
def host(self):
    return self.replace(hands_on.si())


@shared_task(bind=True)
def hands_on(self):
    return self.replace(guest.si())


@shared_task(base=SingletonTask, locks=["ledger"])
def guest():
    return "let in"


@shared_task(bind=True)
def known_epoch(self):
    return store_of(self.app).server.epoch.decode()


@shared_task(bind=True)
def can_run(self, name):
    """A child can run only the tasks that it knew when it built its tracers."""
    return name in self.app.tasks and self.app.tasks[name].__trace__ is not None


def tables_of(pid):
    """The open files of a process that are tables of leases."""
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link for link in links if "singleton-leases" in os.path.realpath(link)]


def test_a_child_gets_the_epoch_and_the_stamps_and_is_renewed_for(celery_setup, tmp_path):
    # This is the child's first job, and it has not talked to the locks' Redis.
    assert known_epoch.delay().get(TIMEOUT)
    assert all(can_run.delay(name).get(TIMEOUT) for name in workflows.TASKS)
    assert host.delay().get(TIMEOUT) == "let in"

    os.mkfifo(pipe := tmp_path / "pipe")
    result = keeps_the_gil.delay(str(pipe))
    journal.wait_started()
    with pytest.raises(LockUnavailable), hold("ledger", wait=SHORT + 0.5):
        pass
    pipe.open("w").close()

    assert result.get(TIMEOUT) is True
    shut_down(celery_setup.worker)  # After a SIGKILL, billiard's own semaphores would stay.


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_killed_childs_lock_is_freed_and_its_table_goes_with_it(celery_setup):
    parent = celery_setup.worker.pid
    never_ends.delay()
    (run,) = journal.wait_started("killed")
    (table,) = tables_of(parent)
    first = table.stat()
    # With no name in any folder, it is gone with its last process even after a SIGKILL.
    assert (first.st_nlink, stat.S_IMODE(first.st_mode)) == (0, 0o600)

    os.kill(run.pid, signal.SIGKILL)

    with hold("ledger", wait=TIMEOUT) as lease:
        assert lease.held
    assert guest.delay().get(TIMEOUT) == "let in"
    wait_until(lambda: len(tables_of(parent)) == 1, "the dead child's table to be closed")
    assert tables_of(parent)[0].stat().st_ino != first.st_ino
    shut_down(celery_setup.worker)
