"""Each command calls its function in ``control``, and gives the result as data for ``--json``, as
text, and as an exit code."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import IntEnum
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..config import values
from ..config.locks import Lock
from ..errors import ConfigurationError, IdentityError, LockUnavailable
from ..runtime import report
from ..store import admin
from ..store.admin import Entry, Fate
from . import control, durations, targets, words

if TYPE_CHECKING:
    from celery import Celery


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
        with targets.ignoring_eager():
            answer = command(app, **options)
    except (ConfigurationError, LockUnavailable) as error:
        message = str(error)
        click.echo(f"Error: {words.printable(message)}", err=True)
        code = Exit.USAGE if isinstance(error, ConfigurationError) else Exit.UNAVAILABLE
        answer = Answer({"error": message}, "", code)
    if text := json.dumps(answer.data, default=_public) if as_json else answer.text:
        click.echo(text)
    return answer.code


def _public(value: object) -> dict[str, Any]:
    """The fields of a result or an entry that ``--json`` shows."""
    return {name: field for name, field in vars(value).items() if not name.startswith("_")}


def list_all(app: Celery, task: str | None) -> Answer:
    found = control.listing(task, app=app)

    def row(entry: Entry) -> tuple[object, ...]:
        lease = entry.lease_left if entry.pid else None
        remark = " (workflow)" if entry.workflow else " (overdue)" * entry.overdue
        return (
            entry.state + remark + " (cancelled)" * entry._is_cancelled,
            *(entry.task or "hold()", entry.task_id, entry.worker, entry.pid),
            *map(words.duration, (entry.age, entry.last_heartbeat, lease)),
        )

    def awaited(job: Entry) -> str | None:
        if job.place:
            cause = f" ({job.cause})" if job.cause else ""
            return (job.lock or "its turn") + cause
        return f"due in {words.duration(job.due_in)}" if job.due_in else None

    headings = ("STATE", "TASK", "ID", "WORKER", "PID", "AGE", "BEAT", "LEASE", "WAITERS")
    parts = [] if found.jobs or found.locks else ["Nothing is running, waiting or queued."]
    if found.jobs:
        rows = ((*row(job), job.waiters, job.merged, awaited(job)) for job in found.jobs)
        parts.append(words.table((*headings, "MERGED", "WAITS FOR"), rows))
    if found.locks:
        rows = (
            (permit.lock, words.limit(permit.limit), *row(permit), permit.waiters)
            for permit in found.locks
        )
        parts.append(words.table(("LOCK", "LIMIT", *headings), rows))
    if found.pauses:
        parts.append("\n".join(words.printable(words.pause(each)) for each in found.pauses))
    if found.grace:
        parts.append(words.grace(found.grace))
    parts += [words.printable(words.unreadable(key)) for key in found.unreadable]
    return Answer(found, "\n\n".join(parts))


@contextmanager
def _naming_a_job(target: str) -> Iterator[None]:
    """Makes arguments that name no job of the task ``target`` a usage error."""
    try:
        yield
    except IdentityError as error:
        raise ConfigurationError(
            f"{error}. Name one job with --args or --kwargs, or see `list --task {target}`."
        ) from None


def why(app: Celery, target: str, args: Any, kwargs: Any) -> Answer:
    with _naming_a_job(target):
        found = control.status(target, args, kwargs, app=app)
    return Answer(found, str(found), Exit.NOT_FOUND if found.state == "idle" else Exit.OK)


def release(app: Celery, target: str, args: Any, kwargs: Any, force: bool) -> Answer:
    with _naming_a_job(target):
        done = control.release(target, args, kwargs, force=force, app=app)
    found, outcomes = done.before, done.outcomes
    lines = [] if outcomes else ["Nothing to release.", str(found)]
    if found.pauses:
        lines.append("To end a pause, use `singleton resume`.")
    if found.state in ("waiting", "reserved") and not outcomes:
        lines.append("To cancel a job that waits, use `singleton cancel`.")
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
    code = Exit.REFUSED if done.refused else Exit.OK if done.released else Exit.NOT_FOUND
    data = [_public(entry) | {"outcome": outcome} for entry, outcome in outcomes]
    return Answer({"outcomes": data}, "\n".join(lines), code)


def cancel(app: Celery, target: str, args: Any, kwargs: Any) -> Answer:
    with _naming_a_job(target):
        calls = control.cancel(target, args, kwargs, app=app)
    lines = [words.cancelled(call) for call in calls]
    if target in app.tasks and args is None and kwargs is None:
        lines = lines or [f"Redis knows of no call of {target} that waits."]
        lines.append("Running jobs go on. To stop one, give its id, or --args or --kwargs.")
    elif target in app.tasks:
        lines = lines or [
            f"Redis knows of no run or message of this job of {target}.",
            "The cancel is noted all the same, and ends the earlier calls that Redis cannot see.",
            'One such is a "wait" call that is counting down, or in a retry\'s backoff.',
        ]
    elif not calls:
        lines.append(f"No call waits for a lock named {target!r}, and Redis knows of no such id.")
        if near := _similar_task(app, target):
            lines.append(f"Did you mean the task {near}?")
        else:
            lines += [
                "If it is a singleton's call that Redis cannot see yet, a worker will drop it.",
                "If it is an ordinary task's call, use revoke() or `celery control revoke`.",
            ]
    data = {"cancelled": [call._asdict() for call in calls]}
    return Answer(
        data, "\n".join(map(words.printable, lines)), Exit.OK if calls else Exit.NOT_FOUND
    )


def _similar_task(app: Celery, name: str) -> str | None:
    """The task that may be meant by a name that is no task's."""
    near = get_close_matches(name, app.tasks, 1) or [n for n in app.tasks if n.endswith(name)]
    return str(near[0]) if near else None


