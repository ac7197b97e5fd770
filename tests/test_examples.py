"""The examples run, and show what they say they show."""

import re
import subprocess
import sys

import pytest

from harness import Beat, Worker, wait_until
from harness.binaries import ROOT
from tests.support import need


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
