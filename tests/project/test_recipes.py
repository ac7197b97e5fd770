"""The recipes run as they are printed, and do what their pages say."""

import functools
import http.server
import os
import re
import runpy
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import pytest
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import JobLost, LockUnavailable, control, hold
from celery_singleton_lock.testing import SingletonLocks
from harness import Worker, network_guard, release_port, reserve_port, wait_until
from harness.binaries import ROOT
from harness.ports import HOST
from tests.support import TIMEOUT, journal
from tests.support.deliveries import is_alive
from tests.support.pages import block_with, blocks

#: What the pages leave to the reader. Each of the app's own functions notes that it was called.
PRELUDE = """
import collections, contextlib, functools, math, os, signal, subprocess
from datetime import timedelta

from celery import Celery, chain, current_task
from celery_singleton_lock import ConfigurationError, Lock, LockUnavailable, SingletonTask, control
from harness import Journal

app = Celery("tasks", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
journal = Journal()

def note(label, *args):
    journal.work(label, args=args, at=app.now().timestamp())

for name in (
    "send_email index_article add_up index_text book take_from_stock load_feed write_statement "
    "fill_cache"
).split():
    globals()[name] = functools.partial(note, name)

notes = []

def save_note(user_id, text):
    notes.append([user_id, text])

def unsent_notes(user_id):
    return [text for user, text in notes if user == user_id]

def mark_sent(texts):
    notes[:] = [note for note in notes if note[1] not in texts]

def plan_of(customer):
    return customer

def write_report(customer, report):
    journal.work(customer, gate="reports")

def write_orders(user_id, columns):
    journal.work("orders", gate=columns)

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


@pytest.fixture
def open_cookbook(tmp_path, monkeypatch):
    """Saves the recipes as the module ``tasks``, and gives its names."""
    nightly = block_with("workflows.md", "spans_workflow")
    recipes = [block for block in blocks("recipes.md") if not block.startswith("# stubs.py")]
    path = tmp_path / "tasks.py"

    def open_cookbook(url, *more_code):
        path.write_text("\n".join([PRELUDE, *recipes, nightly, *more_code]))
        monkeypatch.setenv("REDIS_URL", url)
        return runpy.run_path(str(path), run_name="tasks")

    return open_cookbook


@pytest.fixture
def worker(tmp_path):
    """Makes a worker for the module that ``open_cookbook`` has saved. ``with`` starts it."""
    return functools.partial(Worker, "tasks", env={"PYTHONPATH": str(ROOT)}, cwd=tmp_path)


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


def test_twenty_notes_make_one_digest_and_a_note_during_its_run_makes_the_next(recipes, clock):
    notify = recipes["notify"]
    names = notify.__globals__
    send_email = names["send_email"]

    def send_email_while_a_note_comes(user_id, notes):
        names["send_email"] = send_email
        send_email(user_id, notes)
        notify(7, "late")

    names["send_email"] = send_email_while_a_note_comes
    texts = [f"note {number}" for number in range(20)]
    for text in texts:
        notify(7, text)
        clock.advance(25)
    clock.advance(3600)

    assert calls_of("send_email") == [[7, texts], [7, ["late"]]]
    assert seconds_of("send_email") == [0, 600]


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
    open_cookbook, worker, redis_server, tmp_path
):
    (tmp_path / "build").write_text(BUILD)
    (tmp_path / "build").chmod(0o755)
    recipes = open_cookbook(redis_server.url)
    build, nightly = recipes["build"], recipes["nightly"]

    with recipes["app"] as app, worker(concurrency=2):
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


#: A service that has only the stub. The workers' own service has already called ``reindex(6)``.
OTHER_SERVICE = """
from stubs import app, reindex

assert reindex.delay(6).joined
for _ in range(20):
    print(reindex.delay(7).id)
    print(app.send_task("tasks.reindex", [8]).id)
    app.send_task("tasks.send_receipt", [9])
