"""A body that loses its lock is told so, in time, and only while it is the body."""

import time

import pytest
from celery import shared_task

from celery_singleton_lock import LockLost, SingletonTask, hold, signals
from tests.support import POOLS, TIMEOUT, journal, short_lease, wait_until
from tests.support.leaks import library_keys

INTERRUPTED_POOLS = [pool for pool in POOLS if pool != "threads"]

pytestmark = pytest.mark.worker(concurrency=2)


@signals.lock_lost.connect
def note_loss(sender, task_id, reason, **_):
    if sender and sender.name.startswith(__name__):
        journal.work("lock_lost", job=task_id, reason=reason)


@shared_task(base=SingletonTask, bind=True)
def blocked(self, checks=False):
    with journal.record():
        while checks:
            self.lease.check()
            time.sleep(0.02)
        time.sleep(100)


@shared_task(base=SingletonTask, bind=True, locks=["ledger"])
def describe_lease(self):
    self.lease.check()
    return {"fence": self.lease.fence, "held": self.lease.held}


@shared_task(base=SingletonTask, bind=True, on_lock_lost="continue")
def carries_on(self):
    with journal.record():
        wait_until(lambda: not self.lease.held, "the lease to end")
        journal.wait_at("go")
    with pytest.raises(LockLost):
        self.lease.check()
    return "finished"


@shared_task(base=SingletonTask, max_hold=1, locks=["ledger"])
def capped(gate="never"):
    journal.work("capped", gate=gate)
    return "finished"


@shared_task(base=SingletonTask, locks=["ledger"])
def post(gate=None):
    journal.work("post", gate=gate)
    return "posted"


@shared_task(base=SingletonTask, max_hold=1, locks=["ledger"])
def deaf():
    try:
        journal.work("deaf", gate="never")
    except LockLost:
        journal.work("after the loss", gate="go")


@shared_task(base=SingletonTask, bind=True, autoretry_for=(LockLost,), default_retry_delay=0)
def retried(self):
    journal.work(gate=None if self.request.retries else "never")
    return self.request.retries


class SlowToFinish(SingletonTask):
    def on_success(self, retval, task_id, args, kwargs):
        with journal.record("hook"):
            self.lease.started -= self.max_hold  # So max_hold passes here, and never in the body.
            journal.wait_at("go")


@shared_task(base=SlowToFinish, max_hold=1000)
def slow_to_finish():
    return "finished"


class Watched(SingletonTask):
    def on_success(self, *_):
        journal.work("outside", seconds=0.03)

    on_failure = on_success


@shared_task(base=Watched, max_hold=0.1)
def borderline(seconds):
    time.sleep(seconds)


@shared_task
def bystander():
    journal.work("outside", seconds=0.03)


# Cut off


@pytest.mark.parametrize(
    ("pool", "fault"), [*((pool, "blackhole") for pool in POOLS), ("prefork", "refuse")]
)
@pytest.mark.settings(singleton_lock_ttl=7)  # The body has a fifth of this to stop.
def test_a_holder_that_is_cut_off_stops_before_its_lease_ends(
    celery_setup, lock_server, lock_proxy, pool, fault
):
    result = blocked.delay(checks=pool == "threads")
    journal.wait_started()
    getattr(lock_proxy, fault)()
    (key,) = library_keys(lock_server.client)
    lease_ends = time.monotonic() + lock_server.client.pttl(key) / 1000

    (run,) = journal.wait_ended("job")
    assert run.error == "LockLost"
    assert run.end < lease_ends

    lock_proxy.heal()
    with pytest.raises(LockLost, match="Redis"):
        result.get(TIMEOUT)
    assert [loss.details["job"] for loss in journal.wait_ended("lock_lost")] == [result.id]


@pytest.mark.settings(singleton_lock_ttl=5)
def test_an_outage_well_within_the_lease_goes_unnoticed(celery_setup, lock_proxy):
    result = post.delay(gate="go")
    journal.wait_started()
    lock_proxy.refuse()
    celery_setup.wait_for_record("unavailable")
    lock_proxy.heal()
    time.sleep(5)
    journal.open("go")

    assert result.get(TIMEOUT) == "posted"
    assert journal.runs("lock_lost") == []


