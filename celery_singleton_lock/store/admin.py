"""The store as an operator sees it: look, free by hand, sweep. All of it goes in small steps."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Literal, NamedTuple

from ..merging.envelope import random_name
from .arguments import ms, with_lines
from .store import Store

#: About how many keys, of any owner, one step of a scan covers.
PAGE = 1000

State = Literal["running", "waiting", "reserved", "retrying", "queued", "finished"]
Fate = Literal["deleted", "repaired", "kept", "foreign"]


@dataclass
class Entry:
    """A lease, reservation, ticket, claim or recent run. Times are seconds from the look."""

    #: ``"reserved"`` has a seat but has not started; ``"finished"`` is within ``min_interval``.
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
    #: Until it lapses, if nothing renews it.
    lease_left: float | None = None
    #: Whether a holder has missed a heartbeat, or a queued message is a lease past due.
    overdue: bool = False
    merged: int = 0
    due_in: float | None = None
    #: Its place in line, from 1.
    place: int | None = None
    limit: int | None = None
    _record: str = field(default="", repr=False)
    _token: str = field(default="", repr=False)
    _gen: str | None = field(default=None, repr=False)


class Snapshot(NamedTuple):
    entries: list[Entry]
    #: For how long no lock may be granted, because Redis has forgotten.
    grace: float


def look(store: Store, records: Sequence[str]) -> Snapshot:
    reply = store.run("look", records, {})
    now, entries = reply["now"], list[Entry]()
    closed = reply["forgot"] + store.settings.ttl * 1000
    for record, pairs in zip(records, reply["records"], strict=True):
        fields = dict(zip(pairs[::2], pairs[1::2], strict=True)) if pairs else {}
        if state := json.loads(fields.pop("state", "{}")):
            closed = max(closed, state.get("closed", 0))
            entries += _entries(store, record, state, fields, now)
    return Snapshot(entries, max(closed - now, 0) / 1000)


def look_at_all(store: Store) -> Snapshot:
    seen, entries, grace = set[str](), list[Entry](), 0.0
    for names in _scan(store):  # SCAN may name a key twice.
        if records := [n for n in names if n.startswith(("job:", "lock:")) and n not in seen]:
            seen.update(records)
            page = look(store, list(dict.fromkeys(records)))
            entries += page.entries
            grace = max(grace, page.grace)
    return Snapshot(entries, grace or look(store, ()).grace)


def _entries(
    store: Store, record: str, state: dict[str, Any], seats: dict[str, str], now: int
) -> Iterator[Entry]:
    kind, _, name = record.partition(":")
    lock, task = (name, None) if kind == "lock" else (None, name.rpartition(":")[0])
    entry = partial(Entry, lock=lock, _record=record)

    def read(what: State, stored: dict[str, Any], **more: Any) -> Entry:
        return entry(
            what,
            task=stored.get("task") or task,
            task_id=stored.get("id") or None,
            age=(now - stored["since"]) / 1000 if "since" in stored else None,
            last_heartbeat=(now - stored["beat"]) / 1000 if "beat" in stored else None,
            lease_left=(stored["ends"] - now) / 1000,
            overdue=stored.get("doubt", now + 1) <= now,
            merged=stored.get("merged", 0),
            limit=stored.get("limit"),
            **more,
        )

    for token, text in seats.items():
        if (seat := json.loads(text))["ends"] <= now:
            continue
        if "fence" in seat:
            yield read("running", seat, worker=seat["worker"], pid=seat["pid"], _token=token)
        else:
            yield read("reserved", seat, **_process(seat["waiter"]), _token=token)
    for gen, claim in (state.get("claims") or {}).items():
        if claim["ends"] > now:
            what: State = "retrying" if claim["kind"] == "retry" else "queued"
            due_in = max(claim["due"] - now, 0) / 1000
            yield read(what, claim, due_in=due_in, _token=claim["call"], _gen=gen)
    if (recent := state.get("recent")) and recent["ends"] > now:
        yield read("finished", recent)
    if alive := {name for name, ends in (state.get("waiters") or {}).items() if ends > now}:
        tickets = (ticket for ticket in _line(store, record) if ticket[2] in alive)
        for place, (token, limit, waiter, name, task_id) in enumerate(tickets, 1):
            who = {"task": name or None, "task_id": task_id or None, **_process(waiter)}
            yield entry("waiting", **who, place=place, limit=limit, _token=token)


def _process(waiter: str) -> dict[str, Any]:
    worker, pid, _ = waiter.rsplit("/", 2)
    return {"worker": worker, "pid": int(pid)}


def _line(store: Store, record: str) -> list[Any]:
    numbers: dict[bytes, float] = {}
    for page in _pages(store, ("ZSCAN", store.server.key(f"line:{record}"))):
        numbers.update(zip(page[::2], map(float, page[1::2]), strict=True))
    return [json.loads(ticket) for ticket in sorted(numbers, key=numbers.__getitem__)]


def _pages(store: Store, command: Sequence[bytes | str], *options: bytes) -> Iterator[list[bytes]]:
    cursor = None
    while cursor != 0:
        found, page = store.link.command(*command, cursor or 0, *options, "COUNT", PAGE)
        cursor = int(found)
        yield page


def _scan(store: Store) -> Iterator[list[str]]:
    """The names of the keys under the prefix, a page at a time."""
    prefix = store.server.key("")
    for page in _pages(
        store, ("SCAN",), b"MATCH", re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    ):
        names = []
        for key in page:
            with suppress(UnicodeDecodeError):  # No key of ours.
                names.append(key[len(prefix) :].decode("utf-8", "surrogatepass"))
        yield [name for name in names if name != "epoch"]


def free(store: Store, held: Sequence[Entry], *, force: bool = False) -> str:
    """Frees one claim, or the seats of one holder: ``"released"``, ``"refused"`` or ``"gone"``."""
    first = held[0]
    fields: dict[str, Any] = {"token": first._token, "force": force}
    if first._gen:
        fields = {"gen": first._gen, "call": first._token, "ttl": ms(store.settings.ttl)}
    return str(store.run("free", with_lines(entry._record for entry in held), fields)["kind"])


def sweep(store: Store, *, dry_run: bool = False) -> Iterator[list[tuple[str, Fate]]]:
    """Sweeps a page for each step, and says what became of its keys."""
    for names in _scan(store):
        pairs = [each for name in names for each in (name, name.removeprefix("line:"))]
        fates = store.run("sweep", pairs, {"dry_run": dry_run}) if names else ()
        yield list(zip(names, fates, strict=True))


def take_turn(store: Store, every: float) -> tuple[bool, float]:
    """Whether the sweep is this caller's to run, and the seconds until the next is due."""
    reply = store.run("turn", (), {"token": random_name(), "every": ms(every)})
    return reply["mine"], reply["left"] / 1000


def round_trip(store: Store) -> float:
    started = monotonic()
    store.link.command("PING")
    return monotonic() - started
