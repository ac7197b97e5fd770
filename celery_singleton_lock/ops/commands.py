"""What each command does, as data for ``--json``, as text, and as an exit code."""

from __future__ import annotations

import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..config import locks, values
from ..errors import ConfigurationError, LockUnavailable
from ..runtime import report
from ..store import Unavailable, admin, keys, store_of
from ..store.admin import Entry
from . import status, words
from .doctor import examine

if TYPE_CHECKING:
    from celery import Celery


_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Exit(IntEnum):
    OK = 0
    REFUSED = FAULT = 1
    USAGE = 2
    NOT_FOUND = 3
    UNAVAILABLE = 4


class Answer(NamedTuple):
    """What a command returns: the data for ``--json``, the text otherwise, and the exit code."""

    data: object
    text: str
    code: Exit = Exit.OK


def run(command: Callable[..., Answer], app: Celery, as_json: bool, **options: Any) -> int:
    """Runs one command, prints its answer or its error, and returns the exit code."""
    # This keeps the library's log off stderr, because the command prints what went wrong itself.
    report.logger.addHandler(logging.NullHandler())
    try:
        answer = command(app, **options)
    except (ConfigurationError, LockUnavailable, Unavailable) as error:
        message = f"Redis cannot be used ({error})" if type(error) is Unavailable else str(error)
        click.echo(f"Error: {words.printable(message)}", err=True)
        code = Exit.USAGE if isinstance(error, ConfigurationError) else Exit.UNAVAILABLE
        answer = Answer({"error": message}, "", code)
    if text := json.dumps(answer.data, default=_public) if as_json else answer.text:
        click.echo(text)
    return answer.code


def _public(value: object) -> dict[str, Any]:
    """The fields of an entry, a status or a finding that ``--json`` shows."""
    return {name: field for name, field in vars(value).items() if not name.startswith("_")}


def list_all(app: Celery, task: str | None) -> Answer:
    entries, grace, unreadable, pauses = admin.look_at_all(store_of(app))
    waiters = Counter(entry._record for entry in entries if entry.state == "waiting")
    # Keep every entry of the records that the task uses, so that its locks are shown with their
    # holders, even if those belong to other tasks.
    if task:
        records = {entry._record for entry in entries if entry.task == task}
        entries = [entry for entry in entries if entry._record in records]
        pauses = [each for each in pauses if each.task == task or each._record in records]
        if not (entries or pauses):
            _task_named(app, task)
    permits = [entry for entry in entries if entry.lock and entry.state != "waiting"]
    permits.sort(key=lambda permit: permit._record)
    jobs = status.jobs_in(e for e in entries if e.task or e.state == "waiting")
    jobs = sorted((job for job in jobs if task in (None, job.task)), key=lambda job: job.task or "")

    def waiters_behind(entry: Entry) -> int:
        return waiters[entry._record] - (entry.place or 0)

    # For each token, the number of waiters behind it, summed over all of its locks.
    blocked = Counter[str]()
    for entry in entries:
        blocked[entry._token] += waiters_behind(entry) if entry.pid else 0

    def row(entry: Entry) -> tuple[object, ...]:
        lease = entry.lease_left if entry.pid else None
        return (
            entry.state + (" (workflow)" if entry.workflow else " (overdue)" * entry.overdue),
            *(entry.task or "hold()", entry.task_id, entry.worker, entry.pid),
            *map(words.duration, (entry.age, entry.last_heartbeat, lease)),
        )

    def awaited(job: Entry) -> str | None:
        if job.place:
            cause = f" ({job.cause})" if job.cause else ""
            return (job.lock or "its turn") + cause
        return f"due in {words.duration(job.due_in)}" if job.due_in else None

    headings = ("STATE", "TASK", "ID", "WORKER", "PID", "AGE", "BEAT", "LEASE", "WAITERS")
    parts = [] if jobs or permits else ["Nothing is running, waiting or queued."]
    if jobs:
        rows = ((*row(job), blocked[job._token], job.merged, awaited(job)) for job in jobs)
        parts.append(words.table((*headings, "MERGED", "WAITS FOR"), rows))
    if permits:
        rows = (
            (permit.lock, words.limit(permit.limit), *row(permit), waiters_behind(permit))
            for permit in permits
        )
        parts.append(words.table(("LOCK", "LIMIT", *headings), rows))
    if pauses:
        parts.append("\n".join(words.printable(words.pause(each)) for each in pauses))
    if grace:
        parts.append(words.grace(grace))
    parts += [words.printable(words.unreadable(key)) for key in unreadable]
    data = {
        "jobs": [_public(job) | {"waiters": blocked[job._token]} for job in jobs],
        "locks": [_public(permit) | {"waiters": waiters_behind(permit)} for permit in permits],
        "pauses": pauses,
        "grace": grace,
        "unreadable": unreadable,
    }
    return Answer(data, "\n\n".join(parts))


