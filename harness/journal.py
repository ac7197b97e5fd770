"""What task bodies did, kept in files so that it does not depend on the Redis under test."""

import contextlib
import itertools
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from celery import current_task

from harness.waiting import wait_until


@dataclass
class Run:
    """One execution of a body. Times are ``time.monotonic()``, which all processes share."""

    label: str
    start: float
    pid: int
    task_id: str | None
    retries: int
    fence: int | None
    details: dict[str, Any]
    #: ``None`` while it runs, and for ever if it was killed.
    end: float | None = None
    #: The name of the exception that ended it.
    error: str | None = None


def max_overlap(runs: Iterable[Run]) -> int:
    """The most of ``runs`` that were under way at one moment. One with no end still is."""
    steps = sorted(step for run in runs for step in [(run.start, 1), (run.end or math.inf, -1)])
    return max(itertools.accumulate(change for _, change in steps), default=0)


class Journal:
    """An append-only record of runs, and gates at which bodies wait.

    It lives in the directory that the environment variable ``Journal.VARIABLE`` names at the time
    of each call, so one module-level instance serves a worker and every test in turn.
    """

    VARIABLE = "HARNESS_JOURNAL"

    # In a body

    @contextlib.contextmanager
    def record(self, label: object = "job", *, lease: Any = None, **details: Any) -> Iterator[None]:
        """Record the block as one run, with the fence of ``lease`` or of the current task."""
        request = current_task.request if current_task else None
        lease = lease or (getattr(current_task, "lease", None) if current_task else None)
        run = uuid.uuid4().hex
        try:
            self._append(
                run=run,
                label=label,
                start=time.monotonic(),
                pid=os.getpid(),
                task_id=request.id if request else None,
                retries=request.retries if request else 0,
                fence=getattr(lease, "fence", None),
                details=details,
            )
            yield
        except BaseException as error:
            self._append(run=run, end=time.monotonic(), error=type(error).__name__)
            raise
        self._append(run=run, end=time.monotonic())

    def work(
        self, label: object = "job", *, gate: str | None = None, seconds: float = 0, **details: Any
    ) -> None:
        """A whole body: one recorded run that waits at ``gate`` and then lasts ``seconds``."""
        with self.record(label, **details):
            if gate:
                self.wait_at(gate)
            time.sleep(seconds)

    def wait_at(self, gate: str, timeout: float = 100) -> None:
        wait_until(lambda: self.is_open(gate), f"gate {gate!r} to open", timeout=timeout)

    def is_open(self, gate: str) -> bool:
        return self._path(f"gate-{gate}").exists() or self._path("all-gates").exists()

    # Outside

    def open(self, gate: str) -> None:
        self._path(f"gate-{gate}").touch()

    def close(self, gate: str) -> None:
        self._path(f"gate-{gate}").unlink(missing_ok=True)

    def open_all(self) -> None:
        self._path("all-gates").touch()

    def runs(self, label: object = None) -> list[Run]:
        """Every run so far, or those with ``label``, in order of their start."""
        path = self._path("journal")
        complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries: dict[str, dict[str, Any]] = {}
        for line in complete_lines:
            entry = json.loads(line)
            entries.setdefault(entry.pop("run"), {}).update(entry)
        runs = [Run(**entry) for entry in entries.values() if "start" in entry]
        return sorted((r for r in runs if label in (None, r.label)), key=lambda run: run.start)

    def ended(self, label: object = None) -> list[Run]:
        return [run for run in self.runs(label) if run.end is not None]

    def running(self, label: object = None) -> list[Run]:
        return [run for run in self.runs(label) if run.end is None]

    def max_overlap(self, label: object = None) -> int:
        return max_overlap(self.runs(label))

    def wait_started(self, label: object = None, count: int = 1, timeout: float = 30) -> list[Run]:
        """Wait until at least ``count`` runs have started, and return them all."""
        what = f"{count} run(s) of {label or 'anything'} to start"
        wait_until(lambda: len(self.runs(label)) >= count, what, timeout=timeout)
        return self.runs(label)

    def wait_ended(self, label: object = None, count: int = 1, timeout: float = 30) -> list[Run]:
        """Wait until at least ``count`` runs have ended, and return those that have."""
        what = f"{count} run(s) of {label or 'anything'} to end"
        wait_until(lambda: len(self.ended(label)) >= count, what, timeout=timeout)
        return self.ended(label)

    def _path(self, name: str) -> Path:
        return Path(os.environ[self.VARIABLE], name)

    def _append(self, **entry: Any) -> None:
        # One unbuffered write in append mode: lines from different processes never interleave.
        with self._path("journal").open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=repr).encode() + b"\n")
