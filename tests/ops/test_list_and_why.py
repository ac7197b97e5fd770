"""``list``, ``why`` and ``lock_status`` say what each job is doing, and who is in its way."""

import json
import os
import subprocess
import sys

import pytest
from celery import shared_task

from celery_singleton_lock import Lock, LockStatus, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.ops.status import jobs_in
from celery_singleton_lock.testing import SingletonLocks
from harness.binaries import ROOT
from tests.support import TIMEOUT, journal, wait_until
from tests.support.command_line import abandon, cli, data
from tests.support.local_setup import APP
from tests.support.stage import LEASE

pytestmark = pytest.mark.settings(singleton_lock_ttl=30)


@shared_task(base=SingletonTask, name="sync", locks=["account:{account}"])
def sync(account, part=0):
    journal.work(gate="go")


@shared_task(base=SingletonTask, name="plain_job")
def plain_job(number=0):
    journal.work(gate="go")


@shared_task(base=SingletonTask, name="in_turn", on_duplicate="wait")
def in_turn():
    journal.work(gate="go")


@shared_task(base=SingletonTask, name="any_number", on_duplicate="allow", locks=["printer"])
def any_number():
    pass


@shared_task(base=SingletonTask, name="rarely", min_interval=600)
def rarely():
    pass


@shared_task(base=SingletonTask, name="flaky", bind=True)
def flaky(self):
    raise self.retry(countdown=600)


@pytest.mark.core
def test_a_waiting_job_is_traced_to_the_holder_of_its_lock(celery_setup):
    app, worker = celery_setup.app, celery_setup.worker.hostname()
    first = sync.delay(7)
    [run] = journal.wait_started()
    assert sync.delay(7).joined
    second, third = sync.delay(7, part=2), sync.delay(7, part=3)
    wait_until(lambda: sync.lock_status(7, 3).state == "waiting", timeout=TIMEOUT)

    status = sync.lock_status(account=7, part=3)
    assert isinstance(status, LockStatus)
    assert (status.task_id, status.jobs[0].place) == (third.id, 2)
    assert [(e.state, e.task_id) for e in status.locks["account:7"]] == [
        ("running", first.id),
        ("waiting", second.id),
        ("waiting", third.id),
    ]
    for target in ([third.id], ["sync", "--args", "[7]", "--kwargs", '{"part": 3}']):
        told = cli(app, "why", *target)
        assert told.exit_code == 0
        assert "number 2 in line for the lock 'account:7'" in told.stdout
        assert f"sync[{first.id}] has been running" in told.stdout
        assert f"on {worker} (pid {run.pid})" in told.stdout
        assert "If it has died, its locks free in" in told.stdout
    assert "has 1 holder (limit: 1), with 2 waiting" in cli(app, "why", "account:7").stdout
    assert cli(app, "why", first.id).stdout.count("has been running") == 1

    listed = data(app, "list")
    assert [(job["task_id"], job["state"]) for job in listed["jobs"]] == [
        (first.id, "running"),
        (second.id, "waiting"),
        (third.id, "waiting"),
    ]
    assert [job["waiters"] for job in listed["jobs"]] == [2, 1, 0]
    running, waiting, _ = listed["jobs"]
    assert (running["worker"], running["pid"], running["merged"]) == (worker, run.pid, 1)
    assert 0 <= running["last_heartbeat"] <= running["age"]
    assert 0 < running["lease_left"] <= 30
    assert (waiting["pid"], waiting["lock"]) == (celery_setup.worker.pid, "account:7")
    assert waiting["age"] >= 0
    [lock] = listed["locks"]
    assert (lock["lock"], lock["task_id"], lock["waiters"]) == ("account:7", first.id, 2)

    journal.open("go")
    wait_until(lambda: cli(app, "list").stdout.startswith("Nothing is"), timeout=TIMEOUT)


@pytest.mark.worker(pool="threads")
def test_calls_that_take_turns_are_shown_in_their_order(celery_setup):
    ids = [in_turn.delay().id for _ in range(3)]
    journal.wait_started()
    states = ["running", "waiting", "waiting"]  # A call is "queued" until the worker has it.
    wait_until(lambda: [job.state for job in in_turn.lock_status().jobs] == states, timeout=TIMEOUT)
    assert [job.task_id for job in in_turn.lock_status().jobs] == ids
    told = cli(celery_setup.app, "why", ids[2]).stdout
    assert "number 2 in line for its turn" in told
    assert f"in_turn[{ids[0]}] has been running" in told


