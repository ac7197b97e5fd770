"""The solo pool runs jobs in the consumer's loop. During a long one, a thread does the loop's most
urgent work, so that the worker is neither taken for dead nor sits on others' turns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from ...runtime import threads

#: Seconds of a job after which the thread steps in, and between its steps.
_PAUSE = 0.25


class StandIn:
    def __init__(self, step: Callable[[], None], step_down: Callable[[], None]) -> None:
        self._step, self._step_down = step, step_down
        self._mutex = threading.Lock()
        self._busy_since: float | None = None
        self._has_stepped_in = False
        self._thread = threads.OnDemandThread(self._run, lambda: self._busy_since is not None)

    @contextmanager
    def during_a_job(self) -> Iterator[None]:
        self._busy_since = monotonic()
        try:
            threads.log_errors(self._thread.ensure_running)
            yield
        finally:
            with self._mutex:
                self._busy_since = None
                if self._has_stepped_in:
                    self._has_stepped_in = False
                    threads.log_errors(self._step_down)

    def _run(self, until: Callable[[], bool]) -> None:
        threads.repeat(self._watch, until, name="solo", may_be_green=True)

    def _watch(self) -> float:
        with self._mutex:
            if self._busy_since and monotonic() - self._busy_since > _PAUSE:
                self._has_stepped_in = True
                threads.log_errors(self._step)
        return _PAUSE
