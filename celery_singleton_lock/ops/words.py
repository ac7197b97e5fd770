"""Writes entries as the sentences and tables that the commands print."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from ..config.locks import UNLIMITED
from ..store.admin import Entry
from .cancelling import CancelledCall

_MOST_DESCRIBED = 10


def printable(text: object) -> str:
    """Escapes control characters. Lock names come from a task's arguments, and must not be able to
    control a terminal.
    """
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f}s"
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds % 60):02}s"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [
        headings,
        *([printable("-" if cell is None else cell) for cell in row] for row in rows),
    ]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        "  ".join(cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in padded)


def _width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def who(entry: Entry) -> str:
    if not entry.task:
        return "A hold() block"
    return f"{entry.task}[{entry.task_id or ('direct call' if entry.pid else 'id not known')}]"


def limit(number: int | None) -> str:
    return "shared" if number == UNLIMITED else str(number)


def grace(seconds: float) -> str:
    return (
        "Redis has forgotten its locks (a restart, flush or failover). For up to "
        f"{duration(seconds)} more, running holders restore theirs and no other is granted."
    )


def pause(entry: Entry) -> str:
    what = f"The lock {entry.lock!r}" if entry.lock else f"The task {entry.task}"
    ends = (
        "until `singleton resume`"
        if entry.lease_left is None
        else f"for {duration(entry.lease_left)} more"
    )
    return f"{what} was paused {duration(entry.age)} ago, and stays so {ends}."


def cancelled(call: CancelledCall) -> str:
    was = "held by its workflow" if call.was == "spanning" else call.was
    return f"Cancelled: {call.task or ''}[{call.task_id}], which was {was}."


def stopping(entry: Entry) -> str:
    until = "its workflow has ended" if entry.workflow else f"it has stopped on {entry.worker}"
    return f"{who(entry)} was cancelled, and keeps its locks until {until}."


def awaited(entry: Entry) -> str:
    """Says what a waiting entry is in line for."""
    if not entry.lock:
        return "its task to be resumed" if entry.cause == "pause" else "its turn at the job"
    return f"the {'paused ' if entry.cause == 'pause' else ''}lock {entry.lock!r}"


def unreadable(key: str) -> str:
    return f"The key {key!r} cannot be read, so the jobs that need it wait. Delete it."


def describe(entry: Entry) -> list[str]:
    """Returns one sentence on the entry's state, followed by indented lines of detail."""
    name, left = who(entry), duration(entry.lease_left)
    where = f"on {entry.worker} (pid {entry.pid})"
    if entry.workflow:
        lines = [f"{name} started {duration(entry.age)} ago, and is held by its workflow."]
        lines.append(f"Its locks free when that ends, or by max_hold in {left}.")
    elif entry.state == "running":
        lines = [f"{name} has been running for {duration(entry.age)} {where}."]
        beat = f"was {duration(entry.last_heartbeat)} ago"
        lines.append(
            f"It has missed a heartbeat (the last {beat}) and may be dead. "
            f"Its locks free in {left}."
            if entry.overdue
            else f"Its last heartbeat {beat}. If it has died, its locks free in {left}."
        )
    elif entry.state == "waiting":
        lines = [f"{name} is waiting {where}, number {entry.place} in line for {awaited(entry)}."]
        if entry.cause in ("rate", "min_interval"):
            whose = "the lock's" if entry.lock else "the job's"
            lines.append(
                f"It waits for {whose} {entry.cause}, and starts in about {duration(entry.due_in)}."
            )
    elif entry.state == "reserved":
        lines = [
            f"{name} has a permit reserved {where}, and waits for a pool slot or another lock."
        ]
        lines.append(f"If that process has died, the permit frees in {left}.")
    elif entry.state == "finished":
        effect = f"calls join it for {left} more" if entry.run else f"no run starts for {left}"
        lines = [f"{name} has finished. Under min_interval, {effect}."]
    elif entry.state == "lost":
        lines = [f"{name} is lost: it was cut off in mid-run on {entry.worker}."]
        lines.append(
            "When the broker brings its message back, it runs again or fails with JobLost."
        )
    elif entry.age is None:
        lines = [f"{name} is queued, and its turn at the job is kept."]
    else:
        what = "waits to be retried" if entry.state == "retrying" else "is queued"
        due = f", and is due in {duration(entry.due_in)}" if entry.due_in else ""
        lines = [f"{name} {what}. It was sent {duration(entry.age)} ago{due}."]
        if entry.overdue:
            lines.append("It is overdue: its queue has a backlog or no worker, or was purged,")
            lines.append("or a dead worker had fetched it. The next call sends a new message.")
    if entry.queue:
        how = "Its task's usual queue is" if entry._route is None else "Its queue is"
        lines.append(f"{how} {entry.queue!r}.")
    if entry.merged:
        lines.append(f"{count(entry.merged, 'call')} merged into it.")
    return [lines[0], *(f"  {line}" for line in lines[1:])]


def describe_all(entries: Sequence[Entry]) -> list[str]:
    lines = [line for entry in entries[:_MOST_DESCRIBED] for line in describe(entry)]
    return (
        [*lines, f"And {len(entries) - _MOST_DESCRIBED} more."]
        if entries[_MOST_DESCRIBED:]
        else lines
    )


def describe_locks(locks: Mapping[str, Sequence[Entry]], jobs: Sequence[Entry]) -> list[str]:
    """Describes the locks of these ``jobs``, which ``describe_all`` has described above them."""
    described, shown = jobs[:_MOST_DESCRIBED], list(locks)
    # A task can have thousands of jobs, each with a lock. Keep those of the described jobs.
    if len(jobs) > len(described) and len(locks) > _MOST_DESCRIBED:
        tokens = {job._token for job in described}
        shown = [name for name in locks if any(each._token in tokens for each in locks[name])]
    lines = [line for name in shown for line in describe_lock(name, locks[name], described)]
    if len(locks) > len(shown):
        lines.append(f"And {count(len(locks) - len(shown), 'more lock')}.")
    return lines


def describe_lock(name: str, entries: Sequence[Entry], described: Sequence[Entry]) -> list[str]:
    """Describes a lock and its holders. ``described`` are the jobs that the text has already
    described, which are only named here.
    """
    permits = [entry for entry in entries if entry.state != "waiting"]
    how = "has no holder"
    if permits:
        smallest = limit(min(permit.limit or 1 for permit in permits))
        how = f"has {count(len(permits), 'holder')} (limit: {smallest})"
    waiting = f", with {len(entries) - len(permits)} waiting" if entries != permits else ""
    known = {entry._token for entry in described}
    lines = [f"{who(permit)}, as above." for permit in permits if permit._token in known]
    lines += describe_all([permit for permit in permits if permit._token not in known])
    if not described:  # The question was about the lock itself.
        lines += describe_all([entry for entry in entries if entry.state == "waiting"])
    first_line = f"The lock {name!r} {how}{waiting}{':' if permits else '.'}"
    return [first_line, *(f"  {line}" for line in lines)]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
