"""Jobs that wait for a lock, beside plain Celery running the same jobs with none.

The jobs are queued first, so these rates are the worker's alone.
"""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import WARM_UP, Bench
from benchmarks.contenders import OURS, PLAIN
from benchmarks.measures.throughput import cpu_since
from benchmarks.rig import Rig
from benchmarks.table import Figures, Table


@contextlib.contextmanager
def lock_taken(rig: Rig) -> Iterator[range]:
    """A job holds lock 0 during the block. Its end is tallied under the number given."""
    start, end = rig.number(1), rig.number(1)
    rig.send("blocker", start, 0)
    rig.wait(lambda: all(rig.tally.runs(start)), "the lock to be taken")
    yield end
    (rig.directory / f"gate-{start[0]}").touch()


def wait_for_line(rig: Rig, count: int) -> None:
    """A waiter's message is one that the worker holds unacknowledged."""
    rig.wait(lambda: rig.redis.hlen("unacked") >= count, f"{count} waiters", interval=0.005)


def _drain(rig: Rig, count: int, per_lock: int) -> Figures:
    jobs, work = rig.number(count), rig.work()
    with rig.paused():
        rig.order("send", "locked", [(job, (job - jobs.start) // per_lock) for job in jobs])
        cpu, started = rig.cpu(), time.monotonic()
    return {
        "jobs/s": count / (rig.finish(jobs) - started),
        "messages": (rig.work() - work)["messages"] / count,
        **cpu_since(cpu, rig, count),
    }


def _hand_off(rig: Rig, count: int) -> Figures:
    jobs = rig.number(count)
    with lock_taken(rig) as freed:
        at_first = rig.work()
        with rig.paused():
            rig.send("locked", jobs, 0)
            cpu, started = rig.cpu(), time.monotonic()
        wait_for_line(rig, count)
        lining_up, in_line = time.monotonic() - started, rig.work()
    handing_off = rig.finish(jobs) - rig.tally.times(freed)[0]
    at_last = rig.work()
    return {
        "jobs/s": count / (lining_up + handing_off),
        "hand-offs/s": count / handing_off,
        "messages": (at_last - at_first)["messages"] / count,
        **cpu_since(cpu, rig, count),
        "script µs": (at_last - in_line)["script_time"] / count,
        "commands": (at_last - in_line)["commands"] / count,
    }


def _rigs(bench: Bench) -> list[Rig]:
    rigs = bench.rigs([PLAIN, OURS])
    for rig in rigs:
        _drain(rig, bench.size(WARM_UP), 10)
    return rigs


def one_lock(bench: Bench) -> Iterator[Table]:
    """hand-offs on one lock, with 500 and with 5,000 waiters"""

    def trial(count: int, rig: Rig) -> Figures:
        figures = _hand_off(rig, count) if rig.contender == OURS else _drain(rig, count, count)
        del figures["caller µs"]
        return {"jobs/s": figures["jobs/s"], "hand-offs/s": figures["jobs/s"]} | figures

    rigs = _rigs(bench)
    for count, rounds in ((bench.size(500), 5), (bench.size(5000), 2)):
        title = f"{count:,} empty jobs that all wait for one lock; in plain Celery, for none"
        table = bench.compare(title, rigs, partial(trial, count), rounds)
        table.note = (
            "jobs/s counts the time to line up as well. messages: through the broker, per job.\n"
            "  script µs, commands: Redis's work per hand-off, the broker's commands included"
        )
        yield table


def many_locks(bench: Bench) -> Iterator[Table]:
    """200 locks with 10 jobs each"""
    locks = bench.size(200)

    def trial(rig: Rig) -> Figures:
        figures = _drain(rig, 10 * locks, 10)
        del figures["caller µs"]
        return figures

    title = f"{locks:,} locks with 10 empty jobs each, queued lock by lock; in plain Celery, none"
    yield bench.compare(title, _rigs(bench), trial, 3)


def backlog(bench: Bench) -> Iterator[Table]:
    """a lock's line, while unrelated tasks fill the queue"""
    waiters, others = bench.size(100), bench.size(2000)

    def trial(rig: Rig) -> Figures:
        line, rest = rig.number(waiters), rig.number(others)
        with lock_taken(rig) as freed:
            rig.send("locked", line, 0)
            wait_for_line(rig, waiters)
            with rig.paused():
                rig.send("unrelated", rest)
        rest_ended, line_ended = rig.finish(rest), rig.finish(line)
        started = rig.tally.times(freed)[0]
        behind = sum(ended > line_ended for ended in rig.tally.times(rest))
        return {
            "hand-offs/s": waiters / (line_ended - started),
            "s for the line": line_ended - started,
            "s for the backlog": rest_ended - started,
            "% of the backlog left when the line ends": 100 * behind / others,
        }

    title = f"{waiters:,} waiters on one lock, and {others:,} unrelated tasks of 2 ms in the queue"
    yield bench.compare(title, bench.rigs([OURS]), trial, 3)
