"""The store as an operator sees it: look, free by hand, sweep. All of it goes in small steps."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, Literal, NamedTuple

from ..config.locks import Need
from ..config.values import LONGEST
from . import keys
from .encoding import decode, ms
from .holder import random_name
from .server import BadKey
from .store import Store

#: About how many keys, of any owner, one step of a scan covers.
PAGE = 1000

State = Literal[
    "running", "reserved", "waiting", "retrying", "queued", "lost", "finished", "paused"
]
#: The states of _runs.lua.
RunState = Literal["unsure", "queued", "backoff", "running", "spanning", "closing", "done", "lost"]
Fate = Literal["deleted", "repaired", "kept", "foreign"]

_SHOWN_AS: dict[RunState, State] = {
    "unsure": "queued",
    "queued": "queued",
    "backoff": "retrying",
    "done": "finished",
    "lost": "lost",
}


@dataclass
class Entry:
    """A lease, reservation, ticket, claim, recent run or pause. Times are seconds from the look."""

    #: ``"reserved"`` has a permit but has not started; ``"finished"`` is within ``min_interval``.
    state: State
    #: The lock that it holds or waits for; none if that is its job's own.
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
    #: What its call chose of the way there; None if that is not known.
    _route: str | None = field(default=None, repr=False)
    _record: str = field(default="", repr=False)
    _token: str = field(default="", repr=False)
    _gen: str | None = field(default=None, repr=False)


class Snapshot(NamedTuple):
    entries: list[Entry]
    #: For how long no lock may be granted, because Redis has forgotten.
    grace: float
    #: The keys that are not in the stored format.
    unreadable: Sequence[str] = ()
    pauses: Sequence[Entry] = ()


def look(store: Store, records: Sequence[str]) -> Snapshot:
    reply = store.run("read_records", records, {})
    now, entries, unreadable = reply["now"], list[Entry](), []
    closed = reply["forgot"] + store.settings.ttl * 1000
    for record, found in zip(records, reply["records"], strict=True):
        if found is False:
            unreadable.append(record)
        elif found:
            closed = max(closed, found["state"].get("closed", 0))
            entries += _permits_and_runs(record, found, now)
            try:
                entries += list(_tickets(store, record, found["state"], now))
            except BadKey:
                unreadable.append(keys.line(record))
    unreadable = [store.settings.prefix + name for name in unreadable]
    pauses = [entry for entry in entries if entry.state == "paused"]
    entries = [entry for entry in entries if entry.state != "paused"]
    return Snapshot(entries, max(closed - now, 0) / 1000, unreadable, pauses)


def look_at_job(
    store: Store, job: Need | None, named: Sequence[Need], task: str = ""
) -> tuple[Snapshot, set[str]]:
    """Also gives the records that are the job's: its own, and those of its variants. With ``task``,
    it sees that task's pause."""
    own = []
    if job:
        own.append(keys.record_of(job))
        if _is_readable(store, index := keys.variants(own[0])):
            own += _names(store, store.pool.command("ZRANGE", store.server.key(index), 0, PAGE))
    others = [*map(keys.record_of, named), *([keys.whole_task(task)] if task else ())]
    return look(store, own + others), set(own)


def look_at_all(store: Store) -> Snapshot:
    seen, entries, grace, unreadable = set[str](), list[Entry](), 0.0, list[str]()
    pauses = list[Entry]()
    for names in _scan(store):  # SCAN may name a key twice.
        if records := [name for name in names if keys.is_record(name) and name not in seen]:
            seen.update(records)
            page = look(store, list(dict.fromkeys(records)))
            entries += page.entries
            unreadable += page.unreadable
            pauses += page.pauses
            grace = max(grace, page.grace)
    return Snapshot(entries, grace or look(store, ()).grace, unreadable, pauses)


def _permits_and_runs(record: str, found: dict[str, Any], now: int) -> Iterator[Entry]:
    need = keys.need_of(record)

    def read(what: State, facts: dict[str, Any], **more: Any) -> Entry:
        return Entry(
            what,
            need.lock,
            task=facts.get("task") or need.task,
            task_id=facts.get("id") or None,
            age=(now - facts["since"]) / 1000 if "since" in facts else None,
            last_heartbeat=(now - facts["beat"]) / 1000 if "beat" in facts else None,
            lease_left=(facts["ends"] - now) / 1000,
            overdue=facts.get("doubt", now + 1) <= now,
            merged=facts.get("merged", 0),
            limit=facts.get("limit"),
            _record=record,
            **more,
        )

    for token, permit in dict(found["permits"]).items():
        if permit["ends"] <= now:
            continue
        if not permit["limit"]:
            entry, is_endless = (
                read("paused", permit),
                permit["ends"] - permit["since"] >= ms(LONGEST),
            )
            yield replace(entry, lease_left=None) if is_endless else entry
        elif "fence" in permit:
            where = {"worker": permit["worker"], "pid": permit["pid"]}
            yield read(
                "running",
                permit,
                **where,
                run=permit.get("run"),
                _token=token,
                workflow="workflow" in permit,
            )
        else:
            yield read("reserved", permit, **_process(permit["waiter"]), _token=token)
    for run in found["runs"]:
        facts, more = run["facts"], {"run": run["state"]}
        if "due" in facts:
            more |= {"due_in": max(facts["due"] - now, 0) / 1000, "_gen": run["gen"]}
            more["_route"] = facts.get("route", "" if "id" in facts else None)
        more |= {"worker": facts.get("worker"), "_token": facts.get("call", "")}
        yield read(_SHOWN_AS[run["state"]], facts, **more)
    if need.task and (left := _paced_for(found["state"], now)):
        yield read("finished", {"id": found["state"]["pace"].get("id"), "ends": now + ms(left)})


