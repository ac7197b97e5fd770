"""A duplicate with an id or a workflow of its own takes the run's outcome, and goes on."""

import os
import signal

import pytest
from celery import chain, chord, group, shared_task, states, uuid
from celery.exceptions import ChordError, Ignore

from celery_singleton_lock import ResultUnavailable, SingletonTask
from tests.merging.workers import frozen
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)

no_worker = pytest.mark.worker(count=0)


def body(value):
    """Only a test's first run waits at the gate, and only that one has the outcome asked for."""
    first = not journal.runs("job")
    journal.work(gate="go" if first else None, value=value)
    if first and value in ("fail", "ignore"):
        raise ValueError("no such account") if value == "fail" else Ignore()
    return value


@shared_task(base=SingletonTask)
def job(value=1):
    return body(value)


@shared_task(base=SingletonTask, ignore_result=True)
def unstored(value=1):
    return body(value)


@shared_task(base=SingletonTask, on_duplicate="raise")
def strict(value=1):
    return body(value)


@shared_task(base=SingletonTask, min_interval=600)
def seldom(value=1):
    return body(value)


@shared_task
def tail(value, name):
    journal.work("tail", name=name, value=value)
    return value


@shared_task
def errback(request, error, traceback):
    journal.work("errback", id=request.id, error=repr(error))


def tails(count):
    return {run.details["name"]: run.details["value"] for run in journal.wait_ended("tail", count)}


def running(task, *args, **options):
    result = task.apply_async(args, **options)
    journal.wait_started("job")
    return result


def chain_behind(celery_setup, head, name="behind"):
    result = chain(head, tail.s(name)).delay()
    wait_in_line(celery_setup, result.parent)
    return result


@pytest.mark.core
@no_worker
def test_a_chord_with_a_duplicate_member_gives_every_value(celery_setup):
    journal.open("go")
    result = chord([job.s(1), job.s(1), job.s(2)], tail.s("body")).delay()
    celery_setup.start_worker()

    assert result.get(TIMEOUT) == [1, 1, 2]
    assert sorted(run.details["value"] for run in journal.runs("job")) == [1, 2]


def test_a_chord_fails_if_a_member_follows_a_run_that_fails(celery_setup):
    running(job, "fail")
    result = chord([job.s("fail"), job.s(2)], tail.s("body")).delay()
    wait_in_line(celery_setup, result.parent[0])

    journal.open("go")

    error = result.get(TIMEOUT, propagate=False)
    assert isinstance(error, ChordError)
    assert "no such account" in str(error)
    assert journal.runs("tail") == []


@pytest.mark.core
def test_a_chain_of_five_identical_steps_runs_five_times(celery_setup):
    journal.open("go")

    for count, task in enumerate([job, strict, seldom], 1):
        assert chain(task.s(1), *(task.s() for _ in range(4))).delay().get(TIMEOUT) == 1
        assert len(journal.runs("job")) == 5 * count
    assert journal.max_overlap("job") == 1


def test_a_callback_that_is_the_same_job_runs_too(celery_setup):
    journal.open("go")

    job.apply_async([1], link=job.s())

    assert len({run.task_id for run in journal.wait_ended("job", 2)}) == 2


@pytest.mark.core
@no_worker
def test_chains_with_the_same_head_all_run_their_tails(celery_setup):
    for name in ("first", "while queued"):
        chain(job.s(7), tail.s(name)).delay()
    celery_setup.start_worker()
    journal.wait_started("job")
    chain_behind(celery_setup, job.s(7), "while running")

    journal.open("go")

    assert tails(3) == {"first": 7, "while queued": 7, "while running": 7}
    assert len(journal.runs("job")) == 1


@pytest.mark.core
def test_a_duplicates_link_fires_with_the_runs_value(celery_setup):
    running(job, 7)
    follower = job.apply_async([7], link=tail.s("link"), link_error=errback.s())
    wait_in_line(celery_setup, follower)

    journal.open("go")

    assert follower.get(TIMEOUT) == 7
    assert tails(1) == {"link": 7}
    assert [run.label for run in journal.runs()] == ["job", "tail"]


@pytest.mark.core
def test_a_duplicate_of_a_run_that_fails_fails_too_and_fires_its_link_error(celery_setup):
    running(job, "fail")
    follower = job.apply_async(["fail"], link=tail.s("link"), link_error=errback.s())
    wait_in_line(celery_setup, follower)

    journal.open("go")

    with pytest.raises(ValueError, match="no such account"):
        follower.get(TIMEOUT)
    (called,) = journal.wait_ended("errback")
    assert called.details == {"id": follower.id, "error": "ValueError('no such account')"}
    assert [run.label for run in journal.runs()] == ["job", "errback"]


@pytest.mark.core
def test_three_send_task_duplicates_of_a_running_job_all_get_its_value(celery_setup):
    running(job, 7)
    followers = [celery_setup.app.send_task(job.name, [7]) for _ in range(3)]
    wait_in_line(celery_setup, *followers)

    journal.open("go")

    assert [follower.get(TIMEOUT) for follower in followers] == [7, 7, 7]
    assert len(journal.runs()) == 1


def test_send_task_is_merged_after_the_run_only_within_min_interval(celery_setup):
    journal.open("go")
    for task, runs in [(job, 2), (seldom, 3)]:
        task.delay(7).get(TIMEOUT)

        assert celery_setup.app.send_task(task.name, [7]).get(TIMEOUT) == 7
        assert len(journal.runs()) == runs


