"""The rules of cancelling, on the test helpers' clock. tests/worker has them on real workers."""

import json

import pytest
from celery import chain, chord, signals, uuid
from celery.exceptions import ChordError, TaskRevokedError

from celery_singleton_lock import control, hold
from celery_singleton_lock.ops import cancelling
from celery_singleton_lock.store import keys, store_of
from celery_singleton_lock.worker.pool.workflows import CALLBACK, ERRBACK, end_spanning_job
from tests.test_testing_clock import bench  # noqa: F401

# ruff: noqa: F811

WITH_AN_IDENTITY = ["join", "raise", "rerun", "latest", "restart", "wait"]
A_DAY = 86400


def cancel(task, *args):
    identity = task.singleton_options.job_of_call(args, {}).identity
    return cancelling.cancel_job(task.app, task.name, identity)


def assert_revoked(*results):
    for result in results:
        assert result.state == "REVOKED"
        with pytest.raises(TaskRevokedError, match="cancelled"):
            result.get(1)


@pytest.mark.parametrize("countdown", [None, 60])
@pytest.mark.parametrize("policy", WITH_AN_IDENTITY)
def test_a_queued_job_never_runs_and_the_next_call_does(bench, policy, countdown):
    task = bench.task(on_duplicate=policy)
    first, other = (task.apply_async([number], countdown=countdown) for number in (1, 2))

    found = cancel(task, 1)

    assert task.lock_status(1).state == "idle"
    if not (policy == "wait" and countdown):  # Redis does not know that call.
        assert found == [(task.name, first.id, "queued")]
        assert_revoked(first)
    second = task.apply_async([1], countdown=countdown)
    bench.advance(A_DAY)
    assert_revoked(first)
    assert (second.get(1), other.get(1)) == ([1], [2])
    assert sorted(bench.runs) == [(countdown or 0, 1), (countdown or 0, 2)]


@pytest.mark.parametrize("policy", WITH_AN_IDENTITY)
def test_a_job_in_backoff_is_not_retried(bench, policy):
    task = bench.task(lambda task: task.retry(countdown=60), on_duplicate=policy)
    result = task.delay()
    bench.advance(1)

    cancel(task)

    assert task.lock_status().state == "idle"
    bench.advance(A_DAY)
    assert bench.runs == [(0,)]
    assert_revoked(result)


@pytest.mark.parametrize("policy", WITH_AN_IDENTITY)
def test_calls_that_wait_for_a_named_lock_end_while_it_is_taken(bench, policy):
    task = bench.task(on_duplicate=policy, locks=["printer"])
    with bench.held("printer"):
        results = [task.delay(), bench.app.send_task(task.name), task.apply_async(task_id=uuid())]
        bench.advance(1)

        cancel(task)
        bench.advance()

        assert [result.state for result in results] == ["REVOKED"] * 3
        assert [entry.state for entry in task.lock_status().locks["printer"]] == ["running"]
    bench.advance(A_DAY)
    assert bench.runs == []


def test_followers_on_the_broker_and_variants_end_too(bench):
    task = bench.task()
    results = [task.delay(), task.apply_async(task_id=uuid())]
    results += [task.apply_async(headers={"tenant": name}) for name in ("north", "south")]

    cancel(task)

    assert task.lock_status().state == "idle"
    later = task.apply_async(headers={"tenant": "north"})
    bench.advance(A_DAY)
    assert_revoked(*results)
    assert later.get(1) == []
    assert bench.runs == [(0,)]


def test_a_call_from_send_task_after_the_cancel_runs(bench):
    task = bench.task()
    cancel(task)
    bench.app.send_task(task.name)
    bench.advance()
    assert bench.runs == [(0,)]


def test_a_task_id_can_be_used_again(bench):
    task = bench.task(on_duplicate="allow", locks=["printer"])
    task.apply_async([1], task_id="nightly")
    assert cancelling.cancel_id(bench.app, "nightly") == []  # Redis does not know the message.
    bench.advance()
    task.apply_async([2], task_id="nightly")
    bench.advance()
    assert bench.runs == [(0, 2)]


