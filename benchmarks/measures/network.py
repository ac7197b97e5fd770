"""What a job costs when Redis is not on the same machine."""

import time
from collections.abc import Iterator
from statistics import median

import redis

from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS, PLAIN
from benchmarks.rig import Rig
from benchmarks.round_trips import SENT, WAITED
from benchmarks.table import Figures, Table

LATENCY = 0.001


def round_trips(bench: Bench) -> Iterator[Table]:
    """requests about locks that a job waits for, counted in redis-py"""
    count = bench.size(100)

    def counted(rig: Rig) -> Figures:
        caller, worker = rig.directory / "caller", rig.directory / "main"
        by_caller, by_worker = caller.read_bytes(), worker.read_bytes()
        caller.write_bytes(b"")
        worker.write_bytes(b"")
        return {
            "waited for": (by_caller + by_worker).count(WAITED) / count,
            "by the caller": by_caller.count(WAITED) / count,
            "by the worker": by_worker.count(WAITED) / count,
            "sent": (by_caller + by_worker).count(SENT) / count,
        }

    def distinct(rig: Rig, task: str) -> Figures:
        for _ in range(2):  # The first pass connects and loads scripts.
            jobs = rig.number(count)
            rig.send(task, jobs)
            rig.finish(jobs)
            figures = counted(rig)
        return figures

    def duplicate(rig: Rig) -> Figures:
        job = rig.number(1)
        with rig.paused():
            rig.send("empty", job)
            counted(rig)
            rig.order("send", "empty", [(job[0],)] * count)
            figures = counted(rig)
        rig.finish(job)
        return figures

    locking = [name for name in CONTENDERS if name != PLAIN]
    with bench.new_rigs(locking, count_round_trips=True) as rigs:
        for what, trial in {
            "a job, results ignored": lambda rig: distinct(rig, "empty"),
            "a job, results stored": lambda rig: distinct(rig, "stored"),
            "a duplicate call": duplicate,
        }.items():
            yield bench.compare(f"Round trips for {what}, beside Celery's own", rigs, trial, 1)


def latency(bench: Bench) -> Iterator[Table]:
    """distinct empty jobs, with 1 ms added to every reply from Redis"""
    count = bench.size(300)

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        started, sent = rig.send("empty", jobs)
        return {
            "jobs/s": count / (rig.finish(jobs) - started),
            "ms in delay()": 1000 * (sent - started) / count,
            "ms for a PING": 1000 * _ping(rig),
        }

    title = f"{count:,} distinct empty jobs, with 1 ms added to every reply, the broker's too"
    with bench.new_rigs(CONTENDERS, latency=LATENCY) as rigs:
        yield bench.compare(title, rigs, trial, 3)


def typical(bench: Bench) -> Iterator[Table]:
    """as users run it: 10 ms jobs, 1 ms to Redis, every second call a duplicate"""
    count, seconds = bench.size(500), 0.01

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        calls = [(job, seconds) for job in jobs for _ in range(2)]
        started, sent = rig.order("send", "brief", calls)
        # Plain Celery runs both calls. So may any library, if the first has ended by the second.
        ended = rig.finish(jobs, calls=2)
        return {
            "jobs/s": count / (ended - started),
            "runs per job": sum(rig.tally.runs(jobs)) / count,
            "ms in delay()": 1000 * (sent - started) / len(calls),
        }

    title = f"{count:,} jobs of 10 ms, each called twice, results ignored, Redis 1 ms away"
    with bench.new_rigs(CONTENDERS, latency=LATENCY) as rigs:
        yield bench.compare(title, rigs, trial, 5)


def _ping(rig: Rig) -> float:
    times = []
    with redis.Redis(rig.server.host, rig.port) as client:
        for _ in range(21):
            started = time.monotonic()
            client.ping()
            times.append(time.monotonic() - started)
    return median(times)
