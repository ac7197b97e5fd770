"""The rules of ``lock_wait``, on the test helpers' clock. tests/worker has it on real workers."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from celery import chain, uuid

from celery_singleton_lock import ConfigurationError, Lock, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.store import admin, keys, store_of
from celery_singleton_lock.store.verdicts import TimedOut
from tests.support.stage import kind, stage  # noqa: F401
from tests.test_testing_clock import bench  # noqa: F401

# ruff: noqa: F811

POLICIES = ["join", "raise", "rerun", "latest", "restart", "wait", "allow"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_fails_once_it_has_waited_and_the_next_call_runs(bench, policy):
    task = bench.task(on_duplicate=policy, locks=["printer"], lock_wait=timedelta(seconds=10))
    errback = bench.task(on_duplicate="allow")
    with bench.held("printer"):
        result = task.apply_async(countdown=5, link_error=errback.si("errback"))
        bench.advance(14.9)
        assert result.state == "PENDING"
        bench.advance(0.1)
        with pytest.raises(LockUnavailable, match=r"printer.*lock_wait is 10 s"):
            result.get(1)
        task.delay()
        bench.advance(9)
    bench.advance(60)
    assert bench.runs == [(15, "errback"), (24,)]


def test_with_0_it_never_waits_and_joined_callers_and_followers_fail_too(bench):
    task = bench.task(locks=["printer"], lock_wait=0)
    with bench.held("printer"):
        results = [task.delay(), task.delay(), task.apply_async(task_id=uuid())]
        bench.advance()
    assert results[1].joined
    assert [type(result.result) for result in results] == [LockUnavailable] * 3
    assert not task.delay().joined


def test_autoretry_gives_each_try_its_own_wait(bench):
    task = bench.task(
        locks=["printer"],
        lock_wait=10,
        autoretry_for=(LockUnavailable,),
        retry_kwargs={"countdown": 5, "max_retries": 2},
    )
    with bench.held("printer"):
        failing = task.delay("fails")
        bench.advance(39)
        assert failing.state == "RETRY"
        result = task.delay("runs")
        bench.advance(12)
        assert isinstance(failing.result, LockUnavailable)
        assert task.delay("runs").id == result.id
    bench.advance(60)
    assert bench.runs == [(54, "runs")]


def test_a_rate_and_a_pause_count(bench):
    task = bench.task(locks=[Lock("api", rate="6/m")], lock_wait=15)
    results = [task.delay(number) for number in range(3)]
    bench.advance(100)
    for record in (keys.lock("api"), keys.whole_task(task.name)):
        admin.pause(store_of(bench.app), record, 20)
        results.append(task.delay(record))
        bench.advance(100)
    assert [result.state for result in results] == ["SUCCESS"] * 2 + ["FAILURE"] * 3
    assert "pause of its task" in str(results[-1].result)


def test_min_interval_and_following_a_run_do_not_count(bench):
    spaced = bench.task(on_duplicate="wait", min_interval=60, lock_wait=1)
    spaced.delay()
    spaced.delay()
    bench.advance(60)
    assert bench.runs == [(0,), (60,)]
    joining = bench.task(lock_wait=1)
    with bench.running(joining):
        follower = joining.apply_async(task_id=uuid())
        bench.advance(600)
        assert follower.state == "PENDING"


def test_under_restart_a_call_waits_for_the_body_that_it_stops(bench):
    task = bench.task(on_duplicate="restart", lock_wait=0)
    with bench.running(task):
        task.delay()
        bench.advance(2)
    bench.advance()
    assert bench.runs == [(2,)]


@pytest.mark.leaves_keys
def test_the_wait_goes_on_after_a_give_back_and_its_end_is_final(stage):
    running = stage.start(stage.send("wait"))
    message = stage.send("wait", lock_wait=5)
    first = stage.deliver(message)
    stage.wait(3)
    stage.give_back(first)
    second = stage.deliver(message)
    assert second.verdict.lasts == 2000
    stage.wait(2)
    assert stage.ask(second, reserve=True) == "timedout"

    stage.finish(running)
    stage.give_back(second)
    stage.start(stage.send("wait"))  # Its placeholder holds up no later call.
    assert stage.deliver(message).verdict == TimedOut(1)
    assert stage.deliver(message).verdict.cause == "copy"  # Only one delivery fails it.


@pytest.mark.leaves_keys
@pytest.mark.parametrize("copy", [None, "asks first", "asks second", "is given back", "is blocked"])
@pytest.mark.parametrize("verdict", ["granted", "timedout"])
def test_a_marker_outlasts_the_ack_only_if_there_may_be_a_copy(stage, verdict, copy):
    running = stage.start(stage.message("allow"), "printer")
    message = stage.message("allow", lock_wait=5)
    delivery = stage.deliver(message, "printer", is_redelivered=copy == "asks first")
    if copy == "asks second":
        stage.deliver(message, "printer", is_redelivered=True)
    elif copy == "is given back":
        stage.give_back(delivery)
    elif copy == "is blocked":
        stage.store.block_copies({delivery.holder.token: message.call}, 1)
    stage.finish(running) if verdict == "granted" else stage.wait(5)
    assert stage.ask(delivery) == verdict

    stage.finish(delivery, "succeeded" if verdict == "granted" else "failed")
    marker = stage.store.server.key(keys.message_marker(message.call))
    assert stage.client.exists(marker)
    stage.store.delete_markers([message.call])

    assert stage.client.exists(marker) == bool(copy)


@pytest.mark.leaves_keys
def test_a_follower_that_waited_and_then_joined_leaves_no_marker(stage):
    running = stage.start(stage.message("allow"), "printer")
    first, follower = (stage.send(lock_wait=5, requires=None, needs_own_id=True) for _ in range(2))
    first, follower = (stage.deliver(message, "printer") for message in (first, follower))
    stage.finish(running)
    assert (stage.ask(first), stage.ask(follower, reserve=True)) == ("granted", "joined")

    stage.store.delete_markers([follower.message.call])

    assert not stage.client.keys(f"*{keys.message_marker(follower.message.call)}")


@pytest.mark.leaves_keys
def test_a_job_that_was_cut_off_may_wait_again(stage):
    running = stage.start(stage.message("allow"), "printer")
    message = stage.message("allow", lock_wait=5, acks_late=True)
    first = stage.deliver(message, "printer")
    stage.wait(4)
    stage.finish(running)
    assert stage.ask(first) == "granted"
    stage.wait(4)
    stage.finish(first, "died")
    stage.start(stage.message("allow"), "printer")
    assert stage.deliver(message, "printer").verdict.lasts == 5000


@pytest.mark.leaves_keys
@pytest.mark.parametrize("sent", [{"is_step": True, "parent": "id-0"}, {"is_retry": True}])
def test_a_step_or_a_retry_waits_for_the_run_that_has_just_sent_it(stage, sent):
    stage.start(stage.message("allow", id="id-0"), "printer")
    task_id = "id-0" if "is_retry" in sent else "id-1"
    next_one = stage.deliver(stage.message("allow", id=task_id, lock_wait=0, **sent), "printer")
    assert kind(next_one.verdict) == "wait"
    assert kind(stage.deliver(stage.message("allow", lock_wait=0), "printer").verdict) == "timedout"


def test_a_chain_stops_at_the_step_that_gives_up(bench):
    task = bench.task(locks=["printer"], lock_wait=0)
    with bench.held("printer"):
        result = chain(task.si(1), task.si(2)).delay()
        bench.advance()
    assert isinstance(result.result, LockUnavailable)


def test_a_direct_call_waits_for_lock_wait(app):
    @app.task(base=SingletonTask, locks=["printer"], lock_wait=0.2)
    def task(): ...

    with hold("printer", app=app), ThreadPoolExecutor() as threads:
        started = time.monotonic()
        assert isinstance(threads.submit(task._get_current_object()).exception(20), LockUnavailable)
        assert time.monotonic() - started >= 0.2


@pytest.mark.parametrize("value", [-1, "soon", True, False, math.nan, [5]])
def test_a_bad_value_is_refused(bench, value):
    with pytest.raises(ConfigurationError, match="lock_wait must be a number of seconds"):
        bench.task(lock_wait=value).delay()


@pytest.mark.parametrize("value", [None, math.inf])
def test_by_default_and_with_infinity_a_job_waits_on(bench, value):
    task = bench.task(locks=["printer"], lock_wait=value)
    with bench.held("printer"):
        task.delay()
        bench.advance(86400)
    bench.advance()
    assert bench.runs == [(86400,)]
