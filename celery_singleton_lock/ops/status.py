"""What a job is doing or waiting for, and who is in its way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..config.locks import Need
from ..errors import LockUnavailable
from ..runtime import internals
from ..store import Store, Unavailable, admin, keys, locking_store
from ..store.admin import Entry, Snapshot, State
from . import words

if TYPE_CHECKING:
    from celery import Task

_ORDER = get_args(State)
_SEATED = ("running", "reserved")
_UNSEEN = (
    'Redis knows of a message of an "allow" task, or one of a "wait" task that is not yet due, '
    "only once a worker has it."
)


@dataclass(frozen=True)
class LockStatus:
    """A job or a lock at one moment. ``str()`` gives it in plain words."""

    #: That of the first of ``jobs``. Without one, ``"held"`` if a lock is taken, else ``"idle"``.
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

    def __str__(self) -> str:
        return self.explanation


def jobs_in(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each message: it can have a claim, a ticket and several seats at once."""
    jobs: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda e: (_ORDER.index(e.state), e.place or 0, bool(e.lock))):
        name = entry.task_id or entry._token
        first = jobs.setdefault(name, entry)
        if entry._gen and first.age is None:
            jobs[name] = replace(first, age=entry.age, merged=entry.merged)
    return list(jobs.values())


def of_call(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LockStatus:
    options = task.singleton_options
    job = options.job_of_call(args, kwargs)
    if not job.fits:
        internals.check_arguments(task, args, kwargs)
    need = Need(job.identity, task=options.name) if job.identity else None
    try:
        store = locking_store(task.app)
        snapshot, records = Snapshot([], 0), set[str]()
        if store:
            snapshot, records = admin.look_at_job(store, need, job.locks)
    except Unavailable as error:
        raise LockUnavailable(f"Redis cannot be used ({error})") from None
    own = {entry.task_id or entry._token for entry in snapshot.entries if entry._record in records}
    jobs = jobs_in(entry for entry in snapshot.entries if (entry.task_id or entry._token) in own)
    notes = [] if jobs else [f"This job of {task.name} is not running, waiting or queued."]
    if not job.identity:
        notes = [f'{task.name} has on_duplicate="allow", so only its locks can be looked up.']
    if not options.policy.merges:
        notes.append(_UNSEEN)
    return _status(snapshot, jobs, [need.lock or "" for need in job.locks], notes)


def of_name(store: Store, name: str) -> LockStatus:
    """Of a lock, or else of a task id. No key is named for an id, so that takes a scan."""
    snapshot = admin.look(store, [keys.lock(name)])
    if snapshot.entries:
        return _status(snapshot, [], [name], [])
    snapshot = admin.look_at_all(store)
    own = [entry for entry in snapshot.entries if entry.task_id == name]
    records = {entry._record for entry in own if not entry.lock}
    ahead = [
        entry
        for entry in snapshot.entries
        if entry._record in records and entry.task_id != name and entry.state in _SEATED
    ]
    unknown = f"No lock named {name!r} is taken, and no job with that id is running or queued."
    unknown += " It may have ended: ask the result backend."
    locks = [entry.lock for entry in own if entry.lock]
    return _status(snapshot, jobs_in(own) + ahead, locks, [] if own else [unknown, _UNSEEN])


def _status(
    snapshot: Snapshot, jobs: list[Entry], names: Sequence[str], notes: Sequence[str]
) -> LockStatus:
    locks = {name: [entry for entry in snapshot.entries if entry.lock == name] for name in names}
    lines = [*words.describe_all(jobs), *notes]
    for name, entries in locks.items():
        lines += words.describe_lock(name, entries, jobs)
    if snapshot.grace:
        lines.append(words.grace(snapshot.grace))
    lines += map(words.unreadable, snapshot.unreadable)
    text = "\n".join(map(words.printable, lines))
    if jobs:
        return LockStatus(jobs[0].state, jobs[0].task_id, jobs, locks, snapshot.grace, text)
    return LockStatus(
        "held" if any(locks.values()) else "idle", None, [], locks, snapshot.grace, text
    )


def release(store: Store, status: LockStatus, name: str, *, force: bool) -> list[tuple[Entry, str]]:
    """Frees the holders that ``name`` stands for, or if it has none, its claims.

    A holder loses all its locks, as it would by a lapse. Finding the others takes a scan.
    """
    chosen = [job for job in status.jobs if job.task_id == name] or status.jobs
    chosen = chosen or status.locks.get(name, [])
    holders = {entry._token: entry for entry in chosen if entry.state == "running"}
    if not holders:
        return [(claim, admin.free(store, [claim])) for claim in chosen if claim._gen]
    seats = {token: [entry] for token, entry in holders.items()}
    for entry in admin.look_at_all(store).entries:
        if entry._token in seats:
            seats[entry._token].append(entry)
    return [(held[0], admin.free(store, held, force=force)) for held in seats.values()]
