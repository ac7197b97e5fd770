"""A merged call gets the outcome of a run that did all that it asked, and no other outcome."""

import pytest
from celery import Task, chord, shared_task, states
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line, wait_until_settled
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]


def add_parts(task, numbers, lazy):
    journal.work("fan out", gate="go")
    for number in numbers:
        added = task.add_to_chord(part.s(number), lazy=lazy)
        if lazy:
            added.delay()
    return 0


@shared_task(base=SingletonTask, bind=True)
def fan_out(self, numbers, lazy):
    return add_parts(self, numbers, lazy)


@shared_task(base=SingletonTask, bind=True, min_interval=600)
def fan_out_seldom(self, numbers, lazy):
    return add_parts(self, numbers, lazy)


@shared_task
def part(number):
    return number


@shared_task
def total(numbers):
    return sum(numbers)


@shared_task(base=SingletonTask)
def job(label, gate=None):
    journal.work(label, gate=gate)
    return label


@shared_task(base=SingletonTask, on_duplicate="rerun")
def reindex(label):
    journal.work(label)
    return label


@shared_task(base=SingletonTask, on_duplicate="raise")
def strict(label):
    journal.work(label)
    return label


@shared_task
def busy():
    journal.work("busy", gate="busy")


def test_a_run_that_adds_to_its_chord_is_not_followed(celery_setup):
    def sum_up(task, lazy):
        return chord([task.s([1, 2, 3], lazy)], total.s()).delay()

    sums = []
    for lazy in (False, True):
        journal.close("go")
        started = len(journal.runs("fan out"))
        first = sum_up(fan_out, lazy)
        journal.wait_started("fan out", count=started + 1)
        second = sum_up(fan_out, lazy)
        wait_in_line(celery_setup, second.parent[0])
        journal.open("go")
        sums += [first.get(TIMEOUT), second.get(TIMEOUT)]
    sums += [sum_up(fan_out_seldom, False).get(TIMEOUT) for _ in range(2)]

    assert sums == [6] * 6


class CannotBeSent(Task):
    def apply_async(self, args, *_, **__):
        raise {"broker": OperationalError, "other": ValueError}[args[0]]


@shared_task(base=CannotBeSent)
def unsendable(cause): ...


@pytest.mark.core
@pytest.mark.worker(concurrency=1)
def test_a_follower_does_not_share_a_failure_to_send_the_runs_next_step(celery_setup):
    """With one pool slot, the failure is stored by the time that the follower could read it."""
    for cause in ("broker", "other"):  # Celery handles these two errors in different places.
        first = (job.s(cause, cause) | unsendable.si(cause)).delay()
        journal.wait_started(cause)
        second = (job.s(cause, cause) | part.si(7)).delay()
        journal.open(cause)

        assert second.get(TIMEOUT) == 7
        wait_until(first.parent.failed)
        assert len(journal.runs(cause)) == 2


@pytest.mark.worker(count=0)
def test_a_joined_call_shares_the_fate_of_the_run_and_not_of_a_follower(celery_setup):
    app, joined = celery_setup.app, {}

    def call_thrice(task, label, **follower_options):
        task.delay(label)
        task.apply_async([label], task_id=f"{label} follower", **follower_options)
        joined[label] = task.delay(label)

    celery_setup.start_worker(args=["--queues=other"])
    call_thrice(job, "revoked")
    call_thrice(reindex, "revoked rerun")
    call_thrice(job, "revoked by control")
    call_thrice(job, "expired", expires=0.01)
    call_thrice(job, "unheard", queue="nobody listens")
    job.AsyncResult("revoked follower").revoke()
    reindex.AsyncResult("revoked rerun follower").revoke()
    app.control.revoke("revoked by control follower")
    celery_setup.wait_for_log("flagged as revoked", count=3)
    app.control.add_consumer("celery")

    outcomes = {label: each.get(TIMEOUT, propagate=False) for label, each in joined.items()}
    assert outcomes == {label: label for label in joined}
    assert sorted(run.label for run in journal.runs()) == sorted(joined)
    app.control.add_consumer("nobody listens")


@pytest.mark.worker(concurrency=1)
def test_the_next_call_after_a_revoke_by_stamp_runs(celery_setup, redis_server):
    app = celery_setup.app
    busy.delay()
    journal.wait_started("busy")
    prefetched = job.s("prefetched").stamp(batch="monday").delay()
    for _ in range(8):
        part.delay(0)
    revoked = [
        prefetched,
        job.s("on the broker").stamp(batch="monday").delay(),
        job.s("one of its stamps").stamp(batch=["sunday", "monday"]).delay(),
        strict.s("strict").stamp(batch="monday").delay(),
    ]
    spared = job.s("spared").stamp(batch="tuesday").delay()

    assert app.control.revoke_by_stamped_headers(
        {"batch": "monday"}, reply=True, limit=1, timeout=TIMEOUT
    )
    labels = ["prefetched", "on the broker", "one of its stamps"]
    after = [job.delay(label) for label in labels]
    assert [result.joined for result in after] == [False] * 3
    after.append(strict.delay("strict"))
    assert job.delay("spared").id == spared.id
    journal.open("busy")

    assert [result.get(TIMEOUT) for result in after] == [*labels, "strict"]
    wait_until_settled(redis_server)
    assert [result.state for result in revoked] == [states.REVOKED] * 4
    assert len(journal.runs("spared")) == 1


def test_a_follower_and_the_next_call_outlive_a_run_that_is_terminated_by_stamp(celery_setup):
    running = job.s("job", "go").stamp(batch="monday").delay()
    journal.wait_started("job")
    follower = job.apply_async(["job", "go"], task_id="follower")
    wait_in_line(celery_setup, follower)

    celery_setup.app.control.revoke_by_stamped_headers(
        {"batch": "monday"}, terminate=True, signal="KILL"
    )
    wait_until(running.ready, "the run to end")
    after = job.delay("job", "go")
    journal.open("go")

    assert (follower.get(TIMEOUT), after.get(TIMEOUT)) == ("job", "job")
    with pytest.raises(TaskRevokedError):
        running.get(TIMEOUT)
