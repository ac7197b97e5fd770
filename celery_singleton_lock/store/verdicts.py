"""What the scripts answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Cause = Literal[
    "closing", "backoff", "copy", "order", "rate", "paused", "fresh", "forgot", "outage", "bad key"
]


@dataclass(slots=True)
class Send:
    """The call must send a message, of this run."""

    gen: str
    #: When it is due, on the server's clock.
    due: int
    rank: str | None = None
    #: By how many milliseconds ``max_wait`` has cut its countdown.
    sooner: int = 0
    #: The task id of that run, if it spans a workflow. That may have ended unseen.
    workflow: str | None = None


@dataclass(slots=True)
class Joined:
    """The call is merged into the run with this task id."""

    id: str
    gen: str | None = None
    finished: bool = False
    #: As for ``Send``.
    workflow: str | None = None
    trace: str | None = None


@dataclass(slots=True)
class Granted:
    fence: str
    epoch: str
    #: Its number in line, if it had one. That is also when it drew it, in microseconds.
    ticket: str | None = None
    #: The worker that died while it ran this message.
    dead_worker: str | None = None


@dataclass(slots=True)
class Reserved:
    """Its permits are kept for it, and it may ask for them as soon as it can start."""

    ticket: str | None = None


@dataclass(slots=True)
class Wait:
    #: Which of its locks is closed, counted from 1; 0 if none is.
    lock: int = 0
    ticket: str | None = None
    #: Whether it keeps permits at the locks before that one.
    keeps: bool = False
    #: Whether a ticket that keeps that lock may be waiting for one of those. The wake-up that
    #: settles this can be lost, so it should ask again now and then.
    crossed: bool = False
    #: Why it waits, if not simply for a holder:
    #: "closing": the holder has only to store its result; "backoff": its run waits for a retry;
    #: "copy": another delivery of the same message is running;
    #: "order": an earlier call of its job, which it cannot merge with or replace, is to run first;
    #: "rate": it is too soon after the last start; "paused": that lock is, or else its task;
    #: "fresh", "forgot": Redis grants nothing yet; "outage", "bad key": Redis cannot say.
    cause: Cause | None = None
    #: For how many milliseconds, if that is known. No wake-up comes when they are over.
    lasts: int = 0

    @property
    def is_for_redis(self) -> bool:
        return self.cause in ("fresh", "forgot", "outage", "bad key")


@dataclass(slots=True)
class Follow:
    """The message takes the outcome of the run with this task id."""

    id: str
    #: Otherwise that run has succeeded, and nothing needs its value.
    must_read: bool = False
    trace: str | None = None


@dataclass(slots=True)
class Copy:
    """The message was delivered before, and is over."""


@dataclass(slots=True)
class Replaced:
    """A newer call has taken its place."""


@dataclass(slots=True)
class Lost:
    """Its worker died while it ran, and it is not to run again."""

    worker: str
    tries: int


@dataclass(slots=True)
class TicketRenewal:
    """A waiter's, by record."""

    epoch: str
    #: Each of its reserved permits: the token, the record, and whether it is only kept.
    reserved: list[tuple[str, str, bool]]
    #: Where none of its tickets counts.
    absent: set[str]


Verdict = Granted | Reserved | Wait | Joined | Follow | Copy | Replaced | Lost

_BY_KIND = {
    kind.__name__.lower(): kind
    for kind in (Send, Joined, Granted, Reserved, Wait, Follow, Copy, Replaced, Lost)
}


def verdict_of(reply: dict[str, Any]) -> Any:
    return _BY_KIND[reply.pop("kind")](**reply)
