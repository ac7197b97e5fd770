"""``pause`` lets running jobs finish and makes new ones wait, until ``resume``."""

import contextlib

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.locking.holding import without_waiting
from harness import RedisCluster, SentinelGroup
from tests.support import TIMEOUT, journal, wait_until
from tests.support.command_line import cli, data
from tests.support.lines import in_line
from tests.support.stories import values


@shared_task(base=SingletonTask, name="shop.bill", locks=["account:{account}"])
def bill(account, part=0):
    journal.work(part, gate="go")


@shared_task(base=SingletonTask, name="shop.mail", on_duplicate="wait", unique_on=[])
def mail(part):
    journal.work(part, gate="go")


@shared_task(base=SingletonTask, name="shop.other")
def other():
    pass


@shared_task(base=SingletonTask, name="shop.free", on_duplicate="allow")
def free():
    pass


@pytest.mark.core
@pytest.mark.worker(concurrency=1)
@pytest.mark.parametrize(
    ("target", "task", "args"),
    [("account:7", bill, [7]), ("shop.bill", bill, [7]), ("shop.mail", mail, [])],
    ids=["a lock", "a task", "a task whose calls take turns"],
)
def test_running_jobs_finish_and_new_ones_wait_in_order(celery_setup, target, task, args):
    app, running = celery_setup.app, task.delay(*args, 0)
    journal.wait_started()
    assert cli(app, "pause", target).exit_code == 0
    waiting = [task.delay(*args, part) for part in (1, 2, 3)]
    journal.open("go")
    running.get(TIMEOUT)
    in_line(celery_setup, waiting[-1])
    other.delay().get(TIMEOUT)
    wait_until(lambda: other.lock_status().state == "idle", "the release that follows its result")

    assert len(journal.runs()) == 1
    assert data(app, "why", waiting[0].id)["state"] == "paused"
    assert task.lock_status(*args, 2).state == "paused"
    assert [job["cause"] for job in data(app, "list")["jobs"]] == ["pause"] * 3
    for command in (["why", waiting[1].id], ["list"], ["list", "--task", task.name], ["doctor"]):
        assert "until `singleton resume`" in cli(app, *command).stdout

    assert cli(app, "resume", target).exit_code == 0
    values(waiting)
    assert [run.label for run in journal.runs()] == [0, 1, 2, 3]
    assert cli(app, "resume", target).exit_code == 3


def test_a_pause_for_a_time_needs_no_resume(celery_setup):
    (pause,) = data(celery_setup.app, "pause", "shop.other", "--for", "2s")["pauses"]
    assert 0 < pause["lease_left"] <= 2
    other.delay().get(TIMEOUT)


def test_a_shorter_pause_never_ends_a_longer_one(app):
    def left(*words):
        (pause,) = data(app, "pause", "account:7", *words)["pauses"]
        return pause["lease_left"] and round(pause["lease_left"] / 3600)

    assert [left("--for", time) for time in ("1h", "2s", "3h", "2h")] == [1, 1, 3, 3]
    assert [left(), left("--for", "2s")] == [None, None]
    assert "already paused for longer" in cli(app, "pause", "account:7", "--for", "2s").stdout
    assert cli(app, "resume", "account:7").exit_code == 0


def test_hold_and_direct_calls_wait_too_and_release_ends_no_pause(app):
    cli(app, "pause", "account:7", "--for", "1h")
    cli(app, "pause", "shop.other")
    assert "use `singleton resume`" in cli(app, "release", "account:7", "--force").stdout
    assert "stays so for 59m" in cli(app, "why", "account:7").stdout
    with pytest.raises(LockUnavailable, match="its lock is paused"), hold("account:7", wait=0.1):
        pass
    with pytest.raises(LockUnavailable, match="its task is paused"), without_waiting():
        other()
    for target in ("account:7", "shop.other"):
        cli(app, "resume", target)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["shop.free"], "takes no lock"),
        (["celery.chord"], "celery.chord does not have base=SingletonTask"),
        (["account:{account}"], "is a template"),
        ([""], "locks are named"),
        (["shop.bill", "--for", "soon"], "such as 90s"),
        (["shop.bill", "--for", "0"], "from 1 s"),
    ],
)
def test_what_cannot_be_paused_is_a_usage_error(app, words, message):
    told = cli(app, "pause", *words)
    assert (told.exit_code, message in told.output) == (2, True)


def test_a_misspelt_task_is_pointed_out(app):
    assert "If you meant the task shop.bill" in cli(app, "pause", "shop.bil").stdout
    cli(app, "resume", "shop.bil")


@pytest.mark.first_install
@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_every_command_works_on(app, kind):
    with contextlib.ExitStack() as servers:
        if kind == "sentinel":
            group = servers.enter_context(SentinelGroup())
            app.conf.singleton_lock_url = group.url
            app.conf.singleton_lock_options = {"master_name": group.NAME}
        else:
            cluster = servers.enter_context(RedisCluster())
            node = next(each for each in cluster.nodes if each is not cluster.owner("{singleton}"))
            app.conf.singleton_lock_url = f"redis+cluster://{node.host}:{node.port}"
        queued = other.delay()
        app.control.purge()
        with hold("account:7"):
            assert cli(app, "pause", "shop.other").exit_code == 0
            listed = data(app, "list")
            assert [len(listed[part]) for part in ("jobs", "locks", "pauses")] == [1, 1, 1]
            assert data(app, "why", queued.id)["state"] == "queued"
            assert cli(app, "release", "account:7").exit_code == 1
            assert data(app, "sweep")["checked"] == 3
            assert "was paused" in cli(app, "doctor").stdout
        assert cli(app, "release", queued.id).exit_code == 0
        assert cli(app, "resume", "shop.other").exit_code == 0
        assert cli(app, "list").stdout.startswith("Nothing is")
