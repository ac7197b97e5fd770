"""Patches that tell the library of a worker's shutdown where no signal or bootstep does."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

from ...patches import patch
from ...patches.checks import expect_module_to_use, replace
from ...runtime import green, threads

#: A signal that comes at a bad moment is sent again after this many seconds, and at most this many
#: times in a worker's life, so that one whose loop is stuck can still be stopped.
_SEND_AGAIN_AFTER, _MOST_DELAYS = 0.005, 200


@patch("WorkController.wait_for_soft_shutdown")
def before_soft_shutdown(worker: Any, step: Callable[[], None]) -> None:
    """Celery tells no bootstep of a soft shutdown until its pause is over, and waiting jobs would
    be held for all that time. So ``step`` runs before the pause. Both run in a signal handler.
    Under gevent and eventlet that can be in the hub, which must do no I/O, so there a greenlet runs
    ``step``.

    If Celery changes it: the worker takes the plain path, where it holds no waiting job.
    """

    def with_step(pause: Callable[[], None]) -> Callable[[], None]:
        def step_and_pause() -> None:
            """Celery calls this at every cold shutdown, but ``step`` runs only if a pause is
            set."""
            if worker.app.conf.worker_soft_shutdown_timeout > 0:
                threads.call_outside_real_thread(step)
            pause()

        return step_and_pause

    replace(worker, "wait_for_soft_shutdown", with_step)


@patch("the handler of a cold shutdown's signal")
def delay_soft_shutdown_while(worker: Any, is_busy: Callable[[], bool]) -> None:
    """A soft shutdown's whole pause is spent in a signal handler, so whatever that has interrupted
    stays half done. If that was a change to the line, the step of ``before_soft_shutdown`` could
    not give back the waiters. So a signal that comes while ``is_busy()`` is sent again a moment
    later. Under gevent and eventlet there is no need, because that step runs in a greenlet. Call
    this once Celery has installed its handlers.

    If Celery changes it: such a signal leaves the waiters in their lines until the pause is over.
    """
    has_pause = worker.app.conf.worker_soft_shutdown_timeout > 0
    if not has_pause or green.library() or threading.current_thread() != threading.main_thread():
        return
    delays, main_thread = count(), threading.get_ident()

    def send_again(number: int) -> None:
        time.sleep(_SEND_AGAIN_AFTER)
        signal.pthread_kill(main_thread, number)

    def handle(celerys: Callable[..., object], number: int, frame: FrameType | None) -> None:
        if is_busy() and next(delays) < _MOST_DELAYS:
            threads.start(partial(send_again, number), "signal")
        else:
            celerys(number, frame)

    is_remapped = os.environ.get("REMAP_SIGTERM") == "SIGQUIT"
    for number in (signal.SIGQUIT, signal.SIGTERM) if is_remapped else (signal.SIGQUIT,):
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, partial(handle, handler))


@patch("Blueprint.on_stopped")
def after_worker_stops(worker: Any, step: Callable[[], None]) -> None:
    """Celery sends no ``worker_shutdown`` when a worker is terminated, as an embedded one is, and
    its last bootstep stops before its consumer shuts down. ``step`` runs after all of that. It does
    not run for a worker that stops before it has fully started: see ``_end_after_a_failed_start``
    in ``startup.py``.

    If Celery changes it: a terminated worker's threads stay until its process ends. The worker
    takes the plain path.
    """

    def with_step(on_stopped: Callable[[], None]) -> Callable[[], None]:
        def stopped_and_step() -> None:
            try:
                on_stopped()
            finally:
                step()

        return stopped_and_step

    expect_module_to_use("celery.bootsteps", "on_stopped")
    replace(worker.blueprint, "on_stopped", with_step)
