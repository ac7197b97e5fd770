"""Which part of the library each microsecond of a job goes to."""

from collections.abc import Iterator
from statistics import median

from benchmarks import samples
from benchmarks.bench import Bench
from benchmarks.contenders import OURS, PLAIN
from benchmarks.measures.throughput import JOBS, send_and_run
from benchmarks.rig import PROCESSES, Rig
from benchmarks.table import Figures, Table
from celery_singleton_lock.store.scripts import script

_SCRIPTS = ("claim", "confirm", "deliver", "finish")
#: A round gives some 350 samples of the children, so ten tell parts of 10 µs apart.
_ROUNDS = 10


def profile(bench: Bench) -> Iterator[Table]:
    """the CPU time of an empty job, by part of the library and by script"""
    count = bench.size(JOBS)
    with bench.new_rigs([PLAIN, OURS], take_samples=True) as rigs:
        for rig in rigs:
            samples.forget(rig.directory)
        title = f"{count:,} distinct empty jobs, sent and run, results ignored"
        totals = bench.compare(title, rigs, lambda rig: send_and_run(rig, count), _ROUNDS)
        yield totals
        for rig in rigs:
            if rig.contender == OURS:
                yield Table("This library's times, by part", _by_part(rig, totals))
                yield Table("One run of a script, without system calls", _by_script(rig, count))


def _by_part(rig: Rig, totals: Table) -> dict[str, list[Figures]]:
    """Shares out each process's measured time among the parts, in proportion to their samples."""
    rows: dict[str, list[Figures]] = {part: [{}] for part in (samples.CELERY, *samples.PARTS)}
    for process in PROCESSES:
        taken, column = samples.so_far(rig.directory, process), f"{process} µs"
        spent = median(totals.values(rig.contender, column))
        for part, number in taken.items():
            rows[part][0][column] = spent * number / taken.total()
    return rows


def _by_script(rig: Rig, count: int) -> dict[str, list[Figures]]:
    """How long each run of a script took, from a slow log that is set to list every command."""
    entries = 100 * count
    rig.redis.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", entries)
    send_and_run(rig, count)
    rig.redis.config_set("slowlog-log-slower-than", -1)
    log = rig.redis.slowlog_get(entries)
    return {
        name: [
            {"Redis µs": entry["duration"]}
            for entry in log
            if entry["command"].startswith(b"EVALSHA " + script(name).sha)
        ]
        for name in _SCRIPTS
    }