def test_the_rest_of_its_chain_and_its_chord_end(bench):
    task, after = bench.task(), bench.task(on_duplicate="allow")
    chained = chain(task.si(1), after.si("next"), after.si("last")).delay()
    gathered = chord([task.si(1), task.si(2)], after.s()).delay()
    revoked = []

    def note(request, **_):
        revoked.append(request.args)

    signals.task_revoked.connect(note)
    cancel(task, 1)
    bench.advance(60)
    signals.task_revoked.disconnect(note)

    assert_revoked(chained)
    with pytest.raises((ChordError, TaskRevokedError)):
        gathered.get(1)
    assert bench.runs == [(0, 2)]
    assert revoked == [[1], [1]]


def test_a_new_call_waits_for_the_cancelled_body_and_does_not_join_it(bench):
    task = bench.task()
    with bench.running(task) as task_id:
        assert cancel(task) == [(task.name, task_id, "running")]
        later = task.delay()
        bench.advance(5)
        assert not later.joined
    bench.advance()
    assert bench.runs == [(5,)]


@pytest.mark.parametrize("policy", ["join", "latest"])
def test_a_body_that_retries_before_it_is_stopped_is_not_run_again(bench, policy):
    def body(task):
        cancel(task)
        raise task.retry(countdown=10)

    task = bench.task(body, on_duplicate=policy)
    result = task.delay()
    bench.advance(1)
    assert task.lock_status().state == "idle"
    bench.advance(A_DAY)
    assert bench.runs == [(0,)]
    assert_revoked(result)


def test_a_spanned_workflow_ends_at_its_next_step_and_frees_its_locks(bench):
    def succeeded(run):
        end_spanning_job(run, "succeeded")

    def failed(*_, run):
        end_spanning_job(run, "failed")

    # After the test in which they were imported, new apps do not get the workflow's two tasks.
    bench.app.task(name=CALLBACK, shared=False)(succeeded)
    bench.app.task(name=ERRBACK, shared=False)(failed)
    step = bench.task(on_duplicate="allow")
    task = bench.task(
        lambda task: task.replace(step.si("a") | step.si("b").set(countdown=10) | step.si("c")),
        spans_workflow=True,
        max_hold=3600,
        locks=["printer"],
    )
    result = task.delay()
    bench.advance(1)

    assert cancel(task) == [(task.name, result.id, "spanning")]

    assert_revoked(result)
    bench.advance(10)
    assert bench.runs == [(0,), (0, "a")]
    with hold("printer", wait=0):
        pass
    later = task.delay()
    bench.advance(10)
    assert later.get(1) == ["c"]


@pytest.mark.parametrize("policy", [*WITH_AN_IDENTITY, "allow"])
def test_discarding_a_lock_ends_only_what_waits_there(bench, policy):
    task = bench.task(on_duplicate=policy, locks=["printer"])
    with bench.held("printer"):
        waiting = [task.delay(number) for number in range(3)]
        task.apply_async(["tomorrow"], countdown=100)
        bench.advance(1)

        found = cancelling.discard_lock(bench.app, "printer")

        assert found == [(task.name, result.id, "waiting") for result in waiting]
        assert_revoked(*waiting)
        task.delay(0)
        bench.advance(1)
    bench.advance(A_DAY)
    assert bench.runs == [(2, 0), (100, "tomorrow")]


def test_a_long_line_is_discarded_in_parts_and_other_tasks_keep_their_turns(bench):
    task, other = (bench.task(on_duplicate="allow", locks=["printer"]) for _ in range(2))
    store = store_of(bench.app)
    line = store.server.key(keys.line(keys.lock("printer")))
    with bench.held("printer"):
        task.delay()
        other.delay("other")
        bench.advance()
        ticket = store.pool.command("ZRANGE", line, 0, 0)[0].decode()
        for number in range(600):  # More than one script goes through.
            name = task.name if number % 10 else other.name
            made_up = json.dumps([f"t{number}", 1, json.loads(ticket)[2], name, uuid()])
            store.pool.command("ZADD", line, number + 1, made_up)

        assert len(cancelling.discard_task(bench.app, task.name)) == 541

        assert store.pool.command("ZCARD", line) == 61
        assert store.pool.command("ZSCORE", line, ticket) is None


