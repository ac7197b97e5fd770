"""What is asked of the store, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from celery import Task

    from ..config.locks import Need
    from ..merging.envelope import Envelope

#: How a message ended. release.lua says what each means for followers and copies.
Outcome = Literal["success", "failure", "ignored", "retry", "merged", "lost", "waiting"]


@dataclass(slots=True)
class Call:
    """One call of a task, as far as merging goes."""

    envelope: Envelope
    record: str
    policy: str
    ttl: float
    #: Whether it will store a result.
    stored: bool = False
    retry: bool = False
    #: The run that made it, into which it is never merged.
    parent: str | None = None
    #: Whether it must send its own message, because its id or its workflow is fixed.
    pinned: bool = False
    wants_result: bool = False
    route: str = ""
    delay: float = 0
    expires: float | None = None
    #: Whether a marker under its name must be an earlier call's, since its sender reuses ids.
    first_delivery: bool = False
    redelivered: bool = False
    #: Whether it runs even if its generation has, because that result cannot be read.
    alone: bool = False


@dataclass(slots=True)
class Bid:
    """A token's request for seats. If it is for a message, the first seat is the job's."""

    token: str
    needs: Sequence[Need]
    ttl: float
    task: Task | None = None
    task_id: str | None = None
    max_hold: float | None = None
    hostname: str | None = None
    call: Call | None = None
    #: The process in whose name it lines up, and its number in line.
    waiter: str | None = None
    ticket: str | None = None
    #: Whether it comes from a running task; and whether from that or another lock's holder.
    in_task: bool = False
    nested: bool = False


class Verdict(NamedTuple):
    """The answer to a claim or a bid. The scripts' headers say which kinds each gives."""

    kind: Literal["own", "joined", "run", "ready", "wait", "follow", "copy", "replaced", "again"]
    #: The job that it joined or follows, and whether that has ended.
    id: str = ""
    finished: bool = False
    gen: str | None = None
    rank: str | None = None
    due: int = 0
    fence: str = "0"
    epoch: str = ""
    ticket: str | None = None
    #: Which lock it waits for, counted from 1; and whether it keeps seats at those before it.
    lock: int = 0
    keeps: bool = False
    #: Milliseconds after which to ask again, since no wake-up may come.
    delay: int = 0
    #: Whether it waits because Redis has forgotten its locks, or does not answer.
    grace: bool = False
    outage: bool = False
    #: Whether the run in its way is about to release.
    ending: bool = False
    #: The id, merged calls and age of a run that looks hung.
    stuck: Any = None


class Restorable(NamedTuple):
    """What a holder needs to take its seats again, should Redis forget them."""

    epoch: str
    fence: int
    age: float
    sealed: bool


class Lines(NamedTuple):
    """A waiter's standing, by record."""

    epoch: str
    reserved: list[tuple[str, str]]  # token, record
    absent: set[str]
