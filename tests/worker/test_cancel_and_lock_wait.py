"""Cancelling and ``lock_wait`` on real workers. Their rules are tested without one, in
tests/merging/test_cancelling.py and tests/locking/test_lock_wait.py."""

import time

import pytest
from celery import chain, chord, group, shared_task
from celery.exceptions import ChordError, TaskRevokedError

from celery_singleton_lock import JobReplaced, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.ops import cancelling
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.stories import shut_down
from tests.worker.brokers import test_plain_path  # noqa: F401  It reads CHANGE_KOMBU.
from tests.worker.brokers.probe import wait_for_pong

# A cancel is remembered in Redis for weeks.
pytestmark = [pytest.mark.worker(concurrency=2), pytest.mark.leaves_keys]


@shared_task(base=SingletonTask, bind=True, unique_on="name", on_lock_lost="continue")
def export(self, name, is_long=False):
    with journal.record(name):
        try:
            while is_long:
                if self.request.headers.get("checks"):
                    self.lease.check()
                time.sleep(0.02)
        except JobReplaced:
            journal.work(f"{name} stops", gate="stopped")
            raise
    return name


@shared_task(base=SingletonTask, locks=["printer"])
def printing(name):
    journal.work(name)
    return name


@shared_task(base=SingletonTask, on_duplicate="wait")
def in_order(name):
    journal.work(name)


@shared_task
def ordinary(name, gate=None):
    journal.work(name, gate=gate)
    return name


@shared_task(base=SingletonTask, bind=True, spans_workflow=True, max_hold=600)
def spanning(self):
    steps = group(ordinary.si("step", "step"), ordinary.si("beside"))
    return self.replace(steps | ordinary.si("last step"))


def cancel(task, *args):
    identity = task.singleton_options.job_of_call(args, {}).identity
    return [call.was for call in cancelling.cancel_job(task.app, task.name, identity)]


def assert_cancelled(*results):
    for result in results:
        with pytest.raises(TaskRevokedError, match="cancelled"):
            result.get(TIMEOUT)


def stop_a_running_body(celery_setup, **options):
    first = export.apply_async(["running", True], **options)
    journal.wait_started("running")
    joined = export.apply_async(["running"], **options)
    assert cancel(export, "running") == ["running"]
    journal.wait_started("running stops")
    later = export.apply_async(["running"], **options)
    celery_setup.wait_for_record("waiting", task_id=later.id)
    journal.open("stopped")
    assert_cancelled(first, joined)
    assert later.get(TIMEOUT) == "running"
    assert journal.max_overlap("running") == 1


@on_brokers("redis", "classic")
def test_a_job_is_ended_wherever_it_is(celery_setup, broker):
    stop_a_running_body(celery_setup)

    with hold("printer"):
        waiting = printing.delay("waiting")
        chained = chain(printing.si("waiting"), ordinary.si("next")).delay()
        gathered = chord([printing.si("waiting"), ordinary.si("member")], ordinary.si("body"))()
        celery_setup.wait_for_record("waiting", task_name=printing.name, count=3)
        cancel(printing, "waiting")
        assert_cancelled(waiting, chained)
        with pytest.raises((ChordError, TaskRevokedError)):
            gathered.get(TIMEOUT)

    sent = celery_setup.app.send_task(in_order.name, ["counting down"], countdown=3.5)
    celery_setup.wait_for_log(f"{sent.id}] received")
    # Redis dates this message from its age, and so too late by the time that a request takes.
    time.sleep(1)
    cancel(in_order, "counting down")

    workflow = spanning.delay()
    journal.wait_started("step")
    journal.wait_ended("beside")
    assert cancel(spanning) == ["spanning"]
    assert_cancelled(workflow)
    again = spanning.delay()
    celery_setup.wait_for_record("waiting", task_id=again.id)
    journal.open("step")
    assert again.get(TIMEOUT) == "last step"
    assert_cancelled(sent)

    broker.wait_for(ready=0, unacknowledged=0)
    labels = ("waiting", "next", "body", "counting down", "member", "last step")
    assert [len(journal.runs(label)) for label in labels] == [0, 0, 0, 0, 1, 1]
    assert celery_setup.records("bug") == []


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_a_body_is_stopped_in_other_pools(celery_setup, pool):
    stop_a_running_body(celery_setup, headers={"checks": pool == "threads"})
    end_countdowns(celery_setup)
    assert celery_setup.records("bug") == []


@shared_task(base=SingletonTask, bind=True, spans_workflow=True, max_hold=600, unique_on=[])
def two_steps(self, last=None, **options):
    if not last:
        return "no workflow"
    return self.replace(ordinary.si("first") | ordinary.si(last, last).set(**options))


def end_countdowns(celery_setup):
    """Neither a countdown nor a full pool keeps the callers of a cancelled job waiting."""
    workflow = two_steps.delay("never", countdown=500)
    celery_setup.wait_for_log(f"{ordinary.name}[{workflow.id}] received")
    chained = chain(in_order.si("due later").set(countdown=500), ordinary.si("next")).delay()
    # A cancel in the last second or so leaves a message to its countdown, and then to the pool.
    soon = in_order.apply_async(["due later"], countdown=3.5)
    for _ in range(2):
        ordinary.delay("fills the pool", "pool")
    journal.wait_started("fills the pool", 2)

    cancel(in_order, "due later")
    cancel(two_steps)

    assert_cancelled(chained, chained.parent, soon, workflow)
    journal.open("pool")
    assert two_steps.delay().get(TIMEOUT) == "no workflow"