def test_followers_never_raise_duplicate_task(celery_setup):
    running(strict, 7)
    followers = [
        strict.apply_async([7], task_id="chosen"),
        strict.apply_async([7], link=tail.s("link")),
        celery_setup.app.send_task(strict.name, [7]),
        *group(strict.s(7), strict.s(7)).delay().results,
    ]
    wait_in_line(celery_setup, *followers)

    journal.open("go")

    assert followers[0].id == "chosen"
    assert [follower.get(TIMEOUT) for follower in followers] == [7] * 5
    assert len(journal.runs("job")) == 1


@pytest.mark.parametrize("fate", ["killed", "terminated"])
def test_if_the_run_is_lost_one_follower_runs_and_the_rest_follow_it(celery_setup, fate):
    leader = running(job, 7)
    for name in "abc":
        chain_behind(celery_setup, job.s(7), name)

    if fate == "killed":
        os.kill(journal.runs()[0].pid, signal.SIGKILL)
    else:
        leader.revoke(terminate=True)

    assert tails(3) == {"a": 7, "b": 7, "c": 7}
    assert len(journal.runs("job")) == 2


@pytest.mark.settings(singleton_lock_ttl=2)
def test_a_follower_runs_itself_if_the_whole_worker_of_the_run_is_killed(celery_setup):
    celery_setup.start_worker(args=["--queues=spare"])  # Before the short lease begins.
    running(job, 7)
    follower = chain_behind(celery_setup, job.s(7).set(queue="spare"))

    celery_setup.worker.kill()

    assert follower.parent.get(TIMEOUT) == 7
    celery_setup.app.control.add_consumer("celery")
    assert follower.get(TIMEOUT) == 7


@no_worker
def test_a_follower_runs_itself_if_the_queued_job_is_revoked(celery_setup):
    journal.open("go")
    celery_setup.start_worker()

    with frozen(celery_setup.worker):
        leader = job.apply_async([7], countdown=1)
        follower = job.apply_async([7], countdown=1.5, task_id=uuid())
        leader.revoke()

    assert follower.get(TIMEOUT) == 7
    assert [run.task_id for run in journal.runs()] == [follower.id]


def test_revoking_a_follower_leaves_the_run_and_other_followers_alone(celery_setup):
    leader = running(job, 7)
    revoked, kept = (job.apply_async([7], task_id=uuid()) for _ in range(2))
    wait_in_line(celery_setup, revoked, kept)

    revoked.revoke(terminate=True)
    wait_until(lambda: revoked.state == states.REVOKED, "the follower to end")
    journal.open("go")

    assert leader.get(TIMEOUT) == kept.get(TIMEOUT) == 7
    assert len(journal.runs()) == 1


def test_a_follower_runs_itself_if_the_run_raises_ignore(celery_setup):
    running(job, "ignore")
    follower = chain_behind(celery_setup, job.s("ignore"))

    journal.open("go")

    assert follower.get(TIMEOUT) == "ignore"
    assert len(journal.runs("job")) == 2


@no_worker
def test_a_follower_runs_itself_if_the_runs_result_is_gone(celery_setup):
    journal.open("go")
    leader = job.delay(7)
    follower = job.apply_async([7], task_id=uuid(), queue="spare")
    celery_setup.start_worker()
    leader.get(TIMEOUT)
    celery_setup.app.backend.forget(leader.id)

    celery_setup.app.control.add_consumer("spare")

    assert follower.get(TIMEOUT) == 7
    assert len(journal.runs()) == 2


@pytest.mark.parametrize(
    ("name", "extra_settings"),
    [
        ("unstored", {}),
        ("job", {"result_backend": None}),
        ("job", {"result_backend": "rpc://"}),
    ],
    ids=["ignore_result", "no backend", "rpc"],
)
def test_a_workflow_goes_on_where_the_runs_result_cannot_be_read(celery_setup, name):
    task = celery_setup.app.tasks[f"{__name__}.{name}"]
    leader = running(task, 7)
    assert task.delay(7).id == leader.id
    chain_behind(celery_setup, task.s(7))

    journal.open("go")

    assert tails(1) == {"behind": 7}
    assert len(journal.runs("job")) == 2
    assert journal.max_overlap("job") == 1


@pytest.mark.parametrize(
    ("name", "extra_settings"),
    [("unstored", {}), ("job", {"result_backend": None})],
    ids=["ignore_result", "no backend"],
)
def test_a_follower_that_nothing_can_observe_is_dropped(celery_setup, redis_server, name):
    task = celery_setup.app.tasks[f"{__name__}.{name}"]
    leader = running(task)

    task.apply_async(task_id=uuid())
    celery_setup.app.send_task(task.name, ignore_result=task.ignore_result)
    celery_setup.wait_for_record("merged", task_name=task.name, into=leader.id, count=2)
    journal.open("go")

    wait_until_settled(redis_server)
    assert len(journal.runs()) == 1


@pytest.mark.core
@pytest.mark.settings(result_backend="rpc://")
def test_under_rpc_a_joined_get_says_at_once_that_it_cannot_read_the_result(celery_setup):
    leader = running(job, 7)
    follower = job.apply_async([7], task_id=uuid())

    with pytest.raises(ResultUnavailable, match="rpc://"):
        job.delay(7).get()

    journal.open("go")
    assert leader.get(TIMEOUT) == follower.get(TIMEOUT) == 7
