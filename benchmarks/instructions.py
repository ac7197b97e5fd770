"""Counts the machine instructions that Redis spends on a job, which do not depend on the load.

    python -m benchmarks.instructions

It needs Valgrind. The counts cover all commands, the broker's too, but no system calls.
"""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterator

from benchmarks.contenders import OURS, PLAIN
from benchmarks.rig import Rig
from benchmarks.table import Figures, Table
from celery_singleton_lock.config.settings import DEFAULT_TTL

COUNT = 100
#: Callgrind counts only while Redis handles a request, and writes a numbered file at each ECHO.
_CALLGRIND = (
    "--tool=callgrind",
    "--toggle-collect=processInputBuffer",
    "--dump-before=echoCommand",
)


@contextlib.contextmanager
def _counted(rig: Rig, figures: Figures, column: str) -> Iterator[None]:
    rig.redis.echo("before")
    yield
    rig.redis.echo("after")
    last = max(rig.directory.glob("counts.*"), key=lambda path: int(path.suffix[1:]))
    figures[column] = int(re.search(r"(?m)^summary: (\d+)", last.read_text())[1]) / COUNT / 1000


def _measure(contender: str) -> Figures:
    figures: Figures = {}
    with contextlib.closing(Rig(contender, concurrency=2, lease=DEFAULT_TTL)) as rig:
        output = f"--callgrind-out-file={rig.directory / 'counts'}"
        rig.server.command = ["valgrind", *_CALLGRIND, output, *rig.server.command]
        rig.launch()
        rig.wait_ready()
        for column, task, *arguments in (("a job", "empty"), ("a job that waits", "locked", "x")):
            for count in (20, COUNT):  # The first pass connects and loads scripts.
                jobs = rig.number(count)
                with _counted(rig, figures, column):
                    with rig.paused():
                        rig.send(task, jobs, *arguments)
                    rig.finish(jobs)
        if contender == OURS:
            job = rig.number(1)
            with rig.paused():
                rig.send("empty", job)
                with _counted(rig, figures, "a duplicate call"):
                    rig.order("send", "empty", [(job[0],)] * COUNT)
    return figures


if __name__ == "__main__":
    if not shutil.which("valgrind"):
        sys.exit("valgrind is not installed")
    rows = {contender: [_measure(contender)] for contender in (PLAIN, OURS)}
    print(Table("Thousands of instructions in Redis", rows))