def pause(app: Celery, target: str, duration: str | None) -> Answer:
    paused = control.pause(target, None if duration is None else _seconds(duration), app)
    pauses = [paused.entry] if paused.entry else []
    lines = [*map(words.pause, pauses), "Running jobs finish, and new ones wait."]
    if target not in app.tasks and not control.status(Lock(target), app=app).locks[target]:
        near = _similar_task(app, target)
        hint = f" If you meant the task {near}, resume this and pause that." if near else ""
        lines.append(f"No task has that name, and nothing uses such a lock just now.{hint}")
    if paused.was_longer:
        lines.append("It was already paused for longer. To shorten that pause, resume it first.")
    return Answer({"pauses": pauses}, "\n".join(map(words.printable, lines)))


def _seconds(duration: str) -> float:
    if (seconds := durations.with_unit(duration)) is None:
        raise ConfigurationError(
            f"--for must be a time such as 90s, 15m, 1h or 2d, not {duration!r}"
        )
    return values.seconds("--for", seconds, 1)


def resume(app: Celery, target: str) -> Answer:
    resumed = control.resume(target, app)
    text = words.printable(f"{target} {'is resumed' if resumed else 'was not paused'}.")
    return Answer({"resumed": resumed}, text, Exit.OK if resumed else Exit.NOT_FOUND)


def sweep(app: Celery, dry_run: bool, say: Callable[[str], None]) -> Answer:
    """Prints each key through ``say`` as it goes, so that an interrupted sweep has still named the
    keys that it changed.
    """
    would, pages, checked = "would be " if dry_run else "", count(1), 0

    def print_page(page: list[tuple[str, Fate]]) -> None:
        nonlocal checked
        checked += len(page)
        for name, fate in page:
            if fate != "kept":
                what = "not ours, left alone" if fate == "foreign" else would + fate
                say(f"{what}: {words.printable(name)}")
        if (number := next(pages)) % 100 == 0:
            click.echo(f"About {number * admin.PAGE:,} keys scanned, {checked:,} ours...", err=True)

    done = control.sweep(dry_run=dry_run, on_page=print_page, app=app)
    changed = f"{len(done.deleted):,} {would}deleted, {len(done.repaired):,} {would}repaired"
    return Answer(done, f"{words.count(done.checked, 'key')} checked: {changed}.")


def doctor(app: Celery) -> Answer:
    findings, rows = control.doctor(app=app), list[tuple[str, str, str]]()
    for finding in findings:
        rows.append((finding.level, finding.check, finding.found))
        if finding.advice:
            rows.append(("", "", f"-> {finding.advice}"))
    code = Exit.FAULT if any(finding.level == "fault" for finding in findings) else Exit.OK
    return Answer({"findings": findings}, words.table(("LEVEL", "CHECK", "FOUND"), rows), code)
