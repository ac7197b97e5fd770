"""Taking locks where there is no message to put off: in ``hold()``, and in a direct call."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from celery import signals

from ..config import locks, values
from ..config.locks import UNLIMITED, Lock, Need
from ..errors import ConfigurationError, LockUnavailable
from ..runtime import internals, threads
from ..store import Holder, Store, Wakeups, locking_store, random_name, waiter_name
from . import awaiting, heartbeat, interrupt, lease
from .asking import Asking, may_wait
from .lease import Grant, Lease, Owner

if TYPE_CHECKING:
    from celery import Celery, Task

    from ..config.options import Options

#: Seconds until a thread asks again, when Redis did not answer.
_TRY_AGAIN = 0.2


class hold:  # noqa: N801 - it reads as a function, like contextlib.suppress
    """Takes the same locks as a task's ``locks``, anywhere::

        with hold("account:7", wait=10) as lease:
            ...

    In a coroutine, write ``async with``.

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
        if not self._needs:
            raise ConfigurationError('the list is empty: name a lock, as in hold("account:7")')
        self._wait = None if wait is None else values.seconds("wait", wait)
        self._ttl = None if ttl is None else values.seconds("ttl", ttl, values.SHORTEST_LEASE)
        self._app = app
        self._leases: list[Lease] = []

    def __enter__(self) -> Lease:
        step = self._begin(Owner.here())
        return self._enter(_wait_for(step) if isinstance(step, Asking) else step)

    def __exit__(self, *_: object) -> None:
        _let_go(self._ending(Owner.here()))

    async def __aenter__(self) -> Lease:
        step = self._begin(Owner.here(awaits=True))
        return self._enter(await awaiting.wait_for(step) if isinstance(step, Asking) else step)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        lease.leave(taken := self._ending(Owner.here(awaits=True)))
        if isinstance(taken, Grant):
            await awaiting.see_through(taken.release, error)

    def _begin(self, owner: Owner) -> Lease | Asking:
        if not (store := locking_store(self._app or internals.current_app())):
            return Lease(owner=owner)
        holder = Holder(random_name(), self._needs, self._ttl or store.settings.ttl)
        return _begin(store, holder, owner, self._wait)

    def _enter(self, taken: Lease) -> Lease:
        self._leases.append(taken)
        lease.enter(taken)
        return taken

    def _ending(self, owner: Owner) -> Lease:
        """Threads and coroutines can share this object, and a web framework may leave it in
        another than the one that entered it."""
        leases = self._leases.copy()
        taken = ([each for each in leases if each.owner == owner] or leases)[-1]
        self._leases.remove(taken)
        return taken


def call_directly(
    task: Task,
    options: Options,
    body: Callable[[], Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    if_taken: Callable[[], Any] | None = None,
    release_with: ExitStack | None = None,
) -> Any:
    """``task(...)`` and ``task.apply()``: they take the locks and never merge.

    With ``if_taken`` it does not wait for them, and calls that instead. With ``release_with``,
    the locks outlast the body, until that stack is closed.
    """
    job = options.job_of_call(args, kwargs) if options.guarded else None
    if not (job and (store := locking_store(task.app))):
        return interrupt.call(Lease(), body, interrupts=False)
    rate = locks.interval(options.policy, options.min_interval, exempt=True)
    needs = [Need(job.identity, task=options.name, rate=rate)] if job.identity else []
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
        if release_with is None:
            _let_go(taken)
        else:
            release_with.callback(_let_go, taken)


@contextmanager
def without_waiting() -> Iterator[None]:
    """In here, a lock that is taken raises ``LockUnavailable`` at once."""
    token = may_wait.set(False)
    try:
        yield
    finally:
        may_wait.reset(token)


def _take(store: Store, holder: Holder, wait: float | None, task: Task) -> Lease:
    step = _begin(store, holder, Owner.here(), wait, task)
    lease.enter(taken := _wait_for(step) if isinstance(step, Asking) else step)
    return taken


def _begin(
    store: Store, holder: Holder, owner: Owner, wait: float | None, task: Task | None = None
) -> Lease | Asking:
    """A lease, if the owner has all these locks already."""
    held, within, new = lease.already_held(owner), list[Lease](), []
    needs = list(holder.needs)
    while needs:
        need = needs.pop(0)
        had, outer = held.get((need.task, need.name), (None, None))
        if not (had and outer) or (
            need.rate and need.lock and need.limit == had.limit == UNLIMITED
        ):
            new.append(need)  # Each entry of a rated lock is a start.
        elif need.rate and need.lock:
            raise LockUnavailable(
                f"this holder already has {need.label}, so it cannot wait for another start there: "
                "give the rate a lock of its own, without a limit"
            )
        elif need.limit < had.limit and not need.task:
            raise LockUnavailable(
                f"this holder already shares {need.label} with others, so it would wait for "
                "itself: take it with the smaller limit from the start"
            )
        else:
            outer.verify(may_block=not owner.awaits)
            within.append(outer)
            if owner.awaits and not outer.owner.coroutine:
                needs.insert(0, _turn_at(need, had, outer))
    if not new:
        return Lease(max(outer.fence for outer in within), task, within, owner)
    return Asking(
        store, replace(holder, needs=new) if within else holder, owner, wait, task, within
    )


def _turn_at(need: Need, had: Need, outer: Grant) -> Need:
    """The lock by which coroutines take turns at a permit that their thread holds."""
    limit = need.limit if had.limit == 1 or need.limit == UNLIMITED else 1
    return Need(f"{need.name} within {outer.holder.token}", limit, need.label)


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


def _wait_for(asking: Asking) -> Grant:
    wakeups: Wakeups | None = None

    def listen() -> str:
        nonlocal wakeups
        wakeups = asking.store.wakeups(name := waiter_name())
        return name

    try:
        while not (grant := asking.ask(listen)):
            if wakeups:
                wakeups.wait(min(asking.pause(), asking.look_every))
            else:
                time.sleep(min(asking.pause(), _TRY_AGAIN))
        return grant
    except BaseException:
        asking.withdraw()
        raise
    finally:
        if wakeups:
            wakeups.close()
