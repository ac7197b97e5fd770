"""Ways of running Celery and its callers that differ from the usual in one respect."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from celery import Task, shared_task

from celery_singleton_lock import Lock, SingletonTask, hold
from harness.binaries import ROOT
from tests.support import TIMEOUT, journal, wait_until
from tests.support.lines import in_line


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["item:{number}"])
def process(number, gate=None):
    journal.work(number, gate=gate)


@shared_task(base=SingletonTask, on_duplicate="allow", locks=[Lock("catalog", shared=True)])
def read():
    journal.work("read", gate="go")


class SendsOnCommit(Task):
    rolled_back = False

    def apply_async(self, *args, **kwargs):
        return None if self.rolled_back else super().apply_async(*args, **kwargs)


@shared_task(base=type("Both", (SingletonTask, SendsOnCommit), {}))
def deferred():
    return "ran"


# It only disables the hooks: after a bare fork(), CPython hangs if a thread was awaiting the GIL.
FORKS_LIKE_UWSGI = """
import json, os, sys, time
os.register_at_fork = lambda **hooks: None
from celery import Celery
from celery_singleton_lock import hold

app = Celery(broker=sys.argv[1])
app.conf.singleton_lock_ttl = 6
with hold("before the fork"):
    pass
child = os.fork() == 0
with hold(f"after:{child}") as lease:
    unrenewed, deadline = lease.give_up_at, time.monotonic() + 10
    while lease.give_up_at == unrenewed and time.monotonic() < deadline:
        time.sleep(0.02)
    is_kept = lease.give_up_at > unrenewed and lease.held
    os.write(1, json.dumps(is_kept).encode() + b" ")  # one write: both end at once
os._exit(0) if child else os.wait()
"""


def test_a_process_forked_without_pythons_hooks_keeps_its_own_lease(redis_server):
    command = [sys.executable, "-c", FORKS_LIKE_UWSGI, redis_server.url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=TIMEOUT, check=True)

    assert list(map(json.loads, done.stdout.split())) == [True, True]


def test_a_call_that_a_base_class_did_not_send_is_not_joined(celery_setup, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SendsOnCommit, "rolled_back", True)
        assert deferred.delay() is None

    assert deferred.delay().get(TIMEOUT) == "ran"


@pytest.mark.worker(concurrency=1, args=["--max-tasks-per-child=1"])
def test_the_main_process_idles_after_its_wake_up_connection_is_cut(celery_setup, lock_server):
    process.delay(1).get(TIMEOUT)
    process.delay(2).get(TIMEOUT)  # in a child that has inherited that connection
    process.delay(3, gate="go")
    journal.wait_started(3)
    main = psutil.Process(celery_setup.worker.pid)

    lock_server.client.client_kill_filter(_type="pubsub")

    wait_until(lock_server.client.pubsub_channels, "a new subscription")
    wait_until(lambda: main.cpu_percent(1) < 10, "the main process to idle", timeout=10)


@pytest.mark.worker(args=["--autoscale=4,1"])
def test_autoscale_grows_for_jobs_that_leave_the_line(celery_setup):
    with hold("catalog"):
        for _ in range(4):
            in_line(celery_setup, read.delay())

    wait_until(lambda: len(journal.running()) > 1, "readers at once", timeout=15)


def start_on_a_backlog(celery_setup, lock_proxy, jobs):
    """The worker takes the jobs while Redis is down, and starts the first once it is back."""
    lock_proxy.refuse()
    for number in range(jobs):
        in_line(celery_setup, process.delay(number, gate="go"))
    lock_proxy.heal()
    journal.wait_started()


@pytest.mark.worker(concurrency=1, args=["--prefetch-multiplier=1"])
def test_a_worker_gives_back_the_backlog_that_it_took_during_an_outage(celery_setup, lock_proxy):
    start_on_a_backlog(celery_setup, lock_proxy, jobs=12)

    celery_setup.start_worker(concurrency=4)

    journal.wait_started(count=5)


@pytest.mark.leaves_keys
@pytest.mark.worker(pool="solo")
def test_a_solo_worker_stops_between_jobs_that_are_all_due(celery_setup, lock_proxy):
    start_on_a_backlog(celery_setup, lock_proxy, jobs=5)

    celery_setup.worker.signal(signal.SIGTERM)
    celery_setup.wait_for_log("Warm shutdown")
    journal.open("go")
    celery_setup.worker.wait()

    assert len(journal.runs()) == 1