@pytest.mark.leaves_keys
@pytest.mark.worker(pool="threads")
def test_a_backoff_and_a_min_interval_are_explained(celery_setup):
    retried, finished = flaky.delay(), rarely.delay()
    wait_until(lambda: flaky.lock_status().state == "retrying", timeout=TIMEOUT)
    wait_until(lambda: rarely.lock_status().state == "finished", timeout=TIMEOUT)
    assert "waits to be retried" in cli(celery_setup.app, "why", retried.id).stdout
    assert "is due in 9m" in str(flaky.lock_status())
    assert "calls join it for 9m" in cli(celery_setup.app, "why", finished.id).stdout


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=3)
@pytest.mark.worker(pool="threads")
def test_the_tickets_of_a_dead_worker_are_not_shown(celery_setup):
    abandon(celery_setup.app, "account:1")
    sync.delay(1)
    wait_until(lambda: sync.lock_status(1).state == "waiting", timeout=TIMEOUT)
    celery_setup.worker.kill()
    wait_until(lambda: sync.lock_status(1).state == "queued", timeout=TIMEOUT)
    assert [entry.state for entry in sync.lock_status(1).locks["account:1"]] == ["running"]


@pytest.mark.leaves_keys
def test_a_dead_holder_and_a_message_that_never_came_are_overdue(app, stage):
    abandon(app, "account:1")
    sync.delay(1)
    assert not sync.lock_status(1).jobs[0].overdue
    stage.wait(31)
    assert sync.lock_status(1).jobs[0].overdue
    told = str(sync.lock_status(1))
    assert "It is overdue: its queue has a backlog or no worker" in told
    assert "has missed a heartbeat" in told
    assert "Its locks free in 9m" in told
    assert cli(app, "list").stdout.count("(overdue)") == 2


@pytest.mark.leaves_keys
def test_list_can_keep_to_one_task(app):
    queued = plain_job.apply_async(countdown=100)
    sync.delay(1)
    abandon(app, "other")
    listed = data(app, "list", "--task", "plain_job")
    assert [(job["state"], job["task_id"]) for job in listed["jobs"]] == [("queued", queued.id)]
    assert 70 < listed["jobs"][0]["due_in"] <= 100
    assert listed["locks"] == []


@pytest.mark.leaves_keys
def test_list_finds_every_lock_when_they_take_many_pages(app):
    for batch in range(25):
        abandon(app, *(f"{batch}:{n}" for n in range(100)), token=f"holder {batch}")
    assert len({lock["lock"] for lock in data(app, "list")["locks"]}) == 2500


def test_columns_line_up_and_control_characters_stay_text(app):
    names = ["a", "two\nlines\x1b[2J", "日本語", "*[x]?", "odd\udcff"]
    with hold(*names, Lock("catalog", shared=True)):
        head, *rows = cli(app, "list").stdout.splitlines()
        assert {lock["lock"] for lock in data(app, "list")["locks"]} == {*names, "catalog"}
        assert "\x1b" not in cli(app, "why", names[1]).stdout
        assert list(data(app, "why", "*[x]?")["locks"]) == ["*[x]?"]
        assert cli(app, "why", "*").exit_code == 3
    assert len(rows) == 6
    assert any(row.startswith("two\\nlines\\x1b[2J") for row in rows)
    assert {row.replace("日本語", "wwwwww").index("running") for row in rows} == {
        head.index("STATE")
    }
    assert all(str(os.getpid()) in row for row in rows)


def test_why_admits_what_redis_cannot_know(app):
    for target in ("in_turn", "any_number", "some-task-id"):
        told = cli(app, "why", target)
        assert told.exit_code == 3
        assert "only once a worker has it" in told.stdout
    assert "only once a worker" not in cli(app, "why", "plain_job").stdout
    with hold("printer"):
        assert any_number.lock_status().state == "held"


