"""Taking locks where there is no message that could wait: in ``hold()``, and in a direct call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import current_task, signals

from ..config import locks, values
from ..config.locks import UNLIMITED, Lock, PermitSpec
from ..errors import ConfigurationError, LockUnavailable
from ..patches import internals
from ..patches.receivers import connect_first
from ..runtime import green, threads
from ..store import Holder, Store, locking_store, random_name
from . import async_hold, interrupt, lease
from .lease import Grant, Lease, Owner
from .lock_request import LockRequest, may_wait
from .shared_renewer import WaitingRequest

if TYPE_CHECKING:
    from celery import Celery, Task

    from ..config.options import Options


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
        self._permit_specs = locks.named(names)
        if not self._permit_specs:
            raise ConfigurationError('the list is empty: name a lock, as in hold("account:7")')
        self._wait = None if wait is None else values.seconds("wait", wait)
        self._ttl = None if ttl is None else values.seconds("ttl", ttl, values.SHORTEST_LEASE)
        self._app = app
        self._leases: list[Lease] = []

    def __enter__(self) -> Lease:
        begun = self._begin(Owner.here())
        return self._enter(_wait_for(begun) if isinstance(begun, LockRequest) else begun)

    def __exit__(self, *_: object) -> None:
        _leave_and_release(self._pop_lease(Owner.here()))

    async def __aenter__(self) -> Lease:
        begun = self._begin(Owner.here(awaits=True))
        return self._enter(
            await async_hold.wait_for(begun) if isinstance(begun, LockRequest) else begun
        )

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        lease.leave(taken := self._pop_lease(Owner.here(awaits=True)))
        if isinstance(taken, Grant):
            await async_hold.clean_up(taken.release, error)

    def _begin(self, owner: Owner) -> Lease | LockRequest:
        if not (store := locking_store(self._app or internals.current_app())):
            return Lease(owner=owner)
        holder = Holder(random_name(), self._permit_specs, self._ttl or store.settings.ttl)
        return _begin(store, holder, owner, self._wait)

    def _enter(self, taken: Lease) -> Lease:
        self._leases.append(taken)
        lease.enter(taken)
        return taken

    def _pop_lease(self, owner: Owner) -> Lease:
        """Takes the lease of the block that is ending off this object's list.

        Several threads or coroutines can be inside one ``hold`` object, so that is the caller's
        newest lease. A web framework may exit the block in another thread than it entered it in.
        The caller then has no lease, and the newest of all is taken.
        """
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

    With ``if_taken``, a call that finds a lock taken does not wait, and returns ``if_taken()``.
    With ``release_with``, the locks are held past the end of the body, until that stack is closed.
    """
    job = options.job_of_call(args, kwargs) if options.takes_locks else None
    if not (job and (store := locking_store(task.app))):
        return interrupt.call(Lease(), body, interrupts=False)
    rate = locks.min_interval_rate(options.policy, options.min_interval, exempt=True)
    permit_specs = [PermitSpec(job.identity, task=options.name, rate=rate)] if job.identity else []
    task_id = str(task.request.id) if task.request.is_eager else None
    holder = Holder(
        random_name(),
        [*permit_specs, *job.locks],
        options.ttl,
        options.name,
        task_id,
        options.max_hold,
    )
    if if_taken:
        try:
            with without_waiting():
                taken = _take(store, holder, None, task)
        except LockUnavailable:
            return if_taken()
    else:
        # The test helpers' store has no usual wait where waiting cannot help.
        taken = _take(store, holder, options.lock_wait if store.usual_wait(holder) else 0, task)
    try:
        return interrupt.call(taken, body, interrupts=options.interrupts)
    finally:
        if release_with is None:
            _leave_and_release(taken)
        else:
            release_with.callback(_leave_and_release, taken)


@contextmanager
def without_waiting() -> Iterator[None]:
    """In here, a lock that is taken raises ``LockUnavailable`` at once."""
    token = may_wait.set(False)
    try:
        yield
    finally:
        may_wait.reset(token)


