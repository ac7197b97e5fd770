"""What a queued or waiting job takes up."""

import time
from collections.abc import Iterator

import psutil

from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.measures.waiting import lock_taken, wait_for_line
from benchmarks.rig import Rig
from benchmarks.table import Figures, Table


def in_redis(bench: Bench) -> Iterator[Table]:
    """Redis's memory per queued job, and what a finished one leaves"""
    count = bench.size(1000)

    def size(client, key) -> int:
        return client.memory_usage(key, samples=0) or 0

    def trial(rig: Rig) -> Figures:
        jobs, before = rig.number(count), set(rig.locks.keys())
        with rig.paused():
            rig.send("empty", jobs)
            keys = sum(size(rig.locks, key) for key in set(rig.locks.keys()) - before)
            messages = size(rig.redis, "celery")
        rig.finish(jobs)
        time.sleep(3)  # A worker deletes its messages' markers in batches, a second or two late.
        return {
            "bytes of locks": keys / count,
            "bytes of message": messages / count,
            "keys left by all, 3 s later": len(set(rig.locks.keys()) - before),
        }

    title = f"Redis's MEMORY USAGE for each of {count:,} queued jobs"
    yield bench.compare(title, bench.rigs(CONTENDERS), trial, 1)


def in_the_worker(bench: Bench) -> Iterator[Table]:
    """the worker's memory per waiter"""
    count = bench.size(5000)

    def trial() -> Figures:
        # A worker that has held a line before would fit this one into the memory that it kept.
        with bench.new_rigs([OURS]) as [rig]:
            main, jobs = psutil.Process(rig.worker.pid), rig.number(count)
            with lock_taken(rig):
                before = main.memory_info().rss
                rig.send("locked", jobs, 0)
                wait_for_line(rig, count)
                growth = main.memory_info().rss - before
            rig.finish(jobs)
        return {"KB per waiter": growth / count / 1000}

    if OURS in bench.contenders:
        title = f"Growth of the main process's resident memory, with {count:,} waiters"
        yield bench.alternate(title, {OURS: trial}, 1)