def test_why_explains_a_grace_period(app, redis_server):
    assert plain_job.lock_status().grace == 0
    redis_server.client.flushall()
    assert 0 < plain_job.lock_status().grace <= 30
    for command in (["why", "plain_job"], ["why", "a-lock"], ["list"], ["doctor"]):
        assert "Redis has forgotten its locks" in cli(app, *command).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sync", "--args", "[]"], "missing a required argument: 'account'"),
        (["sync", "--args", "[[1]]"], "cannot fill the lock"),
        (["sync", "--args", "7"], "not an array"),
        (["snyc", "--args", "[7]"], "'snyc' is not a singleton task"),
        (["celery.chord"], "celery.chord does not have base=SingletonTask"),
    ],
)
def test_a_wrong_target_is_a_usage_error(app, words, message):
    told = cli(app, "why", *words)
    assert told.exit_code == 2
    assert message in told.output


def test_without_redis_every_command_says_so_and_shows_no_password(app, start_redis):
    server = start_redis("--requirepass", "right-secret")
    app.conf.singleton_lock_url = server.url.replace("//", "//:wrong-secret@")
    for command in (["list"], ["why", "sync", "--args", "[1]"], ["release", "x"], ["sweep"]):
        told = cli(app, *command, "--json")
        assert told.exit_code == 4
        assert "Redis cannot be used" in told.output
        assert "secret" not in told.output
    with pytest.raises(LockUnavailable, match="Redis cannot be used"):
        sync.lock_status(1)


@pytest.mark.settings(task_always_eager=True, singleton_lock_url="not even a URL")
def test_lock_status_needs_no_redis_in_eager_tests(app):
    assert sync.lock_status(1).state == "idle"
    with SingletonLocks() as locks, locks.running(sync, 1) as task_id:
        status = sync.lock_status(1)
        assert (status.state, status.task_id) == ("running", task_id)
        assert sync.lock_status(1, part=2).state == "held"
        assert sync.lock_status(2).state == "idle"


@pytest.mark.core
@pytest.mark.worker(count=0)
def test_it_is_a_subcommand_of_celery(celery_setup):
    command = [sys.executable, "-m", "celery", "-A", APP, "singleton", "why", "sync"]
    with hold("account:7"):
        done = subprocess.run(
            [*command, "--args", "[7]", "--json"],
            env=os.environ | celery_setup.launcher.environment(),
            cwd=ROOT,
            capture_output=True,
            check=True,
        )
    assert json.loads(done.stdout)["locks"]["account:7"][0]["pid"] == os.getpid()


def by_number(name, args, kwargs, options, task=None):
    return {"queue": f"shard {args[0]}" if args else "unsharded"}


@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("routes", "options", "by_call", "by_id"),
    [
        (None, {}, "celery", "Its queue is 'celery'"),
        ({"plain_*": {"queue": "slow"}}, {"priority": 3}, "slow", "Its queue is 'slow'"),
        ({"plain_*": {"queue": "slow"}}, {"queue": "my own"}, "my own", "Its queue is 'my own'"),
        ([by_number], {}, "shard 4", "usual queue is 'unsharded'"),
    ],
)
def test_why_names_the_queue_of_a_queued_job(app, routes, options, by_call, by_id):
    app.conf.task_routes = routes
    queued = plain_job.apply_async([4], **options)
    assert plain_job.lock_status(4).jobs[0].queue == by_call
    assert by_id in cli(app, "why", queued.id).stdout


@pytest.mark.leaves_keys
def test_a_message_that_redis_cannot_see_is_not_said_to_have_ended(app):
    assert "ended" not in cli(app, "why", any_number.delay().id).stdout


@pytest.mark.leaves_keys
def test_a_lost_job_is_called_lost(app, stage):
    message = stage.send()
    stage.start(message)
    stage.wait(LEASE + 1)
    assert "is lost" in cli(app, "why", message.id).stdout


@pytest.mark.leaves_keys
def test_a_reserved_job_comes_before_those_that_wait(stage):
    for _ in range(2):
        stage.ask(stage.receive(stage.send("wait")), reserve=True)
    assert [job.state for job in jobs_in(stage.look())] == ["reserved", "waiting"]
