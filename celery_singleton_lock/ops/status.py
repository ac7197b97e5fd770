"""Finds out what a job is doing or waiting for, and who holds the locks that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..config.locks import PermitSpec, parameters_in
from ..config.lookup import AskedJob, job_asked_about
from ..errors import IdentityError
from ..store import Store, admin, keys
from ..store.admin import Entry, Freed, Snapshot, State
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
    #: The runs that were cancelled, and keep their locks until they have stopped. They are not
    #: among ``jobs``, so that a cancelled job is idle at once, but ``release`` can still free them.
    _stopping: Sequence[Entry] = field(default=(), repr=False)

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
        name = _message_of(entry)
        first = jobs.setdefault(name, entry)
        # A message that has reserved one lock and waits for another is shown as waiting.
        if (first.state, entry.state) == ("reserved", "waiting"):
            jobs[name] = entry
        # A placeholder has no age and no count of merged calls, so they are taken from the
        # message's claim.
        if entry._gen and first.age is None:
            jobs[name] = replace(first, age=entry.age, merged=entry.merged)
    return sorted(jobs.values(), key=_progress)


def _message_of(entry: Entry) -> str:
    """What all entries of one message have in common. A direct call has a token, but no task id."""
    return entry.task_id or entry._token


def _progress(entry: Entry) -> tuple[int, int, bool]:
    return _STATES_BY_PROGRESS.index(entry.state), entry.place or 0, bool(entry.lock)


def asked_job(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AskedJob:
    """The job that these arguments name. Raises ``IdentityError`` if they name none."""
    try:
        return job_asked_about(task, args, kwargs)
    except IdentityError:
        raise
    except TypeError as error:
        raise IdentityError(str(error)) from None


def of_call(
    store: Store | None, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> LockStatus:
    """The status of the job that these arguments name. Without a store, every job is idle."""
    options, job = task.singleton_options, asked_job(task, args, kwargs)
    spec = PermitSpec(job.identity, task=options.name) if job.identity else None
    snapshot, records = Snapshot([], 0), set[str]()
    if store:
        snapshot, records = admin.look_at_job(store, spec, job.locks, options.name)
    own = {_message_of(entry) for entry in snapshot.entries if entry._record in records}
    locks = [spec.lock or "" for spec in job.locks]
    if store and own and job.may_have_other_locks:
        snapshot = _with_other_locks(store, snapshot, locks)
        locks += [e.lock for e in snapshot.entries if e.lock and _message_of(e) in own]
    jobs = jobs_in(entry for entry in snapshot.entries if _message_of(entry) in own)
    jobs = [with_queue(task.app, each, (args, kwargs)) for each in jobs]
    notes = [] if jobs else [f"Redis knows of no run or message of this job of {task.name}."]
    if not job.identity:
        notes = [f'{task.name} has on_duplicate="allow", so only its locks can be looked up.']
    if not options.policy.merges:
        notes.append(_WHAT_REDIS_CANNOT_SEE)
    return _status(snapshot, jobs, locks, notes, options.name)


def _with_other_locks(store: Store, snapshot: Snapshot, known: Sequence[str]) -> Snapshot:
    """Adds every named lock but the ``known`` ones to the snapshot. A job's record does not say
    which locks the job waits for, so if the arguments do not either, it takes a scan to find them.
    """

    def is_other_lock(key: str) -> bool:
        return keys.is_record(key) and keys.spec_of(key).lock not in (None, *known)

    others = admin.look_at_all(store, is_other_lock)
    return snapshot._replace(
        entries=snapshot.entries + others.entries, pauses=[*snapshot.pauses, *others.pauses]
    )


def of_task(store: Store | None, task: Task) -> LockStatus:
    """The status of all of a task's jobs, and of the locks that they hold or wait for."""
    options = task.singleton_options
    if options.policy.excludes and not options.identity.needs:  # The task has only one job.
        return of_call(store, task, (), {})
    snapshot = admin.look_at_all(store) if store else Snapshot([], 0)
    own = [entry for entry in snapshot.entries if entry.task == options.name]
    jobs = [with_queue(task.app, job) for job in jobs_in(own)]
    locks = [lock.name.format() for lock in options.locks if not parameters_in(lock.name)]
    locks += [entry.lock for entry in own if entry.lock]
    notes = [] if jobs else [f"Redis knows of no run or message of {task.name}."]
    if not options.policy.merges:
        notes.append(_WHAT_REDIS_CANNOT_SEE)
    return _status(snapshot, jobs, locks, notes, options.name)