def _task_named(app: Celery, name: str) -> Any:
    """Returns the singleton task of that name, or raises with the closest name as a hint."""
    app.loader.import_default_modules()
    names = [each for each, task in app.tasks.items() if hasattr(task, "singleton_options")]
    if name not in names:
        near = [each for each in names if each.endswith(name)] or get_close_matches(name, names)
        hint = f": did you mean {near[0]}?" if near else ""
        raise ConfigurationError(f"{name!r} is not a singleton task of this app{hint}")
    return app.tasks[name]


def _find(app: Celery, target: str, args: Any, kwargs: Any) -> status.LockStatus:
    """Looks up TARGET: a task's name with its arguments, or else a lock's name or a task id."""
    app.loader.import_default_modules()
    if target not in app.tasks and args is None and kwargs is None:
        return status.of_name(app, target)
    task = _task_named(app, target)
    try:
        return status.of_call(task, args or (), kwargs or {})
    except TypeError as error:
        raise ConfigurationError(
            f"{error}. Name one job with --args or --kwargs, or see `list --task {target}`."
        ) from None


def why(app: Celery, target: str, args: Any, kwargs: Any) -> Answer:
    found = _find(app, target, args, kwargs)
    return Answer(found, str(found), Exit.NOT_FOUND if found.state == "idle" else Exit.OK)


def release(app: Celery, target: str, args: Any, kwargs: Any, force: bool) -> Answer:
    found = _find(app, target, args, kwargs)
    outcomes = status.release(store_of(app), found, target, force=force)
    lines = [] if outcomes else ["Nothing to release.", str(found)]
    if found.pauses:
        lines.append("To end a pause, use `singleton resume`.")
    if found.state in ("waiting", "reserved") and not outcomes:
        lines.append("To cancel a job that waits, use `celery control revoke`.")
    for entry, outcome in outcomes:
        said = "has let go already."
        if outcome == "refused" and entry.workflow:
            said = "is held by its workflow, which may still run. --force takes its locks anyway."
        elif outcome == "refused":
            said = f"is alive on {entry.worker} (pid {entry.pid}). --force takes its locks anyway."
        elif outcome == "released" and entry.workflow:
            said = "has lost its locks. Steps of its workflow that are left still run."
        elif outcome == "released" and entry.state == "running":
            said = "has lost its locks. If it is alive, it learns so at its next heartbeat."
        elif entry.state == "finished":
            said = "is no longer under min_interval, so the job can run again at once."
        elif outcome == "released":
            said = "is no longer joined by new calls. If its message exists, it still runs."
        lines.append(words.printable(f"{outcome.capitalize()}: {words.who(entry)} {said}"))
    kinds = {outcome for _, outcome in outcomes}
    code = (
        Exit.REFUSED if "refused" in kinds else Exit.OK if "released" in kinds else Exit.NOT_FOUND
    )
    data = [_public(entry) | {"outcome": outcome} for entry, outcome in outcomes]
    return Answer({"outcomes": data}, "\n".join(lines), code)


