"""What the ``control`` functions and the hourly sweep do in Redis: read records as entries,
free or pause locks, and sweep. Scans go a page at a time, so that none holds up the server."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, Literal, NamedTuple

from ..config.locks import PermitSpec
from ..config.values import LONGEST
from . import keys
from .encoding import decode, ms
from .holder import random_name
from .server import BadKey
from .store import Store

#: The COUNT of each SCAN: about how many keys one page covers, other programs' keys included.
PAGE = 1000

State = Literal[
    "running", "reserved", "waiting", "retrying", "queued", "lost", "finished", "paused"
]
#: The states of a run, as transitions_from in _runs.lua defines them.
RunState = Literal["unsure", "queued", "backoff", "running", "spanning", "closing", "done", "lost"]
#: What the sweep did with a key: see sweep.lua.
Fate = Literal["deleted", "repaired", "kept", "foreign"]
#: What became of an attempt to free a holder's locks or a claim: see free.lua.
Freed = Literal["released", "refused", "gone"]

#: How a run that has no permit is shown to users. One with a permit is "running".
_SHOWN_AS: dict[RunState, State] = {
    "unsure": "queued",
    "queued": "queued",
    "backoff": "retrying",
    "done": "finished",
    "lost": "lost",
}


@dataclass
class Entry:
    """One held or reserved permit, ticket, claim, lost run, recent run or pause.

    Its times are in seconds, counted from the moment at which its record was read.
    """

    #: ``"reserved"`` has a permit but has not started; ``"finished"`` is within ``min_interval``.
    state: State
    #: The name of the lock that it holds or waits for; None if that is its job's own lock.
    lock: str | None
    #: None for ``hold()``.
    task: str | None
    #: None for a direct call, and for a call that is still being published.
    task_id: str | None
    worker: str | None = None
    pid: int | None = None
    age: float | None = None
    last_heartbeat: float | None = None
    #: Until it lapses, if nothing renews it. None for a pause with no end.
    lease_left: float | None = None
    #: Whether a holder has missed a heartbeat, or a queued message is a lease past due.
    overdue: bool = False
    merged: int = 0
    #: Until its countdown ends, or about how long a rate will hold it back.
    due_in: float | None = None
    #: Its place in line, from 1.
    place: int | None = None
    limit: int | None = None
    #: The state of its run, if it stands for one.
    run: RunState | None = None
    #: Whether it is held for a workflow, with no heartbeat.
    workflow: bool = False
    #: Why it waits, if not for a holder.
    cause: Literal["pause", "rate", "min_interval"] | None = None
    #: Where its message was sent, while that is queued.
    queue: str | None = None
    #: The route that its call chose, as in ``Message.route``; None if that is not known.
    _route: str | None = field(default=None, repr=False)
    #: The key of its record, without the prefix.
    _record: str = field(default="", repr=False)
    #: The token of a permit or a ticket. For a run that has no permit, the name of its message.
    _token: str = field(default="", repr=False)
    #: The name of a claim's run. Users' pickles of an entry have it under this name.
    _gen: str | None = field(default=None, repr=False)
    #: Whether it is the job's permit of a run that was cancelled, and has not stopped yet.
    _is_cancelled: bool = field(default=False, repr=False)


class Snapshot(NamedTuple):
    """What some records had in them when they were read. Pauses are not among the ``entries``."""

    entries: list[Entry]
    #: The seconds that are left of a grace period, in which no lock is granted; usually 0.
    grace: float
    #: The keys that are not in the stored format.
    unreadable: Sequence[str] = ()
    pauses: Sequence[Entry] = ()


def look(store: Store, records: Sequence[str]) -> Snapshot:
    """Reads these records in one script, and then the line of each that has one."""
    reply = store.run("read_records", records, {})
    now, entries, unreadable = reply["now"], list[Entry](), []
    grace_period_ends = reply["forgot_at"] + store.settings.ttl * 1000
    for record, found in zip(records, reply["records"], strict=True):
        if found is False:
            unreadable.append(record)
        elif found:
            # A holder with a longer lease than the app's stores its later end as `closed`.
            grace_period_ends = max(grace_period_ends, found["state"].get("closed", 0))
            entries += _permits_and_runs(record, found, now)
            try:
                entries += list(_tickets(store, record, found["state"], now))
            except BadKey:
                unreadable.append(keys.line(record))
    unreadable = [store.settings.prefix + name for name in unreadable]
    pauses = [entry for entry in entries if entry.state == "paused"]
    entries = [entry for entry in entries if entry.state != "paused"]
    return Snapshot(entries, max(grace_period_ends - now, 0) / 1000, unreadable, pauses)


def look_at_job(
    store: Store, job: PermitSpec | None, named: Sequence[PermitSpec], task: str = ""
) -> tuple[Snapshot, set[str]]:
    """Reads a job with its variants, the ``named`` locks, and the pause of ``task`` if that is
    given. Also returns which of the records are the job's: its own, and those of its variants."""
    own = []
    if job:
        own.append(keys.record_of(job))
        if _is_readable(store, index := keys.variants(own[0])):
            own += _names(store, store.pool.command("ZRANGE", store.server.key(index), 0, PAGE))
    others = [*map(keys.record_of, named), *([keys.whole_task(task)] if task else ())]
    return look(store, own + others), set(own)


