"""Jobs and calls that meet no contention."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.bench import WARM_UP, Bench
from benchmarks.contenders import CONTENDERS, OURS, SETUPS
from benchmarks.rig import Rig
from benchmarks.table import Figures, Table

JOBS = 2000
CPU_NOTE = "µs: CPU time for each, in the caller, the worker's main process, its children and Redis"


def cpu_since(before: Counter[str], rig: Rig, count: int) -> Figures:
    return {f"{role} µs": (now - before[role]) / count for role, now in rig.cpu().items()}


def send_and_run(rig: Rig, count: int, task: str = "empty") -> Figures:
    """From the first call to the end of the last body. The worker runs while the caller sends."""
    numbers, cpu = rig.number(count), rig.cpu()
    started, _ = rig.send(task, numbers)
    return {"jobs/s": count / (rig.finish(numbers) - started), **cpu_since(cpu, rig, count)}


def jobs(bench: Bench) -> Iterator[Table]:
    """distinct empty jobs, sent and run, with results ignored"""
    count = bench.size(JOBS)
    title = f"{count:,} distinct empty jobs, sent and run, results ignored"
    table = bench.compare(title, bench.rigs(SETUPS), lambda rig: send_and_run(rig, count), 5)
    table.note = CPU_NOTE
    yield table


def results(bench: Bench) -> Iterator[Table]:
    """the same with stored results"""

    def trial(rig: Rig, count: int) -> Figures:
        figures = send_and_run(rig, count, "stored")
        rig.wait(lambda: len(rig.redis.keys("celery-task-meta-*")) == count, f"{count} results")
        rig.redis.delete(*rig.redis.keys("celery-task-meta-*"))
        return figures

    count, rigs = bench.size(JOBS // 2), bench.rigs(CONTENDERS)
    for rig in rigs:
        trial(rig, bench.size(WARM_UP))
    title = f"{count:,} distinct empty jobs, sent and run, results stored"
    yield bench.compare(title, rigs, lambda rig: trial(rig, count), 5)


def duplicates(bench: Bench) -> Iterator[Table]:
    """calls of a job that is already queued"""
    count = bench.size(5000)

    def trial(rig: Rig) -> Figures:
        job = rig.number(1)
        with rig.paused():
            rig.order("send", "empty", [(job[0],)] * bench.size(WARM_UP))
            cpu, work = rig.cpu(), rig.work()
            started, ended = rig.order("send", "empty", [(job[0],)] * count)
            used, work = cpu_since(cpu, rig, count), rig.work() - work
        rig.finish(job)
        return {
            "calls/s": count / (ended - started),
            "caller µs": used["caller µs"],
            "Redis µs": used["Redis µs"],
            "messages": work["messages"] / count,
        }

    rigs = bench.rigs(["celery-once-task", "celery-once", "celery-singleton", OURS])
    yield bench.compare(f"{count:,} calls of a job that is already queued", rigs, trial, 5)
