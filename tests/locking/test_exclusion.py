"""One at a time, however the message was sent and however long the body lasts."""

import signal
import time

import pytest
from celery import shared_task

from celery_singleton_lock import LockLost, SingletonTask
from tests.support import POOLS, TIMEOUT, TTL, journal, long_lease, short_lease
from tests.support.deliveries import wait_in_line

pytestmark = long_lease


@shared_task(base=SingletonTask)
def job(gate=None):
    journal.work(gate=gate)
    return "done"


@shared_task(base=SingletonTask, lock_ttl=TTL, unique_on=[], on_lock_lost="continue", bind=True)
def stubborn(self, name):
    with journal.record(name):
        journal.wait_at(name)
        return self.lease.held


@shared_task(base=SingletonTask, lock_ttl=TTL, unique_on=[])
def own_ttl(name):
    journal.work(name, gate=name)


@shared_task(base=SingletonTask, unique_on=[], bind=True)
def probe(self):
    self.lease.check()
    with journal.record():
        return self.lease.held


@pytest.mark.core
def test_three_send_task_messages_with_three_free_slots_never_run_at_once(celery_setup):
    results = [celery_setup.app.send_task(job.name, ["go"]) for _ in range(3)]
    (run,) = journal.wait_started()
    wait_in_line(celery_setup, *(result for result in results if result.id != run.task_id))
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == ["done"] * 3
    assert journal.max_overlap() == 1


@pytest.mark.core
@pytest.mark.worker(count=2, concurrency=2)
@pytest.mark.parametrize("pool", POOLS)
@short_lease
def test_a_body_that_lasts_three_leases_and_is_called_throughout_runs_alone(celery_setup, pool):
    results = [job.delay("go")]
    [run] = journal.wait_started()
    while time.monotonic() < run.start + 3 * TTL:
        results += [job.delay("go"), celery_setup.app.send_task(job.name, ["go"])]
        time.sleep(TTL / 4)

    assert len(journal.runs()) == len(journal.running()) == 1
    journal.open("go")
    assert {result.get(TIMEOUT) for result in results} == {"done"}
    assert journal.max_overlap() == 1
    assert journal.runs()[0].error is None


def overtake_while_frozen(celery_setup, task, **worker_options):
    """Freezes the first worker in the run "old", until a second one has started the run "new".

    Only the task's lease may be short. With a short one for the workers, the second would soon take
    the first for dead, and fail the old job with ``JobLost``.
    """
    old = task.delay("old")
    journal.wait_started("old")
    celery_setup.worker.freeze()
    celery_setup.start_worker(**worker_options)
    time.sleep(1.25 * TTL)
    new = task.delay("new")
    journal.wait_started("new")
    return old, new


@pytest.mark.core
@pytest.mark.worker(pool="solo")
def test_a_holder_frozen_past_its_lease_leaves_its_successors_lock_alone(celery_setup):
    sleeper = celery_setup.worker
    old, new = overtake_while_frozen(celery_setup, stubborn, pool="prefork")

    journal.open("old")
    sleeper.thaw()
    assert old.get(TIMEOUT) is False
    sleeper.signal(signal.SIGTERM)
    sleeper.wait()  # so it has made every attempt to release that it ever will

    third = celery_setup.app.send_task(stubborn.name, ["third"])
    wait_in_line(celery_setup, third)
    assert journal.runs("third") == []
    journal.open_all()
    assert new.get(TIMEOUT) is True
    assert journal.runs("new")[0].fence > journal.runs("old")[0].fence


@pytest.mark.worker(pool="solo")
def test_a_holder_that_wakes_after_its_lease_is_told_so(celery_setup):
    sleeper = celery_setup.worker
    old, _ = overtake_while_frozen(celery_setup, own_ttl)

    sleeper.thaw()

    with pytest.raises(LockLost):
        old.get(TIMEOUT)
    assert [run.label for run in journal.running()] == ["new"]


@pytest.mark.leaves_keys
def test_a_tasks_own_lock_ttl_decides_how_long_a_dead_holder_blocks(celery_setup):
    own_ttl.delay("old")
    journal.wait_started("old")
    celery_setup.worker.kill()
    celery_setup.start_worker()
    time.sleep(TTL)

    journal.open("new")
    own_ttl.delay("new").get(TIMEOUT)

    assert len(journal.ended("new")) == 1


def test_every_grant_has_a_greater_fence(celery_setup):
    assert all(probe.delay().get(TIMEOUT) for _ in range(20))

    fences = [run.fence for run in journal.runs()]
    assert len(fences) == 20
    assert fences == sorted(set(fences))


@pytest.mark.core
@short_lease
def test_claims_heartbeats_and_releases_survive_script_flush(celery_setup, redis_server):
    job.delay().get(TIMEOUT)  # by now both sides have loaded their scripts
    redis_server.client.script_flush()
    first = job.delay("go")
    run = journal.wait_started(count=2)[1]

    while time.monotonic() < run.start + 1.5 * TTL:
        redis_server.client.script_flush()
        time.sleep(TTL / 4)
    second = job.delay("go")
    redis_server.client.script_flush()
    journal.open("go")

    assert first.get(TIMEOUT) == second.get(TIMEOUT) == "done"
    assert len(journal.runs()) == 2
    assert "NoScriptError" not in celery_setup.logs()
    assert celery_setup.records("unavailable") == []


def test_scripts_are_called_by_their_hash(celery_setup, lock_server):
    def calls(*commands):
        stats = lock_server.client.info("commandstats")
        return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in commands)

    job.delay().get(TIMEOUT)
    by_hash, by_text = calls("evalsha"), calls("eval", "script|load", "script")
    for _ in range(40):
        job.delay().get(TIMEOUT)

    assert calls("evalsha") - by_hash >= 40
    assert calls("eval", "script|load", "script") - by_text < 40
