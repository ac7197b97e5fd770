"""Taking locks where there is no message to put off: in ``hold()``, and in a direct call."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery import current_task, signals

from ..config import locks, values
from ..config.locks import Lock, Need
from ..errors import LockUnavailable
from ..runtime import internals, report, threads
from ..store import Holder, Store, Unavailable, locking_store, random_name, waiter_name
from ..store.verdicts import Granted, Wait
from . import heartbeat, interrupt, lease
from .lease import Grant, Lease

if TYPE_CHECKING:
    from celery import Celery, Task

    from ..config.options import Options

#: Seconds until a holder asks again: without a wake-up, and when Redis did not answer.
_ASK_EVERY, _TRY_AGAIN = 0.5, 0.2

_may_wait: ContextVar[bool] = ContextVar("singleton_may_wait", default=True)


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
            holder = Holder(random_name(), self._needs, self._ttl or store.settings.ttl)
            self._leases.append(taken := _take(store, holder, self._wait))
        else:
            self._leases.append(taken := Lease())
        return taken

    def __exit__(self, *_: object) -> None:
        # Threads can share this object, and a web framework may leave it in another thread.
        taken = ([each for each in self._leases if lease.is_mine(each)] or self._leases)[-1]
        self._leases.remove(taken)
        _let_go(taken)


def call_directly(
    task: Task,
    options: Options,
    body: Callable[[], Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    if_taken: Callable[[], Any] | None = None,
) -> Any:
    """``task(...)`` and ``task.apply()``: they take the locks and never merge.

    With ``if_taken`` it does not wait for them, and calls that instead.
    """
    job = options.job_of_call(args, kwargs) if options.guarded else None
    if not (job and (store := locking_store(task.app))):
        return interrupt.call(Lease(), body, interrupts=False)
    needs = [Need(job.identity, task=options.name)] if job.identity else []
    task_id = str(task.request.id) if task.request.is_eager else None
    holder = Holder(
        random_name(), [*needs, *job.locks], options.ttl, options.name, task_id, options.max_hold
    )
    if if_taken:
        try:
            with without_waiting():
                taken = _take(store, holder, None, task)
        except LockUnavailable:
            return if_taken()
    else:
        taken = _take(store, holder, None, task)
    try:
        return interrupt.call(taken, body, interrupts=options.interrupts)
    finally:
        _let_go(taken)


@contextmanager
def without_waiting() -> Iterator[None]:
    """In here, a lock that is taken raises ``LockUnavailable`` at once."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def _take(store: Store, holder: Holder, wait: float | None, task: Task | None = None) -> Lease:
    held, within, new = lease.already_held(), [], []
    for need in holder.needs:
        had, outer = held.get((need.task, need.name), (None, None))
        if not (had and outer):
            new.append(need)
        elif need.limit < had.limit and not need.task:
            raise LockUnavailable(
                f"this thread already shares {need.label} with others, so it would wait for "
                "itself: take it with the smaller limit from the start"
            )
        else:
            outer.check()
            within.append(outer)
    if new:
        holder = replace(holder, needs=new) if within else holder
        wait = store.usual_wait(holder) if wait is None else wait
        grant = partial(Grant, task=task, within=within, ends_with_task=bool(current_task))
        taken: Lease = _wait_for(store, holder, wait, task, bool(current_task or held), grant)
    else:
        taken = Lease(max(outer.fence for outer in within), task, within)
    lease.enter(taken)
    return taken


def _let_go(taken: Lease) -> None:
    lease.leave(taken)
    if isinstance(taken, Grant):
        taken.release()


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _let_go_of_leftovers(task: Any, **_: Any) -> None:
    """A soft time limit can land at the very edge of a block, where no ``finally`` sees it.
    Greenlets, which can hold thousands of leases, are interrupted only where they wait."""
    for grant in () if threads.green() else heartbeat.leases():
        if grant.ends_with_task and lease.is_mine(grant) and not task.request.is_eager:
            _let_go(grant)


def _would_block_its_holder(holder: Holder, verdict: Wait) -> bool:
    """Whether another coroutine of this thread has the lock, and so could never release it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    index = verdict.lock - 1
    return holder.needs[index].limit == 1 and lease.held_by_this_thread(holder.records[index])


def _why(holder: Holder, verdict: Wait) -> str:
    if verdict.cause == "forgot":
        return "Redis forgot its locks a moment ago, and grants none for one lease"
    if verdict.cause == "fresh":
        return "Redis was empty a moment ago, and grants no lock yet"
    return f"{holder.needs[verdict.lock - 1].label} is taken"


def _wait_for(
    store: Store,
    holder: Holder,
    wait: float,
    task: Task | None,
    nested: bool,
    grant: Callable[[Store, Holder, Granted, float], Grant],
) -> Grant:
    started, wakeups = monotonic(), None
    deadline = started + wait
    try:
        while True:
            asked_at, verdict, pause = monotonic(), None, min(_ASK_EVERY, holder.ttl / 3)
            try:
                verdict = store.acquire(
                    holder, patience=holder.ttl if wakeups else 0, nested=nested
                )
            except Unavailable as error:
                why = f"Redis cannot be used ({error})"
            else:
                if isinstance(verdict, Granted):
                    return grant(store, holder, verdict, asked_at)
                why = _why(holder, verdict)
                if verdict.cause == "fresh":  # That happens once, and is not counted as waiting.
                    pause = min(pause, verdict.lasts / 1000)
                    deadline = max(deadline, monotonic() + verdict.lasts / 1000 + wait + 0.001)
                if _would_block_its_holder(holder, verdict):
                    label = holder.needs[verdict.lock - 1].label
                    why = f"another coroutine has {label}, and waiting would block it"
                    deadline = started
            left = deadline - monotonic()
            if left <= 0 or not _may_wait.get():
                who = holder.task or "hold()"
                raise LockUnavailable(f"{who} waited {monotonic() - started:.1f} s: {why}")
            if wakeups:
                wakeups.wait(min(left, pause))
            elif verdict:  # Listen first, then line up, so that no wake-up is missed.
                report.waiting(task, holder, verdict)
                holder.waiter = waiter_name()
                wakeups = store.wakeups(holder.waiter)
            else:
                time.sleep(min(left, _TRY_AGAIN))
    except BaseException:
        lease.release(store, partial(Store.release, holder=holder), holder.token)
        raise
    finally:
        if wakeups:
            wakeups.close()
