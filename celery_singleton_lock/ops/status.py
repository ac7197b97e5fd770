"""Finds out what a job is doing or waiting for, and who holds the locks that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..config.locks import PermitSpec
from ..errors import LockUnavailable
from ..patches import internals
from ..store import Store, Unavailable, admin, keys, locking_store, store_of
from ..store.admin import Entry, Snapshot, State
from . import words
from .queues import with_queue

if TYPE_CHECKING:
    from celery import Celery, Task

_STATES_BY_PROGRESS = get_args(State)
_STATES_WITH_A_PERMIT = ("running", "reserved")
_WHAT_REDIS_CANNOT_SEE = (
    'Redis knows of a message of an "allow" task, of a "wait" task that is not yet due, or from '
    "send_task, only once a worker has it. It does not know a follower that is still on the broker."
)


@dataclass(frozen=True)
class LockStatus:
    """A job or a lock at one moment. ``str()`` gives it in plain words."""

    #: The state of the first of ``jobs``. With no job, it is ``"held"`` if a lock is taken, and
    #: otherwise ``"idle"``. It is ``"paused"`` if the first job waits behind a pause, or if there
    #: is a pause and no job.
    state: State | Literal["held", "idle"]
    #: The id of the first of ``jobs``.
    task_id: str | None
    #: The job's run and its messages, the furthest along first.
    jobs: list[Entry]
    #: For each lock that it needs: the holders, then the line.
    locks: dict[str, list[Entry]]
    #: Seconds for which no lock may be granted, because Redis has forgotten its locks.
    grace: float
    explanation: str
    #: The pauses of its task and of its locks.
    pauses: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        return self.explanation

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"pauses": []} | state)  # A status that 0.1 pickled has no pauses.


def jobs_in(entries: Iterable[Entry]) -> list[Entry]:
    """Picks one entry for each message, which can have a claim, a ticket and several permits at
    once. The message that is furthest along comes first.
    """
    jobs: dict[str, Entry] = {}
    for entry in sorted(entries, key=_progress):
        name = entry.task_id or entry._token
        first = jobs.setdefault(name, entry)
        # A message that has reserved one lock and waits for another is shown as waiting.
        if (first.state, entry.state) == ("reserved", "waiting"):
            jobs[name] = entry
        # A placeholder has no age and no count of merged calls, so they are taken from the
        # message's claim.
        if entry._gen and first.age is None:
            jobs[name] = replace(first, age=entry.age, merged=entry.merged)
    return sorted(jobs.values(), key=_progress)


def _progress(entry: Entry) -> tuple[int, int, bool]:
    return _STATES_BY_PROGRESS.index(entry.state), entry.place or 0, bool(entry.lock)


def of_call(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LockStatus:
    """The status of the job that these arguments name. This is ``task.lock_status()``."""
    options = task.singleton_options
    job = options.job_of_call(args, kwargs)
    if not job.fits:
        internals.check_arguments(task, args, kwargs)
    spec = PermitSpec(job.identity, task=options.name) if job.identity else None
    try:
        store = locking_store(task.app)
        snapshot, records = Snapshot([], 0), set[str]()
        if store:
            snapshot, records = admin.look_at_job(store, spec, job.locks, options.name)
    except Unavailable as error:
        raise LockUnavailable(f"Redis cannot be used ({error})") from None
    own = {entry.task_id or entry._token for entry in snapshot.entries if entry._record in records}
    jobs = jobs_in(entry for entry in snapshot.entries if (entry.task_id or entry._token) in own)
    jobs = [with_queue(task.app, each, (args, kwargs)) for each in jobs]
    notes = [] if jobs else [f"Redis knows of no run or message of this job of {task.name}."]
    if not job.identity:
        notes = [f'{task.name} has on_duplicate="allow", so only its locks can be looked up.']
    if not options.policy.merges:
        notes.append(_WHAT_REDIS_CANNOT_SEE)
    return _status(snapshot, jobs, [spec.lock or "" for spec in job.locks], notes, options.name)


def of_name(app: Celery, name: str) -> LockStatus:
    """The status of the lock of that name, or else of the job with that task id. No key is named
    after a task id, so finding one scans all records.
    """
    store = store_of(app)
    snapshot = admin.look(store, [keys.lock(name)])
    if snapshot.entries or snapshot.pauses:
        return _status(snapshot, [], [name], [])
    snapshot = admin.look_at_all(store)
    own = [entry for entry in snapshot.entries if entry.task_id == name]
    records = {entry._record for entry in own if not entry.lock}
    ahead = [
        entry
        for entry in snapshot.entries
        if entry._record in records
        and entry.task_id != name
        and entry.state in _STATES_WITH_A_PERMIT
    ]
    unknown = (
        f"No lock named {name!r} is taken, and Redis knows of no job with that id. "
        "`celery result` shows a stored result."
    )
    jobs = [with_queue(app, job) for job in jobs_in(own)]
    locks = [entry.lock for entry in own if entry.lock]
    return _status(
        snapshot,
        jobs + ahead,
        locks,
        [] if own else [unknown, _WHAT_REDIS_CANNOT_SEE],
        own[0].task if own else None,
    )


def _status(
    snapshot: Snapshot,
    jobs: list[Entry],
    names: Sequence[str],
    notes: Sequence[str],
    task: str | None = None,
) -> LockStatus:
    """Builds the status and its text. ``names`` are the named locks to describe, and ``notes`` are
    sentences to put after the jobs.
    """
    locks = {name: [entry for entry in snapshot.entries if entry.lock == name] for name in names}
    pauses = [p for p in snapshot.pauses if (p.lock in names if p.lock else p.task == task)]
    lines = [*words.describe_all(jobs), *notes, *map(words.pause, pauses)]
    for name, entries in locks.items():
        lines += words.describe_lock(name, entries, jobs)
    if snapshot.grace:
        lines.append(words.grace(snapshot.grace))
    lines += map(words.unreadable, snapshot.unreadable)
    text = "\n".join(map(words.printable, lines))
    state: State | Literal["held", "idle"]
    if jobs:
        state = "paused" if jobs[0].cause == "pause" else jobs[0].state
    else:
        state = "paused" if pauses else "held" if any(locks.values()) else "idle"
    task_id = jobs[0].task_id if jobs else None
    return LockStatus(state, task_id, jobs, locks, snapshot.grace, text, pauses)


def release(store: Store, status: LockStatus, name: str, *, force: bool) -> list[tuple[Entry, str]]:
    """Frees what ``name``, the command's TARGET, stands for, and returns each entry with its
    outcome.

    It frees the running holders, or the claims if nothing runs. Unless a holder was refused because
    it is alive, it also ends the job's ``min_interval``.
    """
    chosen = [job for job in status.jobs if job.task_id == name] or status.jobs
    outcomes = _free(store, chosen or status.locks.get(name, []), force)
    if all(outcome != "refused" for _, outcome in outcomes):
        for job in {job._record: job for job in chosen if not job.lock}.values():
            if admin.end_interval(store, job):
                outcomes.append((replace(job, state="finished"), "released"))
    return outcomes


def _free(store: Store, chosen: Sequence[Entry], force: bool) -> list[tuple[Entry, str]]:
    """Frees the running holders among ``chosen``, or its claims if there are none.

    A holder loses all of its locks, as it would if its lease had lapsed. Finding its other locks
    takes a scan of all records.
    """
    holders = {entry._token: entry for entry in chosen if entry.state == "running"}
    if not holders:
        return [(claim, admin.free(store, [claim])) for claim in chosen if claim._gen]
    permits = {token: [entry] for token, entry in holders.items()}
    for entry in admin.look_at_all(store).entries:
        if entry._token in permits:
            permits[entry._token].append(entry)
    return [(held[0], admin.free(store, held, force=force)) for held in permits.values()]
