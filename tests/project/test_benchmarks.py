"""The benchmark still runs, and gives no figure for jobs that did not run exactly once."""

import re
import subprocess
import sys

import pytest

from benchmarks.bench import Bench
from benchmarks.contenders import PLAIN
from benchmarks.measures import MEASURES
from benchmarks.rig import BenchmarkError
from harness.binaries import ROOT
from tests.support import need


@pytest.fixture(autouse=True)
def _needs_redis():
    need("redis-server", "valkey-server")


def test_every_measure_prints_a_table():
    pytest.importorskip("gevent")
    options = ["--only=ours,floor", "--rounds=1", "--scale=0.001", "--lease=3"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )

    assert (run.returncode, run.stderr) == (0, "")
    assert set(re.findall(r"^\[(\S+)\]", run.stdout, re.MULTILINE)) == set(MEASURES)


def test_a_job_that_runs_twice_or_never_fails_its_measure(monkeypatch):
    bench = Bench([PLAIN], rounds=1, scale=0.001, concurrency=2, lease=30)
    with bench.new_rigs([PLAIN]) as [rig]:
        twice = rig.number(1)
        for runs in (1, 2):
            rig.send("empty", twice)
            rig.wait(lambda runs=runs: rig.tally.runs(twice)[0] == runs, "the job to run")
        with pytest.raises(BenchmarkError, match="1 of 1 jobs ran more than once"):
            rig.finish(twice)

        monkeypatch.setattr("benchmarks.rig.PATIENCE", 0)
        with pytest.raises(BenchmarkError, match="3 of 3 jobs never ran"):
            rig.finish(rig.number(3))
