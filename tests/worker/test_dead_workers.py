"""When a worker dies, each of its jobs runs again or fails, and every call ends."""

import os
import signal
import time

import pytest
from celery import chord, shared_task, states
from celery.signals import worker_init

import celery_singleton_lock
from celery_singleton_lock import SingletonTask, signals
from tests.support import TIMEOUT, TTL, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.stories import ran_on, values, wait_for_delivery, wait_until_empty, work

#: A call joins a running job only if its last heartbeat was on time, also on a busy machine.
LEASE = 4

pytestmark = [pytest.mark.leaves_keys, pytest.mark.settings(singleton_lock_ttl=LEASE)]


def hang_the_first_time(label):
    return work(label, gate=None if journal.runs(label) else "never")


@shared_task(base=SingletonTask)
def job(label):
    return hang_the_first_time(label)


@shared_task(base=SingletonTask, acks_late=True)
def acks_late(label):
    return hang_the_first_time(label)


@shared_task(base=SingletonTask)
def quick(label):
    return work(label)


@shared_task(base=SingletonTask, acks_late=True)
def kills_its_worker():
    with journal.record("deadly"):
        os.kill(os.getpid(), signal.SIGKILL)


@shared_task
def errback(request, exc, traceback):
    journal.work("errback", id=request.id, error=type(exc).__name__)


@shared_task
def callback(*_):
    work("callback")


def note_recovery(sender, task_id, worker, runs_again, **_):
    facts = {"task": sender.name, "id": task_id, "worker": worker, "runs_again": runs_again}
    journal.work("signal", lease="none: this is no body", **facts)


@worker_init.connect
def listen(**_):
    signals.job_recovered.connect(note_recovery)


def started(result, label):
    journal.wait_started(label)
    return result


@pytest.mark.worker(concurrency=5)
@pytest.mark.parametrize(
    ("broker_server", "death", "other_worker"),
    [
        ("redis", "killed", "starts later"),
        ("redis", "silent", "is alive"),
        ("classic", "killed", "starts later"),
        # RabbitMQ notices silence by the connection's heartbeat, which is minutes by default.
        pytest.param(
            "classic", "silent", "is alive", marks=pytest.mark.settings(broker_heartbeat=2)
        ),
        ("quorum", "killed", "is alive"),
    ],
    indirect=["broker_server"],
)
def test_each_job_of_a_dead_worker_runs_again_or_fails(celery_setup, broker, death, other_worker):
    doomed = celery_setup.worker
    late = started(acks_late.delay("acks late"), "acks late")
    joined_before = [started(job.delay("before"), "before"), job.delay("before")]
    assert joined_before[1].joined
    alone = job.apply_async(["alone"], link=callback.s(), link_error=errback.s())
    workflow = chord([job.s("in a chord")], callback.s()).delay()
    member = workflow.parent[0]
    joined_after = [job.delay("after")]
    journal.wait_started(count=5)  # The pool is full.
    countdown = LEASE + 4
    due = time.monotonic() + countdown
    unstarted = [quick.delay("prefetched"), quick.apply_async(["countdown"], countdown=countdown)]
    wait_for_delivery(doomed, *unstarted)

    if other_worker == "is alive":
        survivor = celery_setup.start_worker(concurrency=2)
    if death == "killed":
        doomed.kill()
    else:
        doomed.freeze()
    if other_worker == "starts later":
        broker.wait_until_nobody_fetches()
    joined_after.append(job.delay("after"))
    if other_worker == "starts later":
        time.sleep(LEASE + 0.5)  # Every lease of the dead worker has lapsed by now.
        survivor = celery_setup.start_worker(concurrency=2)

    assert late.get(TIMEOUT) == "acks late"
    assert values(joined_before) == ["before", "before"]
    assert joined_after[1].get(TIMEOUT) == "after"  # If it joined, that is the first call's id.
    assert values(unstarted) == ["prefetched", "countdown"]
    for lost in (alone, member):
        with pytest.raises(celery_singleton_lock.JobLost):
            lost.get(TIMEOUT)
    wait_until(lambda: workflow.state == states.FAILURE, "the chord to fail")
    journal.wait_ended("errback")
    wait_until_empty(broker)

    dead, alive = doomed.hostname(), survivor.hostname()
    expected = {
        **dict.fromkeys(["acks late", "before", "after"], (dead, alive)),
        **dict.fromkeys(["alone", "in a chord"], (dead,)),
        **dict.fromkeys(["prefetched", "countdown"], (alive,)),
        "callback": (),
    }
    assert {label: tuple(ran_on(label)) for label in expected} == expected
    assert journal.runs("countdown")[0].start >= due
    assert [run.details for run in journal.runs("errback")] == [
        {"id": alone.id, "error": "JobLost"}
    ]

    recoveries = {
        late.id: (acks_late.name, dead, True),
        joined_before[0].id: (job.name, dead, True),
        joined_after[0].id: (job.name, dead, joined_after[1].joined),
        alone.id: (job.name, dead, False),
        member.id: (job.name, dead, False),
    }
    sent = [run.details for run in journal.wait_ended("signal", count=len(recoveries))]
    assert {s["id"]: (s["task"], s["worker"], s["runs_again"]) for s in sent} == recoveries
    assert len(sent) == len(recoveries)
    for task_id in recoveries:
        (warning,) = survivor.wait_for_record("recovered", task_id=task_id)
        assert warning.levelname == "WARNING"
        assert dead in warning.message


@pytest.mark.settings(singleton_lock_ttl=TTL)
@pytest.mark.worker(pool="threads", concurrency=2)
@on_brokers("redis", "quorum")
def test_a_job_that_kills_every_worker_fails_after_three_tries(celery_setup, broker):
    result = kills_its_worker.apply_async(link_error=errback.s())
    for tries in (1, 2, 3):
        journal.wait_started("deadly", count=tries)
        celery_setup.workers[-1].wait(TIMEOUT)
        last = celery_setup.start_worker(wait=False)

    wait_until(lambda: result.ready() or not last.alive, "the job to end")
    assert len(journal.runs("deadly")) == 3
    with pytest.raises(celery_singleton_lock.JobLost):
        result.get(TIMEOUT)
    assert journal.wait_ended("errback")[0].details == {"id": result.id, "error": "JobLost"}
    assert quick.delay("next").get(TIMEOUT) == "next"
    wait_until_empty(broker)