def _paced_for(state: dict[str, Any], now: int) -> float:
    """Seconds until the record's pace allows the next start."""
    pace = state.get("pace")
    return max((int(pace["start"]) - int(pace["lead"])) / 1e6 - now / 1000, 0) if pace else 0


def _hindrance(
    record: str, state: dict[str, Any], now: int, limit: int, place: int
) -> dict[str, Any]:
    """What holds up a ticket, if that is no holder."""
    taken = {int(each): permits for each, permits in dict(state.get("taken") or {}).items()}
    if 0 in taken:
        return {"cause": "pause"}
    left, is_job = _paced_for(state, now), keys.need_of(record).task
    if (
        not state.get("pace")
        or (is_job and not left)
        or sum(taken.values()) >= min([limit, *taken])
    ):
        return {}
    due_in = left + (place - 1) * int(state["pace"]["gap"]) / 1e6
    return {"cause": "min_interval" if is_job else "rate", "due_in": due_in}


def _tickets(store: Store, record: str, state: dict[str, Any], now: int) -> Iterator[Entry]:
    alive = {name for name, ends in dict(state.get("waiters") or {}).items() if ends > now}
    if not (alive or state.get("expected")):
        return
    entry, places = partial(Entry, lock=keys.need_of(record).lock, _record=record), count(1)
    for token, limit, waiter, task, task_id, *_ in _line(store, record):
        who = {"task": task or None, "task_id": task_id or None, "_token": token}
        if waiter in alive:
            who |= _hindrance(record, state, now, limit, place := next(places))
            yield entry("waiting", **who, **_process(waiter), place=place, limit=limit)
        elif token.startswith("~"):  # A placeholder: see _lines.lua.
            yield entry("queued", **who)


def _process(waiter: str) -> dict[str, Any]:
    found = re.fullmatch(r"(.*)/(\d{1,10})/[^/]*", waiter, re.DOTALL | re.ASCII)
    return {"worker": found[1], "pid": int(found[2])} if found else {"worker": waiter}


def _line(store: Store, record: str) -> list[Any]:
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
    return not store.run("check", [name], {"kinds": [keys.kind_of(name)]})["bad"]


def _names(store: Store, found: Sequence[bytes]) -> Iterator[str]:
    for key in found:
        with suppress(UnicodeDecodeError):  # No key of ours.
            yield key.decode("utf-8", "surrogatepass").removeprefix(store.settings.prefix)


def _pages(store: Store, command: Sequence[bytes | str], *options: bytes) -> Iterator[list[bytes]]:
    cursor = None
    while cursor != 0:
        found, page = store.pool.command(*command, cursor or 0, *options, "COUNT", PAGE)
        cursor = int(found)
        yield page


def _scan(store: Store) -> Iterator[list[str]]:
    """The names of the keys under the prefix, a page at a time."""
    prefix = store.server.key("")
    for page in _pages(
        store, ("SCAN",), b"MATCH", re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    ):
        yield [name for name in _names(store, page) if name != keys.EPOCH]


def free(store: Store, held: Sequence[Entry], *, force: bool = False) -> str:
    """Frees one claim, or one holder's permits: ``"released"``, ``"refused"`` or ``"gone"``."""
    first = held[0]
    fields: dict[str, Any] = {"token": first._token, "force": force}
    if first._gen:
        fields = {"gen": first._gen, "call": first._token, "ttl": ms(store.settings.ttl)}
    names = keys.with_lines(entry._record for entry in held)
    return str(store.run("free", names, fields | {"count": len(held)})["kind"])


def end_interval(store: Store, entry: Entry) -> bool:
    """Ends the ``min_interval`` of that entry's job. False if none was left."""
    return bool(store.run("end_interval", keys.with_lines([entry._record]), {})["ended"])


def pause(store: Store, record: str, seconds: float | None) -> bool:
    """False if it is already paused for longer. That pause is kept."""
    reply = store.run("pause", keys.with_lines([record]), {"lasts": ms(seconds or LONGEST)})
    return not reply["kept"]


def resume(store: Store, record: str) -> bool:
    """False if it was not paused."""
    return bool(store.run("pause", keys.with_lines([record]), {})["was_paused"])


def sweep(store: Store, *, dry_run: bool = False) -> Iterator[list[tuple[str, Fate]]]:
    """Sweeps a page for each step, and says what became of its keys."""
    for names in _scan(store):
        pairs = [each for name in names for each in (name, keys.owner_of(name))]
        fields = {"dry_run": dry_run, "kinds": [keys.kind_of(name) for name in names]}
        fates = store.run("sweep", pairs, fields) if names else ()
        yield list(zip(names, fates, strict=True))


def claim_sweep(store: Store, every: float) -> tuple[bool, float]:
    """Whether the sweep is this caller's to run, and the seconds until the next is due."""
    reply = store.run("claim_sweep", (), {"token": random_name(), "every": ms(every)})
    return reply["mine"], reply["left"] / 1000


def round_trip(store: Store) -> float:
    started = monotonic()
    store.pool.command("PING")
    return monotonic() - started