@on_brokers("redis", "classic")
def test_a_cancel_ends_countdowns_and_a_workflow_in_its_last_step(celery_setup, broker):
    def prefetch_count():
        [stats] = celery_setup.app.control.inspect(timeout=TIMEOUT, limit=1).stats().values()
        return stats["prefetch_count"]

    wait_for_pong(celery_setup.worker)
    usual = prefetch_count()
    end_countdowns(celery_setup)

    outer = chain(two_steps.si("last"), ordinary.si("next")).delay()
    journal.wait_started("last")
    assert cancel(two_steps) == ["spanning"]
    journal.open("last")
    assert_cancelled(outer)
    assert two_steps.delay().get(TIMEOUT) == "no workflow"
    wait_until(lambda: two_steps.backend.get_state(outer.parent.id) == "REVOKED", "REVOKED")

    broker.wait_for(ready=0, unacknowledged=0)
    # Celery's timer still has the ended messages, and lowers the count when one is due.
    inspect = celery_setup.app.control.inspect(timeout=TIMEOUT, limit=1)
    wait_until(lambda: len(*inspect.scheduled().values()) == 2, "the short countdown to pass")
    assert prefetch_count() == usual
    assert journal.runs("next") == journal.runs("due later") == celery_setup.records("bug") == []


@pytest.mark.settings(singleton_lock_ttl=1)
def test_a_job_whose_worker_was_killed_is_cancelled_at_once(celery_setup):
    result = export.delay("killed", True)
    journal.wait_started("killed")
    celery_setup.worker.kill()

    cancel(export, "killed")

    assert result.state == "REVOKED"
    wait_until(lambda: "keeps its locks" not in str(export.lock_status("killed")), "its lease")
    assert export.lock_status("killed").state == "idle"


@on_brokers("redis", "quorum")
def test_a_cancel_and_a_wait_outlast_the_workers(celery_setup, broker):
    with hold("printer"):
        waiting, limited = printing.delay("waiting"), patient.delay()
        celery_setup.wait_for_record("waiting", count=2)
        gives_up_at = time.monotonic() + patient.lock_wait
        shut_down(celery_setup.worker)
        queued, later = export.delay("queued"), in_order.apply_async(["later"], countdown=1)
        for task, name in (printing, "waiting"), (export, "queued"), (in_order, "later"):
            cancel(task, name)
        assert_cancelled(waiting, queued)  # No worker is needed for that.
        again = export.delay("queued")
        wait_until(lambda: time.monotonic() > gives_up_at, "its lock_wait to pass")

        worker = celery_setup.start_worker()

        with pytest.raises(LockUnavailable):
            limited.get(TIMEOUT)
        assert worker.records("waiting") == []  # Its wait did not begin again.
    assert_cancelled(later)
    assert again.get(TIMEOUT) == "queued"
    broker.wait_for(ready=0, unacknowledged=0)
    assert [run.label for run in journal.runs()] == ["queued"]


@pytest.mark.worker(count=0)
def test_a_cancel_by_id_ends_both_messages_with_that_id(celery_setup):
    for name in ("first", "second"):
        in_order.apply_async([name], task_id="twice")
    cancelling.cancel_id(celery_setup.app, "twice")

    celery_setup.start_worker(pool="solo")

    in_order.delay("second").get(TIMEOUT)
    assert [run.label for run in journal.runs()] == ["second"]


@shared_task(base=SingletonTask, locks=["printer"], lock_wait=2)
def patient():
    journal.work("patient")


def test_jobs_under_lock_wait_leave_no_marker(celery_setup, redis_server):
    with hold("printer"):
        with pytest.raises(LockUnavailable):
            impatient.delay().get(TIMEOUT)
        result = patient.delay()
        celery_setup.wait_for_record("waiting", task_id=result.id)
    result.get(TIMEOUT)
    wait_until(lambda: not redis_server.client.keys("*:ran:call:*"), "the markers to go", timeout=5)


@shared_task(base=SingletonTask, locks=["printer"], lock_wait=0)
def impatient(): ...


@shared_task(
    base=SingletonTask,
    locks=["printer"],
    lock_wait=0.5,
    autoretry_for=(LockUnavailable,),
    retry_kwargs={"countdown": 0, "max_retries": 1},
)
def retrying():
    journal.work("retrying")


@shared_task(base=SingletonTask, on_duplicate="wait", lock_wait=0)
def skipping():
    journal.work("skipping", gate="skipping")


@pytest.mark.worker(count=0)
@pytest.mark.parametrize(
    ("broker_server", "change"),
    [("redis", ""), ("classic", ""), ("redis", "removed name")],  # The last is the plain path.
    indirect=["broker_server"],
)
def test_a_job_gives_up_through_autoretry_and_its_errback(celery_setup, broker, change):
    worker = celery_setup.start_worker(env={"CHANGE_KOMBU": change})
    running = skipping.delay()
    journal.wait_started("skipping")
    with pytest.raises(LockUnavailable, match="its job"):
        skipping.delay().get(TIMEOUT)
    with hold("printer"):
        worker.freeze()  # The job must not give up before the second call has joined it.
        first = retrying.apply_async(link_error=ordinary.si("errback"))
        joined = retrying.delay()
        worker.thaw()
        assert ordinary.delay("meanwhile").get(TIMEOUT) == "meanwhile"  # It has the only free slot.
        for result in first, joined:
            with pytest.raises(LockUnavailable, match="printer"):
                result.get(TIMEOUT)
        journal.wait_ended("errback")
    assert joined.joined
    assert len(celery_setup.records("gave_up", task_id=first.id)) == 2
    journal.open("skipping")
    running.get(TIMEOUT)
    retrying.delay().get(TIMEOUT)
    broker.wait_for(ready=0, unacknowledged=0)
    assert [len(journal.runs(name)) for name in ("skipping", "retrying", "errback")] == [1, 1, 1]
