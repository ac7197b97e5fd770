"""The solo pool runs each job in the consumer's loop, which can do nothing else meanwhile. During a
long job, a thread does the loop's most urgent work. Without it, the broker would take the worker
for dead, and the worker would keep waiting messages that an idle worker could run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from ...runtime import threads

#: Seconds for which a job runs before the thread starts acting for the loop, and between its steps.
_PAUSE = 0.25


class SoloPoolThread:
    """Calls ``step`` regularly from a thread while a long job runs. If it has done so, the loop
    calls ``resume`` when that job ends. A mutex keeps the loop from going on during a step. The job
    may be of any task, and ``step`` is ``SingletonStep._tick_during_solo_job``."""

    def __init__(self, step: Callable[[], None], resume: Callable[[], None]) -> None:
        self._step, self._resume = step, resume
        self._mutex = threading.Lock()
        self._busy_since: float | None = None
        self._has_acted = False
        self._thread = threads.OnDemandThread(self._run, lambda: self._busy_since is not None)

    @contextmanager
    def during_a_job(self) -> Iterator[None]:
        """Is entered around every job of the solo pool, an ordinary task's too. At the job's end it
        waits for a ``step`` that is under way. If any ``step`` ran, it has the worker fetch
        again."""
        self._busy_since = monotonic()
        try:
            threads.log_errors(self._thread.ensure_running)
            yield
        finally:
            with self._mutex:
                self._busy_since = None
                if self._has_acted:
                    self._has_acted = False
                    threads.log_errors(self._resume)

    def _run(self, until: Callable[[], bool]) -> None:
        """Starts the thread, which stays between jobs. ``until`` is true once a worker has stopped
        and no job is running."""
        threads.repeat(self._step_if_busy, until, name="solo", may_be_green=True)

    def _step_if_busy(self) -> float:
        """One pass of the thread, which returns the seconds until the next. If the present job has
        run for ``_PAUSE``, it calls ``step``, and the mutex keeps the loop from going on
        meanwhile."""
        with self._mutex:
            if self._busy_since and monotonic() - self._busy_since > _PAUSE:
                self._has_acted = True
                threads.log_errors(self._step)
        return _PAUSE
