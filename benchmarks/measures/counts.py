"""What a job costs in Python calls and Redis commands. Unlike times, these hardly depend on the
machine or its load, so they can be compared between runs."""

import contextlib
from collections.abc import Iterator
from functools import partial

from benchmarks import python_calls
from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS, PLAIN
from benchmarks.monitor import commands
from benchmarks.rig import PROCESSES, Rig
from benchmarks.round_trips import LOCK_DB
from benchmarks.table import Figures, Table

_NOTE = (
    "caller, main, children: Python calls in those processes. +: more than in plain Celery\n  "
    "lock commands, other commands: Redis commands, with scripts and the commands that they call"
)


def counts(bench: Bench) -> Iterator[Table]:
    """Python calls and Redis commands, for a job and for a duplicate call"""
    count = bench.size(200)

    def distinct(rig: Rig, task: str) -> Figures:
        for size in (4, count):  # The first pass connects and loads scripts.
            jobs = rig.number(size)
            with _counted(rig, size) as figures:
                # With all jobs queued first, the worker's loop turns equally often on any machine.
                with rig.paused():
                    rig.send(task, jobs)
                rig.finish(jobs)
        return figures

    def duplicate(rig: Rig) -> Figures:
        job = rig.number(1)
        with rig.paused():
            rig.order("send", "empty", [(job[0],)] * 2)
            with _counted(rig, count) as figures:
                rig.order("send", "empty", [(job[0],)] * count)
        rig.finish(job)
        return {name: figures[name] for name in ("caller", "lock commands")}

    with bench.new_rigs(CONTENDERS, count_calls=True) as rigs:
        for task, results in {"empty": "ignored", "stored": "stored"}.items():
            title = f"Counts for an empty job, results {results}"
            table = bench.compare(title, rigs, partial(distinct, task=task), 1)
            _add_differences(table)
            table.note = _NOTE
            yield table
        locking = [rig for rig in rigs if rig.contender != PLAIN]
        yield bench.compare("Counts for a duplicate call", locking, duplicate, 1)


@contextlib.contextmanager
def _counted(rig: Rig, jobs: int) -> Iterator[Figures]:
    """Figures that, once the block ends, have what was counted during it, divided by ``jobs``."""
    figures: Figures = {}
    before = python_calls.so_far(rig.directory)
    with commands(rig.server) as seen:
        yield figures
    calls = python_calls.so_far(rig.directory) - before
    about_locks = sum(database == LOCK_DB for database, _ in seen)
    figures |= {process: calls[process] / jobs for process in PROCESSES}
    figures["lock commands"] = about_locks / jobs
    figures["other commands"] = (len(seen) - about_locks) / jobs


def _add_differences(table: Table) -> None:
    """Adds a column for each process, with the calls beyond plain Celery's, if that takes part."""
    if PLAIN not in table.rows:
        return
    for rounds in table.rows.values():
        for figures, plain in zip(rounds, table.rows[PLAIN], strict=True):
            figures |= {f"{process} +": figures[process] - plain[process] for process in PROCESSES}
