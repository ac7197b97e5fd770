"""Samples what a rig's processes spend their CPU time on, in files that the rig can read.

A timer interrupts each process after every few milliseconds of CPU. Unlike a profiler that times
each call, this leaves the code as fast, and the processor's caches as cold, as they are without it.
"""

import os
import signal
from collections import Counter
from pathlib import Path
from types import FrameType

#: The part that a sample belongs to if the library's code is not running.
CELERY = "Celery itself"
#: The library's parts, by the starts of their modules' names. The first that fits is taken.
PARTS = {
    "sending requests": ("store.connection", "store.pool", "store.scripts", "store.server"),
    "building requests": ("store",),
    "the job's identity": ("config",),
    "the parent's table": ("locking.lease_table",),
    "the lease": ("locking", "runtime.threads", "runtime.green"),
    "logs, signals and spans": ("runtime", "signals"),
    "the header": ("worker.delivery", "merging.header", "merging.variants", "merging.requirements"),
    "the call": ("merging", "patches"),
    "the attempt": ("worker.pool.attempt", "worker.pool.acquisition", "worker.pool.stopping"),
    "the broker": ("worker.brokers", "worker.patches.kombu"),
    "the request": ("worker.main", "worker.patches"),
    "the task's hooks": ("",),
}
_LIBRARY = "celery_singleton_lock."
#: Code of these packages counts as Celery's even when the library has called it. Any other code,
#: such as redis-py's or Python's own, counts for whoever has called it.
_CELERYS = ("celery.", "kombu.", "billiard.", "benchmarks.")
_INTERVAL = 0.004


def take(directory: Path, role: str) -> None:
    """Samples this process under ``role``, and its forks under "children"."""
    _start(directory, role)
    os.register_at_fork(after_in_child=lambda: _start(directory, "children"))


def forget(directory: Path) -> None:
    """Drops the samples that have been taken in that directory, as while its processes started."""
    for path in directory.glob("samples-*"):
        path.write_bytes(b"")


def so_far(directory: Path, role: str) -> Counter[str]:
    """The samples that have been taken in that directory, by part."""
    return Counter((directory / f"samples-{role}").read_text().splitlines())


def _start(directory: Path, role: str) -> None:
    file = os.open(directory / f"samples-{role}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    signal.signal(signal.SIGPROF, lambda _, frame: os.write(file, f"{_part_of(frame)}\n".encode()))
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)


def _part_of(frame: FrameType | None) -> str:
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_CELERYS):
        if module.startswith(_LIBRARY):
            module = module.removeprefix(_LIBRARY)
            return next(part for part, starts in PARTS.items() if module.startswith(starts))
        frame = frame.f_back
    return CELERY
