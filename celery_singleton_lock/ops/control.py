"""The functions of ``celery_singleton_lock.control``, on which the command line is built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..config.locks import Lock
from ..errors import ConfigurationError
from ..store import Store, admin, keys, store_of
from ..store.admin import Entry, Fate, Snapshot
from . import cancelling, durations, targets
from . import status as statuses
from .cancelling import CancelledCall
from .doctor import Finding, examine
from .results import ListedEntry, Listing, Pause, Release, Sweep
from .status import LockStatus
from .targets import Resolved, Target

if TYPE_CHECKING:
    from celery import Celery, Task


def status(
    target: Target,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    app: Celery | None = None,
) -> LockStatus:
    """Tells what a job, a lock or a task's jobs are doing or waiting for, as ``singleton why``.

    A task with ``args`` or ``kwargs`` is one job, and without them it is all of the task's jobs.
    """
    found = targets.resolve(target, app, args, kwargs)
    with targets.using_store(found.app) as store:
        if found.task and args is None and kwargs is None:
            return statuses.of_task(store, found.task)
        return _status_of_one(store, found, args, kwargs)


def _status_of_one(
    store: Store | None,
    found: Resolved,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
) -> LockStatus:
    """The status of one job or one lock. A task without arguments is the job of ``delay()``."""
    if found.task:
        return statuses.of_call(store, found.task, args or (), kwargs or {})
    return statuses.of_name(store, found.app, found.lock, found.task_id)


def listing(task: Task | str | None = None, *, app: Celery | None = None) -> Listing:
    """Lists the running, waiting and queued jobs and the held locks, as ``singleton list``.

    With a ``task``, it lists that task's jobs, and the locks that they hold or wait for.
    """
    if task is None or isinstance(task, str):
        app, name = targets.app_or_current(app), task or None
    elif (found := targets.resolve(task, app)).task:
        app, name = found.app, found.task.name
    else:
        raise ConfigurationError("listing() takes a task or its name. For a lock, use status()")
    with targets.using_store(app) as store:
        entries, grace, unreadable, pauses = admin.look_at_all(store) if store else Snapshot([], 0)
    # Keep every entry of the records that the task uses, so that its locks are shown with their
    # holders, even if those belong to other tasks.
    if name:
        records = {entry._record for entry in entries if entry.task == name}
        entries = [entry for entry in entries if entry._record in records]
        pauses = [each for each in pauses if each.task == name or each._record in records]
        if not (entries or pauses):
            targets.task_named(app, name)  # This raises if the name is misspelt.
    in_line = Counter(entry._record for entry in entries if entry.state == "waiting")

    def waiters_behind(entry: Entry) -> int:
        return in_line[entry._record] - (entry.place or 0)

    # For each token, the number of waiters behind it, summed over all of its locks.
    blocked = Counter[str]()
    for entry in entries:
        blocked[entry._token] += waiters_behind(entry) if entry.pid else 0
    jobs = statuses.jobs_in(entry for entry in entries if entry.task or entry.state == "waiting")
    jobs = sorted((job for job in jobs if name in (None, job.task)), key=lambda job: job.task or "")
    permits = [entry for entry in entries if entry.lock and entry.state != "waiting"]
    permits.sort(key=lambda permit: permit._record)
    return Listing(
        [ListedEntry(**vars(job), waiters=blocked[job._token]) for job in jobs],
        [ListedEntry(**vars(permit), waiters=waiters_behind(permit)) for permit in permits],
        list(pauses),
        grace,
        list(unreadable),
    )


def release(
    target: Target,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    force: bool = False,
    app: Celery | None = None,
) -> Release:
    """Frees a dead holder's locks, stops calls from joining a queued job, and ends a job's
    ``min_interval``. With ``force``, it also frees those of a live holder, which gets ``LockLost``.
    """
    found = targets.resolve(target, app, args, kwargs)
    with targets.using_store(found.app) as store:
        before = _status_of_one(store, found, args, kwargs)
        is_lock = found.lock in before.locks
        name = (found.lock if is_lock else found.task_id) or found.lock or found.task.name
        return Release(statuses.release(store, before, name, force=force) if store else [], before)


def cancel(
    target: Target,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    app: Celery | None = None,
) -> list[CancelledCall]:
    """Ends a job wherever it is, given its task with ``args`` or ``kwargs``, or its id. Given only
    a task or a lock, it discards what waits there, and lets running jobs go on.

    Returns the calls that Redis knew of. Their callers get ``TaskRevokedError``.
    """
    found = targets.resolve(target, app, args, kwargs)
    with targets.using_store(found.app) as store:
        if found.task:
            return _cancel_in_task(store, found, args, kwargs)
        if found.lock is not None:
            targets.refuse_template(found.app, found.lock)
            is_in_use = (
                store and statuses.of_name(store, found.app, found.lock, None).state != "idle"
            )
            if is_in_use or found.task_id is None:
                return cancelling.discard_lock(found.app, found.lock)
        return cancelling.cancel_id(found.app, found.task_id) if found.task_id else []


def _cancel_in_task(
    store: Store | None,
    found: Resolved,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
) -> list[CancelledCall]:
    name, options = found.task.name, found.task.singleton_options
    if not options.takes_locks:
        raise ConfigurationError(f"{name} takes no lock: use Celery's revoke or purge")
    if args is None and kwargs is None:
        return cancelling.discard_task(found.app, name)
    if not options.policy.excludes:
        raise ConfigurationError(
            f'{name} has on_duplicate="allow", so arguments name no job of it. Cancel one call by '
            "its id, or all that wait by the task's or a lock's name."
        )
    job = statuses.asked_job(found.task, args or (), kwargs or {})
    before = statuses.of_call(store, found.task, args or (), kwargs or {})
    waiting = {each.task_id for each in before.jobs if each.state == "waiting"}
    return cancelling.cancel_job(found.app, name, job.identity or "", waiting)


def pause(
    target: Task | Lock | str,
    seconds: durations.Duration | None = None,
    app: Celery | None = None,
) -> Pause:
    """Lets the running jobs of a task or a named lock finish, and makes new ones wait.

    ``seconds`` is a number, a ``timedelta``, or the value of a ``Retry-After`` header. With None,
    the pause lasts until ``resume()``. A shorter pause never ends a longer one. A body may pause a
    lock that it holds, and then keeps it.
    """
    found = targets.resolve(target, app)
    record = _record_of_pause(found)
    if found.lock:
        targets.refuse_template(found.app, found.lock)
    elif not found.task.singleton_options.takes_locks:
        raise ConfigurationError(f"{found.task.name} takes no lock, so nothing can hold it back")
    lasts = durations.seconds_to_pause(seconds, found.app.now())
    with targets.using_store(found.app) as store:
        is_set = store and lasts != 0 and admin.pause(store, record, lasts)
        entry = admin.pause_of(store, record) if store else None
    return Pause(entry.lease_left if entry else 0, bool(entry and not is_set), entry)


def resume(target: Task | Lock | str, app: Celery | None = None) -> bool:
    """Ends the pause of a task or a named lock. Returns False if it was not paused."""
    found = targets.resolve(target, app)
    record = _record_of_pause(found)
    with targets.using_store(found.app) as store:
        return bool(store and admin.resume(store, record))


def _record_of_pause(found: Resolved) -> str:
    if found.task:
        return keys.whole_task(found.task.name)
    if found.lock is None:
        raise ConfigurationError("one job cannot be paused: give its task, or a lock that it needs")
    return keys.lock(Lock(found.lock).name)  # Lock() checks the name.


def sweep(
    *,
    dry_run: bool = False,
    on_page: Callable[[list[tuple[str, Fate]]], object] | None = None,
    app: Celery | None = None,
) -> Sweep:
    """Deletes the keys that have lapsed, and repairs TTLs.

    ``on_page`` is called after each page of the scan, with each of its keys and what became of it.
    """
    done = Sweep(dry_run, 0, [], [], [])
    with targets.public_errors():
        for page in admin.sweep(store_of(targets.app_or_current(app)), dry_run=dry_run):
            done.checked += len(page)
            done.deleted += [name for name, fate in page if fate == "deleted"]
            done.repaired += [name for name, fate in page if fate == "repaired"]
            done.foreign += [name for name, fate in page if fate == "foreign"]
            if on_page:
                on_page(page)
    return done


def doctor(*, app: Celery | None = None) -> list[Finding]:
    """Checks the server and the app's settings. A server that is down is a finding, no error."""
    app = targets.app_or_current(app)
    targets.import_tasks(app)
    return examine(app)
