"""After a cancel, every call of a workflow ends, and a cancelled job stays revoked."""

import pytest
from celery import chain, chord, group, shared_task
from celery.exceptions import ChordError, TaskRevokedError

from celery_singleton_lock import SingletonTask, control, hold
from tests.support import TIMEOUT, journal, wait_until

# A cancel is remembered in Redis for weeks. Celery's versions differ in how they end a workflow.
pytestmark = [pytest.mark.worker(concurrency=3), pytest.mark.leaves_keys, pytest.mark.core]


@shared_task
def step(label="never", gate=None):
    journal.work(label, gate=gate)


@shared_task
def errback(request, exc, traceback):
    journal.work(f"errback of {type(exc).__name__}")


@shared_task
def fails():
    raise ValueError


@shared_task(base=SingletonTask, locks=["printer"])
def job(name):
    journal.work("never")


def pair():
    return group(step.si(), step.si())


SHAPES = {
    "a chord": lambda first: first | pair() | step.si(),
    "a chord and a chain": lambda first: first | pair() | step.si() | step.si(),
    "two groups": lambda first: chain(first, pair(), pair(), step.si()),
    # The dropped member ends first, so the chord fails in the process of the one that runs on.
    "a member runs on": lambda first: group(first, step.si().set(countdown=500)) | step.si(),
    "a chain as the body": lambda first: chord(
        [first, step.si().set(countdown=500)], chain(step.si(), step.si())
    ),
    "a failure": lambda first: group(fails.si(), step.si("member")) | step.si(),
}


@shared_task(base=SingletonTask, bind=True, spans_workflow=True, max_hold=600, locks=["spanned"])
def spanning(self, shape):
    return self.replace(SHAPES[shape](step.si(shape, shape)))


def wait_until_revoked(*results):
    wait_until(lambda: all(each.state == "REVOKED" for each in results))


def test_a_spanning_job_stays_revoked_when_a_chords_members_are_dropped(celery_setup):
    for shape in ("a member runs on", "a chord", "a chord and a chain", "two groups"):
        result = spanning.apply_async([shape], link_error=errback.s())
        journal.wait_started(shape)
        spanning.cancel_job(shape)
        if shape == "a member runs on":  # The locks stay held until it has ended.
            celery_setup.wait_for_record("cancelled")
            assert control.status("spanned").state != "idle"
        journal.open(shape)
        with hold("spanned", wait=TIMEOUT):
            assert (shape, result.state) == (shape, "REVOKED")
        assert journal.runs("errback of ChordError") == []

    failed = spanning.apply_async(["a failure"], link_error=errback.s())
    with pytest.raises((ChordError, ValueError)):
        failed.get(TIMEOUT)
    assert len(journal.runs("errback of ChordError")) == 1
    assert (journal.runs("never"), celery_setup.records("bug")) == ([], [])


def test_a_chord_fails_when_a_spanning_member_is_cancelled_in_its_own_chord(celery_setup):
    shape = "a chain as the body"
    outer = chord([spanning.si(shape), step.si("member")], step.si()).delay()
    journal.wait_started(shape)
    spanning.cancel_job(shape)
    journal.open(shape)

    wait_until(lambda: outer.state == "FAILURE")  # get() would raise the member's error already.
    assert (journal.runs("never"), celery_setup.records("bug")) == ([], [])


def test_the_steps_that_were_not_sent_end(celery_setup):
    with hold("printer"):
        members = (job.si(1) | group(step.si(), step.si() | step.si())).delay()
        body = (job.si(1) | pair() | step.si()).delay()
        outer = chord([job.si(1) | step.si(), step.si("member")], step.si()).delay()
        job.cancel_job(1)
        wait_until_revoked(*members.results, body, *body.parent.results)
        with pytest.raises((ChordError, TaskRevokedError)):
            outer.get(TIMEOUT)

    unsent = (step.si("first", "first") | job.si(2)).delay()
    journal.wait_started("first")
    control.cancel(unsent)
    journal.open("first")
    wait_until_revoked(unsent)
    assert (journal.runs("never"), celery_setup.records("bug")) == ([], [])
