"""The recipes run as they are printed, and do what their pages say."""

import re
import runpy

import pytest
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import LockUnavailable, hold
from celery_singleton_lock.testing import SingletonLocks
from harness import Worker, wait_until
from harness.binaries import ROOT
from tests.support import TIMEOUT, journal
from tests.support.deliveries import is_alive

#: What the pages leave to the reader. Each of the app's own functions notes that it was called.
PRELUDE = """
import contextlib, functools, os, signal, subprocess
from datetime import timedelta

from celery import Celery, chain
from celery_singleton_lock import Lock, SingletonTask
from harness import Journal

app = Celery("cookbook", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
journal = Journal()

def note(label, *args):
    journal.work(label, args=args, at=app.now().timestamp())

for name in "send_email index_article add_up index_text book take_from_stock load_feed".split():
    globals()[name] = functools.partial(note, name)

def plan_of(customer):
    return customer

def write_report(customer, report):
    journal.work(customer, gate="reports")

@app.task
def extract(customer):
    journal.work("extract", gate="extract")
    return customer

@app.task
def transform(customer):
    return customer

@app.task
def load(customer):
    return f"loaded {customer}"
"""
#: The commit "slow" starts a process of its own, says which, and never ends.
BUILD = '#!/bin/sh\n[ "$1" = slow ] || exit 0\nsleep 40 &\necho $! > new && mv new pid\nwait\n'


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def open_cookbook(tmp_path, monkeypatch):
    """Saves the recipes as one module, and gives its names."""
    [nightly] = [block for block in blocks("workflows.md") if "spans_workflow" in block]
    path = tmp_path / "cookbook.py"
    path.write_text("\n".join([PRELUDE, *blocks("recipes.md"), nightly]))

    def open_cookbook(url):
        monkeypatch.setenv("REDIS_URL", url)
        return runpy.run_path(str(path), run_name="cookbook")

    return open_cookbook


@pytest.fixture
def clock():
    with SingletonLocks() as locks:
        yield locks


@pytest.fixture
def recipes(open_cookbook, clock, tmp_path):
    """The recipes on a stopped clock, with no server."""
    recipes = open_cookbook(f"redis+socket://{tmp_path}/none.sock")
    clock.queue_calls(recipes["app"])
    return recipes


def calls_of(label):
    return [run.details["args"] for run in journal.runs(label)]


def seconds_of(label):
    """When each run started, from the first."""
    times = [run.details["at"] for run in journal.runs(label)]
    return [round(time - times[0]) for time in times]


def test_three_webhooks_send_one_email_and_support_sends_another(recipes, clock):
    for order in (7, 7, 8, 7):
        recipes["send_receipt"].delay(order)
        clock.advance(600)
    assert calls_of("send_email") == [[7], [8]]

    recipes["resend_receipt"](7)
    clock.advance(12 * 3600 - 2400)
    assert calls_of("send_email") == [[7], [8], [7]]

    clock.advance(1)
    recipes["send_receipt"].delay(7)
    clock.advance()
    assert calls_of("send_email") == [[7], [8], [7], [7]]


def test_twenty_changes_during_a_run_give_one_more(recipes, clock):
    with clock.running(recipes["reindex"], 7):
        for _ in range(20):
            recipes["reindex"].delay(7)
        clock.advance(1)
        assert calls_of("index_article") == []
    clock.advance(1)

    assert calls_of("index_article") == [[7]]


def test_totals_are_refreshed_once_a_minute_and_after_the_last_change(recipes, clock):
    for _ in range(3):
        recipes["refresh_totals"].delay(7)
        clock.advance(10)
    clock.advance(300)

    assert seconds_of("add_up") == [0, 60]


def test_a_draft_is_indexed_each_minute_and_after_the_last_keystroke(recipes, clock):
    for second in range(0, 100, 4):
        recipes["index_draft"].delay(7, f"text at {second} s")
        clock.advance(4)
    clock.advance(300)

    assert calls_of("index_text") == [[7, "text at 56 s"], [7, "text at 96 s"]]
    assert seconds_of("index_text") == [0, 96 + 5 - 60]


def test_every_entry_is_posted_in_order(recipes, clock):
    with clock.running(recipes["post_entry"], 7, 0):
        for amount in (3, 1, 1, 2):
            recipes["post_entry"].delay(7, amount)
        clock.advance(1)
        assert calls_of("book") == []
    clock.advance(1)

    assert calls_of("book") == [[7, 3], [7, 1], [7, 1], [7, 2]]


def test_a_plan_sets_the_limit_and_each_item_has_its_lock(recipes, clock):
    journal.open("reports")
    export, reserve = recipes["export"], recipes["reserve"]

    with clock.running(export, "pro", 1), clock.running(export, "free", 1), clock.held("stock:b"):
        export.delay("pro", 2)
        export.delay("free", 2)
        reserve.delay(1, ["a", "b"])
        reserve.delay(2, ["c"])
        clock.advance(1)
        assert [run.label for run in journal.runs()] == ["pro", "take_from_stock"]
    clock.advance(1)

    assert len(journal.runs("free")) == 1
    assert calls_of("take_from_stock") == [[["c"]], [["a", "b"]]]


@pytest.mark.leaves_keys
def test_a_push_ends_the_builds_processes_and_a_workflow_keeps_its_lock(
    open_cookbook, redis_server, tmp_path
):
    (tmp_path / "build").write_text(BUILD)
    (tmp_path / "build").chmod(0o755)
    recipes = open_cookbook(redis_server.url)
    build, nightly = recipes["build"], recipes["nightly"]

    with (
        recipes["app"] as app,
        Worker("cookbook", concurrency=2, env={"PYTHONPATH": str(ROOT)}, cwd=tmp_path),
    ):
        old = build.delay("main", "slow")
        wait_until((tmp_path / "pid").exists, "the first build")
        compiler = int((tmp_path / "pid").read_text())
        assert is_alive(compiler)
        assert build.delay("main", "quick").get(TIMEOUT) == 0
        with pytest.raises(TaskRevokedError):
            old.get(TIMEOUT)
        wait_until(lambda: not is_alive(compiler), "the first build's own process to end")

        first = nightly.delay(7)
        journal.wait_started("extract")
        second = nightly.delay(7)
        with pytest.raises(LockUnavailable), hold("customer:7", wait=0, app=app):
            pass
        journal.open("extract")
        assert [first.get(TIMEOUT), second.get(TIMEOUT)] == ["loaded 7"] * 2
        with hold("customer:7", wait=TIMEOUT, app=app):
            assert len(journal.runs("extract")) == 1
