"""The examples run, and show what they say they show."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys

import pytest
from celery import shared_task
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from celery_singleton_lock import SingletonTask
from harness import Beat, Worker, wait_until
from harness.binaries import ROOT
from tests.support import journal, need
from tests.support.leaks import check_for_leaks
from tests.support.programs import run_caller


def test_the_demo_measures_overlap_without_the_base_class_and_none_with_it():
    need("redis-server", "valkey-server")
    demo = subprocess.run(
        [sys.executable, "-m", "examples.demo"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )

    assert (demo.returncode, demo.stderr) == (0, "")
    summaries = re.findall(r"(\d+) \w+, (\d+) runs?, at most (\d+) at once", demo.stdout)
    plain, *singletons = [tuple(map(int, summary)) for summary in summaries]
    assert plain[0] == plain[1]
    assert plain[2] > 1
    assert [(runs < calls, overlap) for calls, runs, overlap in singletons] == [(True, 1)] * 3


def test_the_crash_ends_with_a_value_for_both_callers():
    need("redis-server", "valkey-server")
    command = [sys.executable, "-m", "examples.crash", "6"]

    crash = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert (crash.returncode, crash.stderr) == (0, "")
    assert "starts the job again, with a higher fence" in crash.stdout
    assert crash.stdout.endswith("the callers get 'exported' and 'exported'\n")


@pytest.mark.leaves_keys
def test_the_beat_app_never_overlaps_on_two_workers(redis_server):
    app, env = "examples.beat_app", {"REDIS_URL": redis_server.url, "PERIOD": "0.3"}

    with Worker(app, env=env) as one, Worker(app, env=env) as two, Beat(app, env=env) as beat:
        wait_until(lambda: (one.logs() + two.logs()).count("Refreshed news") >= 3, "three runs")

    logs = one.logs() + two.logs()
    events = sorted(re.findall(r"^\[(.{23}).*: (Refreshing|Refreshed) news", logs, re.MULTILINE))
    assert [event for _, event in events[:6]] == ["Refreshing", "Refreshed"] * 3
    assert beat.logs().count("Sending due task") > len(events) / 2
    assert "Traceback" not in logs + beat.logs()


SAVE_THROUGHOUT_A_RUN = """
import sys
from examples.django_app.models import Article

article = Article.objects.create(text="first draft")
print(flush=True)
sys.stdin.readline()
for number in range(20):
    article.text = f"Version {number}"
    article.save()
"""


def test_the_django_app_indexes_the_last_save_with_one_follow_up(redis_server, tmp_path):
    database = tmp_path / "articles.sqlite3"
    env = {"REDIS_URL": redis_server.url, "DATABASE": str(database)}
    django = [sys.executable, "-m", "django"]
    how = {"cwd": ROOT, "env": os.environ | env}
    how["env"]["DJANGO_SETTINGS_MODULE"] = "examples.django_app.settings"
    subprocess.run([*django, "migrate", "--run-syncdb"], check=True, **how)

    def indexed():
        with contextlib.closing(sqlite3.connect(database)) as connection:
            return connection.execute("SELECT words FROM django_app_searchentry").fetchall()

    shell = [*django, "shell", "--verbosity=0", "-c", SAVE_THROUGHOUT_A_RUN]
    with (
        Worker("examples.django_app", env=env) as worker,
        subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **how) as saver,
    ):
        wait_until(lambda: "Indexing article" in worker.logs(), "the first run")
        worker.freeze()  # so that the run stays open, however slow the saves are
        saver.communicate(b"\n")
        worker.thaw()
        wait_until(lambda: indexed() == [("19 version",)], "the last save in the index")
        check_for_leaks([redis_server.client])

    assert worker.logs().count("Indexing article") == 2


@shared_task(base=SingletonTask, locks=["printer"])
def measured(document):
    journal.work(document, gate="print")


@shared_task(base=SingletonTask, max_hold=0.2)
def hung():
    journal.work("hung", gate="never")


@pytest.mark.worker(count=0)
def test_the_signals_feed_prometheus(celery_setup, tmp_path):
    (tmp_path / "metrics").mkdir()
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "metrics")}
    celery_setup.start_worker(env=env, settings={"include": ["examples.metrics"]})

    def sample(name, task):
        # A file that a process has only just made is empty, and the collector would raise at it.
        files = [str(path) for path in (tmp_path / "metrics").iterdir() if path.stat().st_size]
        samples = (s for metric in MultiProcessCollector.merge(files) for s in metric.samples)
        wanted = f"singleton_{name}", {"task": task.name}
        return next((s.value for s in samples if (s.name, s.labels) == wanted), None)

    measured.delay("a")
    journal.wait_started()
    celery_setup.app.send_task(measured.name, ["a"])
    measured.delay("b")
    hung.delay()
    wait_until(lambda: sample("waiting_total", measured) == 2, "the follower and b to wait")
    scraped = text_string_to_metric_families(run_caller(celery_setup, "tests.support.scraper"))
    gauges = {(s.name, s.labels["waits_for"]): s.value for m in scraped for s in m.samples}
    printer = "the lock 'printer'"
    assert gauges["singleton_waiters", "its job"] == gauges["singleton_waiters", printer] == 1
    assert 0 < gauges["singleton_oldest_waiter_seconds", printer] < 60
    journal.open("print")

    wait_until(lambda: sample("hold_seconds_count", measured) == 2, "both runs to be counted")
    wait_until(lambda: sample("merged_total", measured) == 1, "the follower to be counted")
    wait_until(lambda: sample("lost_total", hung) == 1, "the hung job to be counted")
    assert sample("wait_seconds_count", measured) == 2
    assert sample("wait_seconds_sum", measured) > 0