def test_discarding_a_task_spares_a_running_job_and_its_retry(bench):
    def body(task, number):
        if not task.request.retries:
            queued.extend([task.delay(number), task.apply_async([2], countdown=5)])
            cancelling.discard_task(bench.app, task.name)
            raise task.retry(countdown=10)

    task, queued = bench.task(body, on_duplicate="rerun"), []
    task.delay(1)
    bench.advance(A_DAY)

    assert bench.runs == [(0, 1), (10, 1)]
    assert_revoked(*queued)


def test_a_cancel_by_id_reaches_a_queued_call_under_allow(bench):
    task = bench.task(on_duplicate="allow", locks=["printer"])
    result = task.delay()
    control.cancel(result)
    bench.advance()
    assert_revoked(result)
    assert bench.runs == []


@pytest.mark.parametrize("target", ["the id", "the lock"])
@pytest.mark.parametrize("policy", ["allow", "join", "wait"])
def test_a_cancel_ends_every_message_with_the_id_and_no_later_one(bench, policy, target):
    task = bench.task(on_duplicate=policy, locks=["printer"])
    with bench.held("printer"):
        for number in range(2):
            task.apply_async([number], task_id="nightly")
        if target == "the id":
            cancelling.cancel_id(bench.app, "nightly")
        else:
            bench.advance(1)
            cancelling.discard_lock(bench.app, "printer")
    bench.advance(1)
    assert bench.runs == []

    task.apply_async(["later"], task_id="nightly")
    bench.app.send_task(task.name, ["sent"], task_id="nightly")
    bench.advance()
    assert [run[1] for run in bench.runs] == ["later", "sent"]


@pytest.mark.parametrize("sender", ["apply_async", "send_task", "a step"])
@pytest.mark.parametrize("policy", ["allow", "join", "wait"])
def test_a_cancel_by_id_spares_a_later_call_with_that_id(bench, policy, sender):
    task = bench.task(on_duplicate=policy, locks=["printer"])
    cancelling.cancel_id(bench.app, "nightly")
    if sender == "send_task":
        bench.app.send_task(task.name, task_id="nightly")
    else:
        link = bench.task().si("next") if sender == "a step" else None
        task.apply_async(task_id="nightly", link=link)
    bench.advance()
    assert bench.runs[0] == (0,)


@pytest.mark.parametrize("countdown", [None, 500])
@pytest.mark.parametrize("policy", ["allow", *WITH_AN_IDENTITY])
def test_a_cancel_by_id_ends_a_step_that_has_yet_to_be_sent(bench, policy, countdown):
    first, task = bench.task(), bench.task(on_duplicate=policy, locks=["printer"])
    result = chain(first.si("first"), task.si("step").set(countdown=countdown)).delay()
    control.cancel(result)
    bench.advance(5)
    assert_revoked(result)

    task.delay("step")
    bench.advance(A_DAY)
    assert [run[1] for run in bench.runs] == ["first", "step"]


@pytest.mark.parametrize("policy", ["latest", "restart"])
def test_a_step_that_was_cancelled_before_it_was_sent_replaces_no_call(bench, policy):
    first, task = bench.task(), bench.task(on_duplicate=policy, unique_on=[])
    result = chain(first.si("first").set(countdown=1), task.si("step")).delay()
    task.apply_async(["call"], countdown=4)
    control.cancel(result)
    bench.advance(A_DAY)

    assert_revoked(result)
    assert [run[1] for run in bench.runs] == ["first", "call"]


@pytest.mark.parametrize("earlier", ["none, and the id is a name", "found", "dropped"])
def test_a_new_chain_can_have_a_cancelled_id(bench, earlier):
    first, task = bench.task(), bench.task()
    task_id = uuid() if earlier in ("found", "dropped") else "nightly"
    if earlier == "found":
        task.apply_async(["old"], task_id=task_id, countdown=500)
    elif earlier == "dropped":
        chain(first.si("first"), task.si("old")).apply_async(task_id=task_id)
    cancelling.cancel_id(bench.app, task_id)
    bench.advance(1)

    chain(first.si("first"), task.si("new")).apply_async(task_id=task_id)
    bench.advance(A_DAY)
    assert [run[1] for run in bench.runs if run[1] != "first"] == ["new"]


