"""The benchmark still runs, and gives no figure for jobs that did not run exactly once."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis

from benchmarks.__main__ import main
from benchmarks.bench import Bench
from benchmarks.contenders import PLAIN
from benchmarks.measures import MEASURES
from benchmarks.rig import BenchmarkError
from benchmarks.round_trips import LOCK_DB
from harness import Process, RedisServer
from tests.support import need
from tests.support.epochs import write_old_epoch
from tests.support.warm_start import fork_server


@pytest.fixture(autouse=True)
def _quick_starts(monkeypatch):
    """The measures start some twenty workers. Each is forked, and finds a Redis long in use."""
    need("redis-server", "valkey-server")
    start = Process.start

    def start_quickly(process, **options):
        if process.command[1] == "-m" and "--pool=gevent" not in process.command:
            process.fork_server = fork_server
        start(process, **options)
        if isinstance(process, RedisServer):
            with Redis(process.host, process.port, LOCK_DB) as locks:
                write_old_epoch(locks)
        return process

    monkeypatch.setattr(Process, "start", start_quickly)


def test_every_measure_prints_a_table(capsys):
    pytest.importorskip("gevent")
    options = ["--only=ours,floor", "--rounds=1", "--scale=0.001", "--lease=3"]
    # These mostly wait for a lease to pass, so they do it side by side.
    apart = ["killed-waiters", "recovery", "idle", "leases"]
    batches = [[name for name in MEASURES if name not in apart], *([name] for name in apart)]

    with ThreadPoolExecutor(len(batches)) as threads:
        codes = set(threads.map(lambda batch: main([*batch, *options]), batches))

    printed = capsys.readouterr()
    assert (codes, printed.err) == ({0}, "")
    assert set(re.findall(r"^\[(\S+)\]", printed.out, re.MULTILINE)) == set(MEASURES)


def test_a_rate_is_measured_again_while_the_host_steals_time(monkeypatch):
    stolen = iter([0, 9, 9, 9])  # Before and after each try.
    monkeypatch.setattr("benchmarks.bench._seconds_stolen", lambda: next(stolen))
    rates = iter([{"jobs/s": 2}, {"jobs/s": 1}])
    bench = Bench([], rounds=1, scale=1, concurrency=2, lease=30)

    assert bench.alternate("", {"a": lambda: next(rates)}, 1).values("a", "jobs/s") == [1]


def test_a_job_that_runs_twice_or_never_fails_its_measure(monkeypatch):
    bench = Bench([PLAIN], rounds=1, scale=0.001, concurrency=2, lease=30)
    with bench.new_rigs([PLAIN]) as [rig]:
        twice = rig.number(1)
        for runs in (1, 2):
            rig.send("empty", twice)
            rig.wait(lambda runs=runs: rig.tally.runs(twice)[0] == runs, "the job to run")
        with pytest.raises(BenchmarkError, match="1 of 1 jobs ran too often"):
            rig.finish(twice)

        monkeypatch.setattr("benchmarks.rig.PATIENCE", 0)
        with pytest.raises(BenchmarkError, match="3 of 3 jobs never ran"):
            rig.finish(rig.number(3))
