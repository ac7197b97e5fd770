"""Counts the calls of Python functions in a rig's processes, in files that the rig can read.

Only a process's main thread is counted. Its other threads wake by the clock, so their calls would
grow with the time that a measure takes. Functions written in C are not counted.
"""

import mmap
import os
import sys
from collections import Counter
from pathlib import Path


def count(directory: Path, role: str) -> None:
    """Counts this process's calls under ``role``, and those of its forks under "children"."""
    _start(directory, role)
    os.register_at_fork(after_in_child=lambda: _start(directory, "children"))


def so_far(directory: Path) -> Counter[str]:
    """The calls that have been counted in that directory, by role."""
    calls = Counter[str]()
    for path in directory.glob("calls-*"):
        calls[path.name.split("-")[1]] += int.from_bytes(path.read_bytes(), sys.byteorder)
    return calls


def _start(directory: Path, role: str) -> None:
    with (directory / f"calls-{role}-{os.getpid()}").open("a+b") as file:
        file.truncate(8)
        calls = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def on_event(frame, event, argument):
        if event == "call":
            calls[0] += 1

    sys.setprofile(on_event)
