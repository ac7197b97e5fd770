"""Patches that tell the library of a worker's shutdown where no signal or bootstep does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...patches import patch
from ...patches.checks import expect_module_to_use, replace
from ...runtime import threads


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