@pytest.mark.core
@short_lease
def test_autoretry_runs_a_job_again_that_lost_its_lock(celery_setup, lock_proxy):
    result = retried.delay()
    journal.wait_started()
    lock_proxy.refuse()
    journal.wait_ended("job")
    lock_proxy.heal()

    assert result.get(TIMEOUT) == 1
    lost, again = journal.runs("job")
    assert (lost.error, again.error) == ("LockLost", None)
    assert lost.fence < again.fence


@short_lease
def test_with_continue_the_body_is_told_but_not_interrupted(celery_setup, lock_proxy):
    result = carries_on.delay()
    journal.wait_started()
    lock_proxy.refuse()
    journal.wait_ended("lock_lost")
    celery_setup.wait_for_record("lost")
    lock_proxy.heal()
    journal.open("go")

    assert result.get(TIMEOUT) == "finished"


@short_lease
def test_a_thawed_holder_is_stopped_and_leaves_its_successor_alone(celery_setup):
    first = post.delay(gate="never")
    journal.wait_started()
    celery_setup.worker.freeze()

    with hold("ledger", wait=TIMEOUT, ttl=100) as lease:
        celery_setup.worker.thaw()
        with pytest.raises(LockLost):
            first.get(TIMEOUT)
        second = post.delay()
        celery_setup.wait_for_record("waiting", task_id=second.id)
        (run,) = journal.runs("post")
        assert run.fence < lease.fence
    assert second.get(TIMEOUT) == "posted"


# The lease


@pytest.mark.core
@short_lease
def test_the_fence_grows_with_every_grant_even_after_redis_forgets(celery_setup, lock_server):
    leases = [describe_lease.delay().get(TIMEOUT) for _ in range(3)]
    lock_server.restart()
    leases += [describe_lease.delay().get(TIMEOUT) for _ in range(2)]

    fences = [lease["fence"] for lease in leases]
    assert fences == sorted(set(fences))
    assert {(type(lease["fence"]), lease["held"]) for lease in leases} == {(int, True)}


# max_hold


@pytest.mark.core
def test_max_hold_stops_a_hung_body_before_the_next_starts(celery_setup):
    hung = capped.delay()
    journal.wait_started()

    assert post.delay().get(TIMEOUT) == "posted"
    with pytest.raises(LockLost, match="max_hold"):
        hung.get(TIMEOUT)
    assert journal.runs("capped")[0].end < journal.runs("post")[0].start
    assert capped.delay(gate=None).get(TIMEOUT) == "finished"


@pytest.mark.parametrize(
    ("pool", "task"), [("prefork", deaf), ("threads", capped)], ids=["prefork", "threads"]
)
def test_max_hold_frees_the_locks_of_a_body_that_does_not_stop(celery_setup, task):
    task.delay()
    journal.wait_started()

    assert post.delay().get(TIMEOUT) == "posted"
    labels = {"capped", "after the loss"}
    wait_until(lambda: labels & {run.label for run in journal.running()}, "the body to go on")


# Never outside the body


@pytest.mark.parametrize("pool", INTERRUPTED_POOLS)
def test_an_interruption_never_lands_outside_the_body(celery_setup):
    late = slow_to_finish.delay()
    journal.wait_ended("lock_lost")

    journal.open("go")
    assert late.get(TIMEOUT) == "finished"
    assert [run.error for run in journal.wait_ended("hook")] == [None]

    # Bodies that end just before, at and just after the moment of their interruption.
    lengths = [0, *(0.09 + step * 0.01 for step in range(12)), 100]
    sent = [(borderline.delay(seconds), bystander.delay()) for seconds in lengths]

    outcomes = {type(job.get(TIMEOUT, propagate=False)) for job, _ in sent}
    assert outcomes - {type(None)} == {LockLost}  # On a busy machine, even the shortest is late.
    assert [other.get(TIMEOUT) for _, other in sent] == [None] * len(sent)
    assert {run.error for run in journal.wait_ended("outside", 2 * len(sent))} == {None}
