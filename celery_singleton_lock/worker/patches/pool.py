"""Patches of the worker's pool. They are applied after Celery has made it, before it starts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...patches import patch
from ...patches.checks import Changed, expect_attributes, expect_module_to_use, replace
from ...runtime import threads

_KINDS = ("prefork", "solo", "thread", "gevent", "eventlet")


def kind_of(pool: Any) -> str | None:
    """Returns which of Celery's own pools this is or derives from, or None for any other pool.

    It compares module names, because importing the gevent or eventlet pool needs that library.
    """
    modules = {cls.__module__ for cls in type(pool).__mro__}
    return next((kind for kind in _KINDS if f"celery.concurrency.{kind}" in modules), None)


@patch("the pool")
def check_pool_class(pool: Any) -> None:
    """To hold messages, the worker must know whether a running job blocks Celery's loop, and in
    which thread the pool reports a job's end. The library knows that only for Celery's own pools.

    With any other pool: the worker takes the plain path.
    """
    if not kind_of(pool):
        raise Changed(f"{type(pool).__module__}.{type(pool).__name__} is not one of Celery's")


def _extend(base: type, **methods: Any) -> type:
    """Returns a subclass with these methods. It has the base's name, so logs look the same."""
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})


@patch("Pool.WorkerProcess")
def see_new_children(pool: Any, prepare: Callable[[Any], None]) -> None:
    """A prefork child lists its locks' leases in memory that it shares with its parent, and Celery
    has no hook in the parent for a new child. So ``prepare`` is given each child's process object
    before that starts. The child finds what was set there on ``current_process()``, even if it is
    spawned.

    If billiard changes it: the parent cannot renew a busy child's leases or release a dead child's
    locks, which then last until their leases end. The worker takes the plain path.
    """

    def with_prepared_children(base: Any) -> type:
        """A subclass of billiard's pool, for this worker only. It also prepares the children that
        replace others."""

        def make_process(self: Any, *args: Any, **kwargs: Any) -> Any:
            """If ``prepare`` fails, that is logged, and the child starts all the same."""
            process = base.WorkerProcess(self, *args, **kwargs)
            threads.log_errors(partial(prepare, process))
            return process

        expect_attributes(base, "WorkerProcess")
        return _extend(base, WorkerProcess=make_process)

    expect_module_to_use("billiard.pool", "WorkerProcess")
    expect_module_to_use("celery.concurrency.prefork", "Pool", "BlockingPool")
    for name in ("Pool", "BlockingPool"):  # Celery uses the first if it has an event loop.
        replace(pool, name, with_prepared_children)


@patch("AsynPool.flush")
def remember_sent_jobs(pool: Any, is_wanted: Callable[[Any], bool]) -> None:
    """When the broker connection is lost, the prefork pool forgets jobs that it has sent to a
    child: all of them on Celery 5.5, and later those that the child has not yet accepted. Their
    requests would never learn that they have ended, and the pool would send the next job to a child
    that is busy. So after ``flush``, each job whose request ``is_wanted`` is put back. Those are
    the ``SingletonRequest`` ones. Other tasks' jobs fare as in plain Celery.

    If Celery changes it: the worker takes the plain path, where no message waits for a job's end.
    """
    from billiard.pool import ApplyResult
    from billiard.process import BaseProcess

    def sent_jobs(billiard_pool: Any) -> dict[int, Any]:
        """``_write_to`` is the child that has the job, and ``_accept_callback`` is a method of the
        job's request."""
        return {
            number: job
            for number, job in billiard_pool._cache.copy().items()
            if job._write_to and is_wanted(getattr(job._accept_callback, "__self__", None))
        }

    def put_back(billiard_pool: Any, jobs: dict[int, Any]) -> None:
        """Restores each job that has not ended, and marks its child as busy again if that is
        alive."""
        for number, job in jobs.items():
            if not job.ready():
                billiard_pool._cache[number] = job
                if job._write_to._is_alive():
                    billiard_pool._busy_workers.add(job._write_to.inqW_fd)

    def with_restoring_flush(base: Any) -> type:
        """A subclass of Celery's ``AsynPool``, for this worker only."""

        def flush(self: Any) -> None:
            jobs = threads.log_errors(partial(sent_jobs, self)) or {}
            base.flush(self)
            threads.log_errors(partial(put_back, self, jobs))

        expect_attributes(base, "flush")
        return _extend(base, flush=flush)

    expect_attributes(ApplyResult, "_write_to")
    expect_attributes(BaseProcess, "_is_alive")
    expect_module_to_use("billiard.pool", "_accept_callback")
    expect_module_to_use("celery.concurrency.asynpool", "_cache", "_busy_workers", "inqW_fd")
    replace(pool, "Pool", with_restoring_flush)