def of_name(store: Store | None, app: Celery, lock: str | None, task_id: str | None) -> LockStatus:
    """The status of that ``lock`` if it is in use, or else of the job with that ``task_id``. No key
    is named after a task id, so finding one scans all records.
    """
    if lock is not None:
        snapshot = admin.look(store, [keys.lock(lock)]) if store else Snapshot([], 0)
        if snapshot.entries or snapshot.pauses or task_id is None:
            return _status(snapshot, [], [lock], [])
    snapshot = admin.look_at_all(store) if store else Snapshot([], 0)
    own = [entry for entry in snapshot.entries if entry.task_id == task_id]
    records = {entry._record for entry in own if not entry.lock}
    ahead = [
        entry
        for entry in snapshot.entries
        if entry._record in records
        and entry.task_id != task_id
        and entry.state in _STATES_WITH_A_PERMIT
    ]
    unknown = "Redis knows of no job with that id. `celery result` shows a stored result."
    if lock is not None:
        unknown = f"No lock named {lock!r} is taken, and {unknown}"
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
    locks: dict[str, list[Entry]] = {name: [] for name in names}
    for entry in snapshot.entries:
        if entry.lock and entry.lock in locks:
            locks[entry.lock].append(entry)
    pauses = [p for p in snapshot.pauses if (p.lock in locks if p.lock else p.task == task)]
    cancelled = {_message_of(entry) for entry in snapshot.entries if entry._is_cancelled}
    stopping = tuple(job for job in jobs if _message_of(job) in cancelled)
    jobs = [job for job in jobs if _message_of(job) not in cancelled]
    lines = [*words.describe_all(jobs), *map(words.stopping, stopping), *notes]
    lines += map(words.pause, pauses)
    lines += words.describe_locks(locks, [*jobs, *stopping])
    if snapshot.grace:
        lines.append(words.grace(snapshot.grace))
    lines += map(words.unreadable, snapshot.unreadable)
    text = "\n".join(map(words.printable, lines))
    state: State | Literal["held", "idle"]
    if jobs:
        state = "paused" if jobs[0].cause == "pause" else jobs[0].state
    else:
        is_held = any(_is_taken(entries, stopping) for entries in locks.values())
        state = "paused" if pauses else "held" if is_held else "idle"
    task_id = jobs[0].task_id if jobs else None
    return LockStatus(state, task_id, jobs, locks, snapshot.grace, text, pauses, stopping)


def _is_taken(lock: Sequence[Entry], stopping: Sequence[Entry]) -> bool:
    """Whether a lock with these entries is in use, other than by the ``stopping`` runs and by those
    who wait for them.
    """
    holders = {_message_of(entry) for entry in lock if entry.state != "waiting"}
    return bool(holders - set(map(_message_of, stopping)) if holders else lock)


def release(
    store: Store, status: LockStatus, name: str, *, force: bool
) -> list[tuple[Entry, Freed]]:
    """Frees what ``name``, the command's TARGET, stands for, and returns each entry with its
    outcome.

    It frees the running holders, or the claims if nothing runs. Unless a holder was refused because
    it is alive, it also ends the job's ``min_interval``.
    """
    jobs = [*status._stopping, *status.jobs]
    chosen = [job for job in jobs if job.task_id == name] or jobs
    outcomes = _free(store, chosen or status.locks.get(name, []), force)
    if all(outcome != "refused" for _, outcome in outcomes):
        for job in {job._record: job for job in chosen if not job.lock}.values():
            if admin.end_interval(store, job):
                outcomes.append((replace(job, state="finished"), "released"))
    return outcomes


def _free(store: Store, chosen: Sequence[Entry], force: bool) -> list[tuple[Entry, Freed]]:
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
