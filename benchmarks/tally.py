"""How often each job ran and when it last ended, in memory that a rig's processes share.

A body pays two stores for it, and Redis nothing. A rate is taken from these times, so whoever
waits for the end can look seldom.
"""

import mmap
import time
from pathlib import Path

CAPACITY = 1 << 21


class Tally:
    def __init__(self, directory: Path) -> None:
        with (directory / "tally").open("a+b") as file:
            file.truncate(9 * CAPACITY)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._times = memoryview(self._memory)[CAPACITY:].cast("d")

    def note(self, job: int) -> None:
        self._times[job] = time.monotonic()
        self._memory[job] += 1

    def runs(self, jobs: range) -> bytes:
        return self._memory[jobs.start : jobs.stop]

    def times(self, jobs: range) -> list[float]:
        return self._times[jobs.start : jobs.stop].tolist()