print(app.send_task("tasks.send_digest", [10]).id)
"""


@pytest.mark.leaves_keys
def test_a_stub_sends_one_message_for_twenty_calls_and_send_task_sends_twenty(
    open_cookbook, worker, redis_server, tmp_path
):
    recipes = open_cookbook(redis_server.url)
    (tmp_path / "service").mkdir()
    (tmp_path / "service" / "stubs.py").write_text(block_with("recipes.md", "# stubs.py"))

    with recipes["app"] as app:
        recipes["reindex"].delay(6)
        ids = subprocess.check_output(
            [sys.executable, "-c", OTHER_SERVICE],
            cwd=tmp_path / "service",
            env=network_guard.passed_on(os.environ | {"PYTHONPATH": str(ROOT)}),
            text=True,
            timeout=TIMEOUT,
        ).split()
        assert redis_server.client.llen("celery") == 1 + 1 + 20 + 20 + 1
        with worker(concurrency=1):
            # The last id is the digest's, which would take ten minutes if its debounce applied.
            wait_until(lambda: all(app.AsyncResult(each).successful() for each in ids), "all jobs")

    assert calls_of("index_article") == [[6], [7]] + [[8]] * 20
    assert calls_of("send_email") == [[9]]


@pytest.mark.leaves_keys
def test_a_beat_job_with_acks_late_starts_again_after_a_kill_and_one_without_is_lost(
    open_cookbook, worker, redis_server
):
    pages_tasks = block_with("beat.md", "beat_schedule") + block_with("beat.md", "acks_late")
    body = ':\n    journal.work(current_task.name, gate="after the kill")'
    recipes = open_cookbook(
        redis_server.url, "app.conf.singleton_lock_ttl = 2", pages_tasks.replace(": ...", body)
    )

    with recipes["app"], worker(concurrency=2) as doomed:
        books, feed = recipes["close_books"].delay(), recipes["refresh_feed"].delay("news")
        journal.wait_started(count=2)
        doomed.stop()
        journal.open("after the kill")
        with worker(concurrency=2):
            books.get(TIMEOUT)
            with pytest.raises(JobLost):
                feed.get(TIMEOUT)

    assert [len(journal.runs(name)) for name in ("tasks.close_books", "refresh_feed")] == [2, 1]


class Api(http.server.BaseHTTPRequestHandler):
    """Answers a path that ends in "banned" with a 429 the first time, and any other with itself."""

    def do_GET(self):
        is_banned = self.path.endswith("banned") and not journal.runs(self.path)
        journal.work(self.path)
        self.send_response(429 if is_banned else 200)
        if is_banned and "no-header" not in self.path:
            last = self.path.split("/")[-2]
            self.send_header("Retry-After", {"empty": "", "soon": "soon"}.get(last, "2"))
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.fixture
def api_url(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    port = reserve_port()
    with http.server.HTTPServer((HOST, port), Api) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://{HOST}:{port}"
        server.shutdown()
    release_port(port)


@pytest.mark.leaves_keys
def test_after_a_429_no_job_of_that_customer_starts_on_any_worker_until_the_ban_ends(
    open_cookbook, worker, redis_server, api_url
):
    recipes = open_cookbook(redis_server.url, "import requests")
    fetch = recipes["fetch"]

    def seconds_paused(customer):
        pauses = control.status(f"api:{customer}", app=fetch.app).pauses
        return pauses and pauses[0].lease_left

    with recipes["app"], worker(concurrency=1), worker(concurrency=1):
        # Without the header the ban is a minute, so this customer's jobs wait to the test's end.
        fetch.delay("a", f"{api_url}/a/no-header/banned")
        assert 30 < wait_until(lambda: seconds_paused("a"), "the first ban") <= 60
        for page in range(4):
            fetch.delay("a", f"{api_url}/a/{page}")

        for unreadable in ("empty", "soon"):
            fetch.delay(unreadable, f"{api_url}/{unreadable}/banned")
            assert 30 < wait_until(partial(seconds_paused, unreadable), "a ban of a minute") <= 60

        results = [fetch.delay("b", f"{api_url}/b/banned")]
        wait_until(lambda: seconds_paused("b"), "the second ban")
        results += [fetch.delay("b", f"{api_url}/b/{page}") for page in range(2)]
        assert [each.get(TIMEOUT) for each in results] == ["/b/banned", "/b/0", "/b/1"]

    first_ban, _, _, second_ban, *later = journal.runs()
    assert (first_ban.label, second_ban.label) == ("/a/no-header/banned", "/b/banned")
    assert sorted(run.label for run in later) == ["/b/0", "/b/1", "/b/banned"]
    assert later[0].start - second_ban.start > 1.99


@pytest.mark.leaves_keys
def test_jobs_that_an_empty_queue_hides_ask_for_as_many_workers_as_can_run_them(
    open_cookbook, worker, redis_server
):
    recipes = open_cookbook(redis_server.url)

    def workers_wanted():
        return recipes["workers_wanted"](redis_server.client.llen("celery"), slots_per_worker=2)

    def wait_for_states(**counts):
        def states():
            return Counter(job.state for job in control.listing(app=app).jobs)

        wait_until(lambda: states() == counts, f"the jobs to be {counts}")

    with recipes["app"] as app:
        assert workers_wanted() == 0
        control.pause("exports:pro", app=app)
        for report in range(50):
            recipes["export"].delay("pro", report)  # Five of these may run at once.

        with worker(concurrency=2):
            wait_for_states(waiting=50)
            assert (redis_server.client.llen("celery"), workers_wanted()) == (0, 1)

            control.resume("exports:pro", app=app)
            wait_for_states(running=2, reserved=3, waiting=45)
            assert (redis_server.client.llen("celery"), workers_wanted()) == (0, 3)
            with worker(concurrency=4):
                wait_for_states(running=5, waiting=45)
                assert workers_wanted() == 3


def test_a_statement_waits_half_a_minute_and_a_cache_does_not_wait(recipes, clock):
    with clock.held("account:7"):
        given_up, skipped = recipes["make_statement"].delay(7), recipes["warm_cache"].delay(7)
        clock.advance(29)
        assert (given_up.state, skipped.state) == ("PENDING", "FAILURE")
        clock.advance(2)
        in_time = recipes["make_statement"].delay(7)
        clock.advance(20)
    clock.advance(1)

    assert [type(each.result) for each in (given_up, skipped)] == [LockUnavailable] * 2
    assert in_time.successful()
    assert (calls_of("write_statement"), calls_of("fill_cache")) == ([[7]], [])


def test_a_pause_and_a_cancel_work_on_the_stopped_clock(recipes, clock):
    control.pause("account:7", 20, recipes["app"])
    recipes["make_statement"].delay(7)
    cancelled = recipes["reindex"].delay(7)
    recipes["reindex"].cancel_job(7)
    clock.advance(19)
    assert (calls_of("write_statement"), cancelled.state) == ([], "REVOKED")
    clock.advance(2)

    assert (calls_of("write_statement"), calls_of("index_article")) == ([[7]], [])


@pytest.mark.leaves_keys
def test_the_button_cancels_a_queued_and_a_running_export_and_a_skip_is_logged_quietly(
    open_cookbook, worker, redis_server
):
    recipes = open_cookbook(redis_server.url)
    export, panel, cancel = (recipes[n] for n in ("export_orders", "export_panel", "cancel_export"))
    idle = {"state": "idle", "can_cancel": False}

    with recipes["app"] as app:
        assert panel(7) == idle
        queued = export.delay(7, "first")
        cancel("7")  # The text is another job.
        assert (panel("7"), panel(7)) == (idle, {"state": "queued", "can_cancel": True})
        cancel(7)
        assert panel(7) == idle

        with worker(concurrency=2) as started:
            running = export.delay(7, "second")
            journal.wait_started("orders")
            second_click = export.delay(7, "second")
            assert panel(7) == {"state": "running", "can_cancel": True}
            cancel(7)
            assert panel(7) == idle
            journal.open("third")
            export.delay(7, "third").get(TIMEOUT)
            for result in (queued, running, second_click):
                with pytest.raises(TaskRevokedError):
                    result.get(TIMEOUT)
            wait_until(lambda: panel(7) == idle, "the last export to end")

            with hold("account:7", app=app), pytest.raises(LockUnavailable):
                recipes["warm_cache"].delay(7).get(TIMEOUT)
            skip = r"INFO.*warm_cache.* raised expected: LockUnavailable"
            wait_until(lambda: re.search(skip, started.logs()), "the skip to be logged")
            assert "Traceback" not in started.logs()

    assert [run.error for run in journal.runs("orders")] == ["JobCancelled", None]
    assert journal.max_overlap("orders") == 1
