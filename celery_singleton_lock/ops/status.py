"""What a job is doing or waiting for, and who is in its way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..config.locks import Need
from ..errors import LockUnavailable
from ..patches import internals
from ..store import Store, Unavailable, admin, keys, locking_store, store_of
from ..store.admin import Entry, Snapshot, State
from . import words
from .queues import with_queue

if TYPE_CHECKING:
    from celery import Celery, Task

_ORDER = get_args(State)
_SEATED = ("running", "reserved")
_UNSEEN = (
    'Redis knows of a message of an "allow" task, of a "wait" task that is not yet due, or from '
    "send_task, only once a worker has it. It does not know a follower that is still on the broker."
)


@dataclass(frozen=True)
class LockStatus:
    """A job or a lock at one moment. ``str()`` gives it in plain words."""

    #: That of the first of ``jobs``. Without one, ``"held"`` if a lock is taken, else ``"idle"``.
    #: In place of those two, and of ``"waiting"`` behind a pause, it is ``"paused"``.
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
    #: Those of its task and of its locks.
    pauses: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        return self.explanation

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"pauses": []} | state)  # A status that 0.1 pickled has no pauses.


def jobs_in(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each message: it can have a claim, a ticket and several permits at once."""
    jobs: dict[str, Entry] = {}
    for entry in sorted(entries, key=_progress):
        name = entry.task_id or entry._token
        first = jobs.setdefault(name, entry)
        if (first.state, entry.state) == ("reserved", "waiting"):  # It only keeps that permit.
            jobs[name] = entry
        if entry._gen and first.age is None:
            jobs[name] = replace(first, age=entry.age, merged=entry.merged)
    return sorted(jobs.values(), key=_progress)


def _progress(entry: Entry) -> tuple[int, int, bool]:
    return _ORDER.index(entry.state), entry.place or 0, bool(entry.lock)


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
            snapshot, records = admin.look_at_job(store, need, job.locks, options.name)
    except Unavailable as error:
        raise LockUnavailable(f"Redis cannot be used ({error})") from None
    own = {entry.task_id or entry._token for entry in snapshot.entries if entry._record in records}
    jobs = jobs_in(entry for entry in snapshot.entries if (entry.task_id or entry._token) in own)
    jobs = [with_queue(task.app, each, (args, kwargs)) for each in jobs]
    notes = [] if jobs else [f"Redis knows of no run or message of this job of {task.name}."]
    if not job.identity:
        notes = [f'{task.name} has on_duplicate="allow", so only its locks can be looked up.']
    if not options.policy.merges:
        notes.append(_UNSEEN)
    return _status(snapshot, jobs, [need.lock or "" for need in job.locks], notes, options.name)


def of_name(app: Celery, name: str) -> LockStatus:
    """Of a lock, or else of a task id. No key is named for an id, so that takes a scan."""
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
        if entry._record in records and entry.task_id != name and entry.state in _SEATED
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
        [] if own else [unknown, _UNSEEN],
        own[0].task if own else None,
    )


def _status(
    snapshot: Snapshot,
    jobs: list[Entry],
    names: Sequence[str],
    notes: Sequence[str],
    task: str | None = None,
) -> LockStatus:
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
    """Frees the holders that ``name`` stands for, or if it has none, its claims. Unless that is
    refused, it also ends the job's ``min_interval``."""
    chosen = [job for job in status.jobs if job.task_id == name] or status.jobs
    outcomes = _free(store, chosen or status.locks.get(name, []), force)
    if all(outcome != "refused" for _, outcome in outcomes):
        for job in {job._record: job for job in chosen if not job.lock}.values():
            if admin.end_interval(store, job):
                outcomes.append((replace(job, state="finished"), "released"))
    return outcomes


def _free(store: Store, chosen: Sequence[Entry], force: bool) -> list[tuple[Entry, str]]:
    """A holder loses all its locks, as it would by a lapse. Finding the others takes a scan."""
    holders = {entry._token: entry for entry in chosen if entry.state == "running"}
    if not holders:
        return [(claim, admin.free(store, [claim])) for claim in chosen if claim._gen]
    permits = {token: [entry] for token, entry in holders.items()}
    for entry in admin.look_at_all(store).entries:
        if entry._token in permits:
            permits[entry._token].append(entry)
    return [(held[0], admin.free(store, held, force=force)) for held in permits.values()]