def look_at_all(store: Store, wanted: Callable[[str], bool] = keys.is_record) -> Snapshot:
    """Reads every record under the prefix, or those that are ``wanted``, with a scan."""
    seen, entries, grace, unreadable = set[str](), list[Entry](), 0.0, list[str]()
    pauses = list[Entry]()
    for names in _scan(store):  # SCAN may name a key twice.
        if records := [name for name in names if wanted(name) and name not in seen]:
            seen.update(records)
            page = look(store, list(dict.fromkeys(records)))
            entries += page.entries
            unreadable += page.unreadable
            pauses += page.pauses
            grace = max(grace, page.grace)
    return Snapshot(entries, grace or look(store, ()).grace, unreadable, pauses)


def _permits_and_runs(record: str, found: dict[str, Any], now: int) -> Iterator[Entry]:
    """The entries for all that read_records.lua has found in one record, which is all but its line.

    The fields have their stored names, which _format.lua explains.
    """
    spec = keys.spec_of(record)

    def entry_of(state: State, stored: dict[str, Any], **more: Any) -> Entry:
        return Entry(
            state,
            spec.lock,
            task=stored.get("task") or spec.task,
            task_id=stored.get("id") or None,
            age=(now - stored["since"]) / 1000 if "since" in stored else None,
            last_heartbeat=(now - stored["beat"]) / 1000 if "beat" in stored else None,
            lease_left=(stored["ends"] - now) / 1000,
            overdue=stored.get("doubt", now + 1) <= now,  # It is trusted until `doubt`.
            merged=stored.get("merged", 0),
            limit=stored.get("limit"),
            _record=record,
            **more,
        )

    for token, permit in dict(found["permits"]).items():
        if permit["ends"] <= now:
            continue
        if not permit["limit"]:  # Only a pause has the limit 0.
            is_endless = permit["ends"] - permit["since"] >= ms(LONGEST)
            entry = entry_of("paused", permit)
            yield replace(entry, lease_left=None) if is_endless else entry
        elif "fence" in permit:
            yield entry_of(
                "running",
                permit,
                worker=permit["worker"],
                pid=permit["pid"],
                run=permit.get("run"),
                _token=token,
                workflow="workflow" in permit,
                _is_cancelled="cancelled" in permit,
            )
        else:
            yield entry_of("reserved", permit, **_worker_and_pid(permit["waiter"]), _token=token)
    for run in found["runs"]:
        stored, more = run["fields"], {"run": run["state"]}
        if "due" in stored:  # It is a claim. Its route is known once it is confirmed and has an id.
            more |= {"due_in": max(stored["due"] - now, 0) / 1000, "_gen": run["name"]}
            more["_route"] = stored.get("route", "" if "id" in stored else None)
        more |= {"worker": stored.get("worker"), "_token": stored.get("call", "")}
        yield entry_of(_SHOWN_AS[run["state"]], stored, **more)
    # Where calls do not join a finished run, min_interval is kept in the job's rate state (`pace`).
    # Users see it in the same way: as a finished run that lasts until the next may start.
    if spec.task and (left := _time_to_next_start(found["state"], now)):
        last_run = {"id": found["state"]["pace"].get("id"), "ends": now + ms(left)}
        yield entry_of("finished", last_run)


