"""The pool. These are applied after it is made, and before it starts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...runtime import threads
from . import patch
from .checks import Changed, expect_attributes, expect_module_to_use, replace

_KINDS = ("prefork", "solo", "thread", "gevent", "eventlet")


def kind_of(pool: Any) -> str | None:
    """Which of Celery's own pools it is, or is derived from. None is imported to find out."""
    modules = {cls.__module__ for cls in type(pool).__mro__}
    return next((kind for kind in _KINDS if f"celery.concurrency.{kind}" in modules), None)


@patch("the pool")
def check_pool_class(pool: Any) -> None:
    """To hold messages, the worker must know whether a job blocks its loop, and in which thread it
    hears of a job's end. It knows that of Celery's own pools.

    With any other pool: the worker takes the plain path.
    """
    if not kind_of(pool):
        raise Changed(f"{type(pool).__module__}.{type(pool).__name__} is not one of Celery's")


def _extend(base: type, **methods: Any) -> type:
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})


@patch("Pool.WorkerProcess")
def see_new_children(pool: Any, prepare: Callable[[Any], None]) -> None:
    """A prefork child needs memory that it shares with its parent, and a spawned one inherits
    none. ``prepare`` gets each child's process object before it starts. What it sets there, the
    child finds on ``current_process()``, whether it was forked or spawned.

    If billiard changes it: children renew and release only by themselves, as the other pools do.
    The worker takes the plain path.
    """

    def preparing(base: Any) -> type:
        def make_process(self: Any, *args: Any, **kwargs: Any) -> Any:
            process = base.WorkerProcess(self, *args, **kwargs)
            threads.log_errors(partial(prepare, process))
            return process

        expect_attributes(base, "WorkerProcess")
        return _extend(base, WorkerProcess=make_process)

    expect_module_to_use("billiard.pool", "WorkerProcess")
    expect_module_to_use("celery.concurrency.prefork", "Pool", "BlockingPool")
    for name in ("Pool", "BlockingPool"):  # With an event loop, and without.
        replace(pool, name, preparing)


@patch("AsynPool.flush")
def remember_sent_jobs(pool: Any, is_wanted: Callable[[Any], bool]) -> None:
    """At a lost connection, prefork forgets jobs that it has sent to a child: on Celery 5.5 all,
    and later those not yet accepted. Their requests would never hear of their end, and the next job
    would queue behind them in that child. So the jobs of wanted requests are put back.

    If Celery changes it: the worker takes the plain path, where no message waits for a job's end.
    """
    from billiard.pool import ApplyResult
    from billiard.process import BaseProcess

    def wanted_jobs(children: Any) -> dict[int, Any]:
        return {
            number: job
            for number, job in children._cache.copy().items()
            if job._write_to and is_wanted(getattr(job._accept_callback, "__self__", None))
        }

    def put_back(children: Any, jobs: dict[int, Any]) -> None:
        for number, job in jobs.items():
            if not job.ready():
                children._cache[number] = job
                if job._write_to._is_alive():
                    children._busy_workers.add(job._write_to.inqW_fd)

    def remembering(base: Any) -> type:
        def flush(self: Any) -> None:
            jobs = threads.log_errors(partial(wanted_jobs, self)) or {}
            base.flush(self)
            threads.log_errors(partial(put_back, self, jobs))

        expect_attributes(base, "flush")
        return _extend(base, flush=flush)

    expect_attributes(ApplyResult, "_write_to")
    expect_attributes(BaseProcess, "_is_alive")
    expect_module_to_use("billiard.pool", "_accept_callback")
    expect_module_to_use("celery.concurrency.asynpool", "_cache", "_busy_workers", "inqW_fd")
    replace(pool, "Pool", remembering)