def pause(app: Celery, target: str, duration: str | None) -> Answer:
    store, record = store_of(app), _pausable(app, target)
    lines = []
    if target in app.tasks:
        if not _task_named(app, target).singleton_options.guarded:
            raise ConfigurationError(f"{target} takes no lock, so nothing can hold it back")
    elif target in _templates(app):
        raise ConfigurationError(f"{target!r} is a template: name one lock, or the task")
    elif not admin.look(store, [record]).entries:
        near = get_close_matches(target, app.tasks, 1) or [
            n for n in app.tasks if n.endswith(target)
        ]
        hint = f" If you meant the task {near[0]}, resume this and pause that." if near else ""
        lines.append(f"No task has that name, and nothing uses such a lock just now.{hint}")
    if not admin.pause(store, record, None if duration is None else _seconds(duration)):
        lines.append("It was already paused for longer. To shorten that pause, resume it first.")
    pauses = admin.look(store, [record]).pauses
    lines = [*map(words.pause, pauses), "Running jobs finish, and new ones wait.", *lines]
    return Answer({"pauses": pauses}, "\n".join(map(words.printable, lines)))


def resume(app: Celery, target: str) -> Answer:
    resumed = admin.resume(store_of(app), _pausable(app, target))
    text = words.printable(f"{target} {'is resumed' if resumed else 'was not paused'}.")
    return Answer({"resumed": resumed}, text, Exit.OK if resumed else Exit.NOT_FOUND)


def _pausable(app: Celery, target: str) -> str:
    """The record that holds TARGET's pause: a task's if it names one, and otherwise a lock's."""
    app.loader.import_default_modules()
    return keys.whole_task(target) if target in app.tasks else keys.lock(locks.Lock(target).name)


def _templates(app: Celery) -> set[str]:
    """The lock names with fields, such as ``"account:{id}"``, that the app's tasks declare."""
    options = (getattr(task, "singleton_options", None) for task in app.tasks.values())
    names = (lock.name for each in options if each for lock in each.locks)
    return set(filter(locks.parameters_in, names))


def _seconds(duration: str) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", duration.strip().lower())):
        raise ConfigurationError(
            f"--for must be a time such as 90s, 15m, 1h or 2d, not {duration!r}"
        )
    return values.seconds("--for", float(found[1]) * _SECONDS_IN[found[2]], 1)


def sweep(app: Celery, dry_run: bool, say: Callable[[str], None]) -> Answer:
    """Prints each key through ``say`` as it goes, so that an interrupted sweep has still named the
    keys that it changed.
    """
    names: dict[str, list[str]] = {"deleted": [], "repaired": [], "foreign": []}
    total, would = 0, "would be " if dry_run else ""
    for number, page in enumerate(admin.sweep(store_of(app), dry_run=dry_run), 1):
        total += len(page)
        for name, outcome in page:
            if outcome != "kept":
                names[outcome].append(name)
                what = "not ours, left alone" if outcome == "foreign" else would + outcome
                say(f"{what}: {words.printable(name)}")
        if number % 100 == 0:
            click.echo(f"About {number * admin.PAGE:,} keys scanned, {total:,} ours...", err=True)
    done = ", ".join(
        f"{len(names[outcome]):,} {would}{outcome}" for outcome in ("deleted", "repaired")
    )
    text = f"{words.count(total, 'key')} checked: {done}."
    return Answer({"dry_run": dry_run, "checked": total, **names}, text)


def doctor(app: Celery) -> Answer:
    app.loader.import_default_modules()
    findings, rows = examine(app), list[tuple[str, str, str]]()
    for finding in findings:
        rows.append((finding.level, finding.check, finding.found))
        if finding.advice:
            rows.append(("", "", f"-> {finding.advice}"))
    code = Exit.FAULT if any(finding.level == "fault" for finding in findings) else Exit.OK
    return Answer({"findings": findings}, words.table(("LEVEL", "CHECK", "FOUND"), rows), code)