def _time_to_next_start(state: dict[str, Any], now: int) -> float:
    """Seconds until the record's rate state (``pace``) allows a start; 0 if it does now.

    That is the time when the next is due (``start``), less the burst time (``lead``).
    """
    rate = state.get("pace")
    return max((int(rate["start"]) - int(rate["lead"])) / 1e6 - now / 1000, 0) if rate else 0


def _wait_cause(
    record: str, state: dict[str, Any], now: int, limit: int, place: int
) -> dict[str, Any]:
    """``cause`` and ``due_in`` for the entry of a ticket with this limit and this place in line.
    It is empty if the ticket just waits for other holders."""
    taken = {int(each): permits for each, permits in dict(state.get("taken") or {}).items()}
    if 0 in taken:  # `taken` counts the permits by their limits, and a pause has the limit 0.
        return {"cause": "pause"}
    left, is_job = _time_to_next_start(state, now), keys.spec_of(record).task
    is_full = sum(taken.values()) >= min([limit, *taken])
    if not state.get("pace") or (is_job and not left) or is_full:
        return {}
    # Each ticket ahead of this one adds one interval (`gap`) of the record's rate state (`pace`).
    due_in = left + (place - 1) * int(state["pace"]["gap"]) / 1e6
    return {"cause": "min_interval" if is_job else "rate", "due_in": due_in}


def _tickets(store: Store, record: str, state: dict[str, Any], now: int) -> Iterator[Entry]:
    """The entries for a record's line, in its order. A live waiter's ticket is "waiting", and a
    placeholder is "queued". The line is read only if it has a waiter or placeholders
    (``expected``)."""
    alive = {name for name, ends in dict(state.get("waiters") or {}).items() if ends > now}
    if not (alive or state.get("expected")):
        return
    entry, places = partial(Entry, lock=keys.spec_of(record).lock, _record=record), count(1)
    for token, limit, waiter, task, task_id, *_ in _read_line(store, record):
        who = {"task": task or None, "task_id": task_id or None, "_token": token}
        if waiter in alive:
            who |= _wait_cause(record, state, now, limit, place := next(places))
            yield entry("waiting", **who, **_worker_and_pid(waiter), place=place, limit=limit)
        elif token.startswith("~"):  # It is a placeholder: see _placeholders.lua.
            yield entry("queued", **who)


def _worker_and_pid(waiter: str) -> dict[str, Any]:
    """An entry's ``worker`` and ``pid``, from a name that ``waiter_name`` has made."""
    found = re.fullmatch(r"(.*)/(\d{1,10})/[^/]*", waiter, re.DOTALL | re.ASCII)
    return {"worker": found[1], "pid": int(found[2])} if found else {"worker": waiter}


def _read_line(store: Store, record: str) -> list[Any]:
    """The members of a record's line, from the front. Raises ``BadKey`` if it is damaged."""
    name, numbers = keys.line(record), dict[bytes, float]()
    if not _is_readable(store, name):
        raise BadKey(name)
    for page in _pages(store, ("ZSCAN", store.server.key(name))):
        numbers.update(zip(page[::2], map(float, page[1::2]), strict=True))
    try:
        return [decode(ticket) for ticket in sorted(numbers, key=lambda t: (numbers[t], t))]
    except ValueError:
        raise BadKey(name) from None