@pytest.mark.parametrize("policy", ["allow", "join", "wait"])
def test_a_cancelled_message_stores_nothing_over_a_later_call_with_its_id(bench, policy):
    task, after = bench.task(on_duplicate=policy, locks=["printer"]), bench.task()
    following = (task.si().set(task_id="nightly") | after.si()).delay() if policy != "allow" else 0
    first = following.parent if following else task.apply_async(task_id="nightly")
    control.cancel(first)
    first.forget()

    later = task.apply_async(task_id="nightly", countdown=10)
    bench.advance(1)

    assert later.state == "PENDING"
    assert_revoked(*filter(None, [following]))
    bench.advance(10)
    assert (later.get(1), bench.runs) == ([], [(10,)])


@pytest.mark.parametrize("messages", [1, 2])
def test_a_worker_does_not_bring_back_a_result_that_was_forgotten(bench, messages):
    task = bench.task()
    result = task.delay()
    if messages == 2:
        task.apply_async(task_id=result.id)
    cancel(task)
    result.forget()
    bench.advance()
    assert result.state == "PENDING"


@pytest.mark.parametrize("ignore_result", [False, True])
def test_a_call_after_the_cancel_runs_although_the_body_returned(bench, ignore_result):
    def body(task):
        if len(bench.runs) == 1:
            cancel(task)

    task = bench.task(body, min_interval=300, ignore_result=ignore_result)
    task.delay()
    bench.advance(1)
    assert task.lock_status().state == "idle"
    assert not task.delay().joined
    bench.advance()
    assert bench.runs == [(0,), (1,)]


@pytest.mark.parametrize("policy", ["join", "rerun"])
def test_a_cancel_ends_min_interval(bench, policy):
    task = bench.task(on_duplicate=policy, min_interval=300)
    task.delay()
    bench.advance(1)
    cancel(task)
    assert task.lock_status().state == "idle"
    task.delay()
    bench.advance()
    assert bench.runs == [(0,), (1,)]


@pytest.mark.parametrize("ending", ["returns", "raises", "retries", "replaces"])
@pytest.mark.parametrize("policy", ["join", "latest", "wait", "allow"])
def test_a_body_that_ends_before_it_is_stopped_ends_as_cancelled(bench, policy, ending):
    def body(task):
        cancelling.cancel_id(bench.app, task.request.id)
        if ending == "raises":
            raise ValueError
        if ending == "retries":
            raise task.retry(countdown=600)
        return task.replace(after.si("replacement")) if ending == "replaces" else 1

    task, after = bench.task(body, on_duplicate=policy, locks=["printer"]), bench.task()
    result = (task.si() | after.si("next")).delay()
    bench.advance(1)
    assert_revoked(result.parent, result)
    bench.advance(A_DAY)
    assert bench.runs == [(0,)]


def test_messages_that_count_down_end_at_once(bench):
    task, in_order = bench.task(), bench.task(on_duplicate="wait")
    chained = (task.si().set(countdown=500) | task.si("next")).delay()
    results = [task.apply_async(countdown=500, task_id=uuid()), in_order.apply_async(countdown=500)]
    cancel(task)
    cancel(in_order)
    bench.advance()
    assert_revoked(chained, *results)


def test_discarding_a_lock_ends_the_calls_behind_a_wait_job_that_need_it(bench):
    task = bench.task(on_duplicate="wait", locks=["printer"])
    varying = bench.task(on_duplicate="wait", unique_on=[], locks=["{args[0]}"])
    with bench.held("printer"):
        results = [*(task.delay() for _ in range(5)), varying.delay("printer")]
        varying.delay("scanner")
        bench.advance(1)
        assert len(cancelling.discard_lock(bench.app, "printer")) == 6
    bench.advance(A_DAY)
    assert_revoked(*results)
    assert bench.runs == [(1, "scanner")]


@pytest.mark.parametrize("policy", WITH_AN_IDENTITY)
def test_a_job_that_waits_for_a_named_lock_is_reported_as_waiting(bench, policy):
    task = bench.task(on_duplicate=policy, locks=["printer"])
    with bench.held("printer"):
        task.delay()
        bench.advance(1)
        assert [call.was for call in task.cancel_job()] == ["waiting"]
        assert task.lock_status().jobs == []


@pytest.mark.parametrize("form", ["{name}[{id}]", "{id}\n", " {name}[{id}]\n"])
def test_an_id_is_found_as_people_paste_it(bench, form):
    task = bench.task()
    result = task.delay()
    control.cancel(form.format(name=task.name, id=result.id), app=bench.app)
    assert_revoked(result)