def _take(store: Store, holder: Holder, wait: float | None, task: Task) -> Lease:
    """Waits for a direct call's locks, and enters their lease."""
    begun = _begin(store, holder, Owner.here(), wait, task)
    lease.enter(taken := _wait_for(begun) if isinstance(begun, LockRequest) else begun)
    return taken


def _begin(
    store: Store, holder: Holder, owner: Owner, wait: float | None, task: Task | None = None
) -> Lease | LockRequest:
    """Sorts the holder's locks into those that the owner re-enters and those that are new.

    Returns a request for the new ones, or a lease at once if there are none. Raises
    ``LockUnavailable`` if the owner would have to wait for a lock that it holds itself.
    """
    held, within, new = lease.already_held(owner), list[Lease](), []
    permit_specs = list(holder.permit_specs)
    while permit_specs:
        spec = permit_specs.pop(0)
        had, outer = held.get((spec.task, spec.name), (None, None))
        if not (had and outer) or (
            spec.rate and spec.lock and spec.limit == had.limit == UNLIMITED
        ):
            new.append(spec)  # A lock with only a rate is not re-entered: each entry is a start.
        elif spec.rate and spec.lock:
            raise LockUnavailable(
                f"this holder already has {spec.label}, so it cannot wait for another start there: "
                "give the rate a lock of its own, without a limit"
            )
        elif spec.limit < had.limit and not spec.task:
            raise LockUnavailable(
                f"this holder already shares {spec.label} with others, so it would wait for "
                "itself: take it with the smaller limit from the start"
            )
        else:
            outer.verify(may_block=not owner.awaits)
            within.append(outer)
            if owner.awaits and not outer.owner.coroutine:
                permit_specs.insert(0, _lock_among_coroutines(spec, had, outer))
    if not new:
        return Lease(max(outer.fence for outer in within), task, within, owner)
    if current_task:
        _release_leftovers_after_each_task()
    return LockRequest(
        store, replace(holder, permit_specs=new) if within else holder, owner, wait, task, within
    )


def _lock_among_coroutines(spec: PermitSpec, had: PermitSpec, outer: Grant) -> PermitSpec:
    """An extra lock for coroutines that re-enter a lock which their thread took outside the event
    loop. They all share the thread's one permit, so without this they would not exclude each other.
    """
    limit = spec.limit if had.limit == 1 or spec.limit == UNLIMITED else 1
    return PermitSpec(f"{spec.name} within {outer.holder.token}", limit, spec.label)


def _leave_and_release(taken: Lease) -> None:
    """Ends a block's lease. One that only re-entered its locks frees nothing in Redis."""
    lease.leave(taken)
    if isinstance(taken, Grant):
        taken.release()


@cache
def _release_leftovers_after_each_task() -> None:
    """Connects the receiver when a task first takes locks here, so that no other process has it."""
    connect_first(signals.task_postrun, _release_leftover_leases)


def _release_leftover_leases(task: Any, **_: Any) -> None:
    """Releases the locks that a task's ``hold()`` blocks and direct calls have left behind.

    A soft time limit can be raised just as a block is entered or left, where no ``finally`` covers
    it, and the heartbeat would renew that lease for ever. Green pools are skipped: a greenlet is
    interrupted only where it waits, and there would be thousands of leases to go through.
    """
    for grant in () if green.library() else lease.grants():
        if grant.ends_with_task and lease.is_mine(grant) and not task.request.is_eager:
            _leave_and_release(grant)


def _wait_for(request: LockRequest) -> Grant:
    """Blocks until the locks are granted. On any error, it withdraws the request."""
    sleep = threads.WakeableSleep()
    waiter = WaitingRequest(request, sleep.wake)
    try:
        while not (grant := waiter.ask()):
            sleep.for_at_most(request.pause())
        return grant
    except BaseException:
        waiter.leave()
        request.withdraw()
        raise