def _is_readable(store: Store, name: str) -> bool:
    """Whether the key is absent or in the stored format."""
    return not store.run("check", [name], {"kinds": [keys.kind_of(name)]})["bad"]


def _names(store: Store, found: Sequence[bytes]) -> Iterator[str]:
    """The names of these keys, as text and without the prefix."""
    for key in found:
        with suppress(UnicodeDecodeError):  # Every key that this library writes can be decoded.
            yield key.decode("utf-8", "surrogatepass").removeprefix(store.settings.prefix)


def _pages(store: Store, command: Sequence[bytes | str], *options: bytes) -> Iterator[list[bytes]]:
    """Runs SCAN or ZSCAN to its end, and yields the page of each reply."""
    cursor = None
    while cursor != 0:
        found, page = store.pool.command(*command, cursor or 0, *options, "COUNT", PAGE)
        cursor = int(found)
        yield page


def _scan(store: Store) -> Iterator[list[str]]:
    """The names of all keys under the prefix but the epoch's, a page at a time."""
    prefix = store.server.key("")
    for page in _pages(
        store, ("SCAN",), b"MATCH", re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    ):
        yield [name for name in _names(store, page) if name != keys.EPOCH]


def free(store: Store, held: Sequence[Entry], *, force: bool = False) -> Freed:
    """Withdraws one claim, or frees one holder's permits. ``held`` are their entries.

    Returns "released"; "gone", if it is no longer there; or "refused", if the holder has missed no
    heartbeat and ``force`` is not set.
    """
    first = held[0]
    fields: dict[str, Any] = {"token": first._token, "force": force}
    if first._gen:
        fields = {"run_name": first._gen, "call": first._token, "ttl": ms(store.settings.ttl)}
    names = keys.with_lines(entry._record for entry in held)
    outcome: Freed = store.run("free", names, fields | {"count": len(held)})["kind"]
    return outcome


def end_interval(store: Store, entry: Entry) -> bool:
    """Ends the ``min_interval`` of that entry's job. False if none was left."""
    return bool(store.run("end_interval", keys.with_lines([entry._record]), {})["ended"])


def pause(store: Store, record: str, seconds: float | None) -> bool:
    """Pauses a lock or a task, without an end if ``seconds`` is None. Returns False if it is
    paused for longer already, and then leaves that pause as it is."""
    lasts = ms(LONGEST if seconds is None else seconds)
    return not store.run("pause", keys.with_lines([record]), {"lasts": lasts})["kept"]


def pause_of(store: Store, record: str) -> Entry | None:
    """The pause of a lock or a task, if it has one. This does not read the record's line, which
    can be very long during a pause."""
    reply = store.run("read_records", [record], {})
    (found,) = reply["records"]
    entries = _permits_and_runs(record, found, reply["now"]) if found else ()
    return next((entry for entry in entries if entry.state == "paused"), None)


def resume(store: Store, record: str) -> bool:
    """Ends the pause of a lock or a task. Returns False if it was not paused."""
    return bool(store.run("pause", keys.with_lines([record]), {})["was_paused"])


def sweep(store: Store, *, dry_run: bool = False) -> Iterator[list[tuple[str, Fate]]]:
    """Runs sweep.lua on one page of keys at each iteration, and yields what became of each key."""
    for names in _scan(store):
        pairs = [each for name in names for each in (name, keys.owner_of(name))]
        fields = {"dry_run": dry_run, "kinds": [keys.kind_of(name) for name in names]}
        fates = store.run("sweep", pairs, fields) if names else ()
        yield list(zip(names, fates, strict=True))


def claim_sweep(store: Store, every: float) -> tuple[bool, float]:
    """Whether the sweep is this caller's to run, and the seconds until the next is due."""
    reply = store.run("claim_sweep", (), {"token": random_name(), "period": ms(every)})
    return reply["is_chosen"], reply["left"] / 1000


def round_trip(store: Store) -> float:
    """The seconds that one PING takes."""
    started = monotonic()
    store.pool.command("PING")
    return monotonic() - started
