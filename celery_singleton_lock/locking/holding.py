"""Taking locks where there is no message to put off: in ``hold()``, and in a direct call."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery import current_task, signals

from ..config import locks, values
from ..config.locks import Lock
from ..errors import LockUnavailable
from ..merging.envelope import random_name, waiter_name
from ..runtime import internals, report, threads
from ..store import Bid, Store, Unavailable, locking_store
from . import heartbeat, interrupt, lease
from .lease import Grant, Lease

if TYPE_CHECKING:
    from celery import Celery

    from ..task import SingletonTask


class hold:  # noqa: N801 - it reads as a function, like contextlib.suppress
    """Takes the same locks as a task's ``locks``, anywhere::

        with hold("account:7", wait=10) as lease:
            ...

    Names are literal. Raises ``LockUnavailable`` after ``wait`` seconds; by default that is a
    little over one lease, which outlasts a dead holder. ``ttl`` defaults to ``singleton_lock_ttl``.
    The block is never interrupted: it has ``lease.held``, ``lease.check()`` and ``lease.fence``.
    """

    def __init__(
        self,
        *names: str | Lock,
        wait: float | timedelta | None = None,
        ttl: float | timedelta | None = None,
        app: Celery | None = None,
    ) -> None:
        self._needs = locks.named(names)
        self._wait = None if wait is None else values.seconds("wait", wait)
        self._ttl = None if ttl is None else values.seconds("ttl", ttl, values.SHORTEST_LEASE)
        self._app = app
        self._leases: list[Lease] = []

    def __enter__(self) -> Lease:
        store = locking_store(self._app or internals.current_app())
        if store:
            bid = Bid(random_name(), self._needs, self._ttl or store.settings.ttl)
            self._leases.append(taken := _take(store, bid, self._wait))
        else:
            self._leases.append(taken := Lease())
        return taken

    def __exit__(self, *_: object) -> None:
        # Threads can share this object, and a web framework may leave it in another thread.
        taken = ([each for each in self._leases if lease.is_mine(each)] or self._leases)[-1]
        self._leases.remove(taken)
        _give_back(taken)


def call_directly(
    task: SingletonTask, body: Callable[[], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """``task(...)`` and ``task.apply()``: they take the locks and never merge."""
    options = task.singleton_options
    job = options.job_of_call(args, kwargs) if options.guarded else None
    if not (job and (store := locking_store(task.app))):
        return interrupt.call(Lease(), body, interrupts=False)
    needs = [locks.Need(options.record(job.identity))] if job.identity else []
    task_id = task.request.id if task.request.is_eager else None
    bid = Bid(random_name(), [*needs, *job.locks], options.ttl, task, task_id, options.max_hold)
    taken = _take(store, bid, None)
    try:
        return interrupt.call(taken, body, interrupts=options.interrupts)
    finally:
        _give_back(taken)


def _take(store: Store, bid: Bid, wait: float | None) -> Lease:
    held, within = lease.already_held(), []
    for need in bid.needs:
        if need.record in held:
            had, outer = held[need.record]
            if need.limit < had.limit:
                raise LockUnavailable(
                    f"this thread already shares {need.label} with others, so it would wait for "
                    "itself: take it with the smaller limit from the start"
                )
            outer.check()
            within.append(outer)
    bid.needs = [need for need in bid.needs if need.record not in held]
    bid.in_task = bool(current_task)
    bid.nested = bid.in_task or bool(held)
    if bid.needs:
        taken: Lease = _wait_for(
            store, bid, store.usual_wait(bid) if wait is None else wait, within
        )
    else:
        taken = Lease(max(outer.fence for outer in within), bid.task, within)
    lease.enter(taken)
    return taken


def _give_back(taken: Lease) -> None:
    lease.leave(taken)
    if isinstance(taken, Grant):
        taken.release()


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _give_back_leftovers(task: Any, **_: Any) -> None:
    """A soft time limit can land at the very edge of a block, where no ``finally`` sees it.
    Greenlets, which can hold thousands of leases, are interrupted only where they wait."""
    for grant in () if threads.green() else heartbeat.leases():
        if grant.bid.in_task and lease.is_mine(grant) and not task.request.is_eager:
            _give_back(grant)


def _event_loop_runs() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _wait_for(store: Store, bid: Bid, wait: float, within: list[Lease]) -> Grant:
    started, wakeups = monotonic(), None
    deadline = started + wait
    try:
        while True:
            asked_at, need = monotonic(), None
            try:
                verdict = store.acquire(bid, patience=bid.ttl if wakeups else 0)
            except Unavailable as error:
                why = f"Redis cannot be used ({error})"
            else:
                if verdict.kind == "run":
                    return Grant(store, bid, verdict, asked_at, within)
                need = bid.needs[verdict.lock - 1]
                why = f"{need.label} is taken"
                if verdict.grace:
                    why = "Redis forgot its locks a moment ago, and grants none for one lease"
                if need.limit == 1 and _event_loop_runs() and lease.held_by_this_thread(need):
                    why = f"another coroutine has {need.label}, and waiting would block it"
                    deadline = started
            left = deadline - monotonic()
            if left <= 0:
                who = bid.task.name if bid.task else "hold()"
                raise LockUnavailable(f"{who} waited {monotonic() - started:.1f} s: {why}")
            if wakeups:
                wakeups.wait(min(left, 0.5, bid.ttl / 3))
            elif need:  # Listen first, then line up, so that no wake-up is missed.
                report.waiting(bid, verdict)
                bid.waiter = waiter_name()
                wakeups = store.wakeups(bid.waiter)
            else:
                time.sleep(min(left, 0.2))
    except BaseException:
        lease.release(store, bid)
        raise
    finally:
        if wakeups:
            wakeups.close()
