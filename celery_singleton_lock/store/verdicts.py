"""The scripts' answers. A verdict's JSON has a ``kind``, which names one of these classes, and
then that class's fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

Cause = Literal[
    "closing", "backoff", "copy", "order", "rate", "paused", "fresh", "forgot", "outage", "bad key"
]


@dataclass(slots=True)
class Send:
    """The caller has to publish a message, which belongs to the run of this name."""

    run_name: str
    #: When the message falls due, in milliseconds on the server's clock.
    due: int
    rank: str | None = None
    #: By how many milliseconds ``max_wait`` has shortened the call's countdown.
    sooner: int = 0
    #: The run's task id, if the run spans a workflow. A workflow's result is stored a moment before
    #: Redis hears of its end, so the caller looks for that result, and claims again if it is there.
    workflow: str | None = None
    #: The time of the call, for ``Message.sent_at``.
    sent_at: str | None = None


@dataclass(slots=True)
class Joined:
    """The call is merged into the run with this task id."""

    id: str
    run_name: str | None = None
    #: Whether the run has ended already, and the call came within its ``min_interval``.
    finished: bool = False
    #: As for ``Send``.
    workflow: str | None = None
    #: The run's tracing span, to which the call's own span links.
    trace: str | None = None


@dataclass(slots=True)
class Granted:
    """The holder holds all its locks, and can start."""

    fence: str
    #: The start time of the epoch in which they were granted.
    epoch: str
    #: Its ticket number, if it had one. That is also about when it drew it, in microseconds.
    ticket: str | None = None
    #: The worker that died while it ran an earlier delivery of this message, if one did.
    dead_worker: str | None = None


@dataclass(slots=True)
class Reserved:
    """All the holder's permits are reserved. It asks for its grant once it has a pool slot."""

    ticket: str | None = None


@dataclass(slots=True)
class Wait:
    """The holder cannot start yet, and has to ask again."""

    #: Which of its locks it waits for, counted from 1. It is 0 if it waits for something else.
    lock: int = 0
    ticket: str | None = None
    #: Whether it keeps reserved permits at the locks before that one, which its waiter must renew.
    keeps: bool = False
    #: Whether another holder keeps a permit of that lock, and may be waiting for one that this
    #: holder keeps. The wake-up that breaks such a deadlock can be lost, so it should ask again
    #: now and then.
    may_deadlock: bool = False
    #: Why it waits, unless that is simply for another holder:
    #:   "closing"  the job's holder has only to store its result and release
    #:   "backoff"  its run is waiting for a retry
    #:   "copy"     another delivery of the same message is running
    #:   "order"    an earlier call of its job, which it cannot merge with or replace, goes first
    #:   "rate"     it is too soon after the last start
    #:   "paused"   an operator has paused that lock, or its task if ``lock`` is 0
    #:   "fresh", "forgot"     Redis is empty or has lost keys, and is in its grace period
    #:   "outage", "bad key"   no script could answer. These two are set in Python
    cause: Cause | None = None
    #: After how many milliseconds it should ask again without a wake-up; 0 if it need not.
    lasts: int = 0

    @property
    def is_for_redis(self) -> bool:
        """Whether it waits for Redis itself, and not for another job, a rate or a pause."""
        return self.cause in ("fresh", "forgot", "outage", "bad key")


@dataclass(slots=True)
class Follow:
    """The message takes the outcome of the run with this task id."""

    id: str
    #: Whether it has to read that outcome from the result backend. If not, either ``error`` is
    #: set, or the run has succeeded and nothing needs its value.
    must_read: bool = False
    trace: str | None = None
    #: The run's exception, if no backend has stored it: see ``merging/shared_errors.py``.
    error: str | None = None


@dataclass(slots=True)
class Copy:
    """An earlier delivery of the message has ended it, so this one is dropped."""


@dataclass(slots=True)
class Replaced:
    """Under "latest" or "restart", a newer call has replaced the message, so it does not run."""


@dataclass(slots=True)
class Cancelled:
    """The message was cancelled, so it does not run, or its body has been stopped."""


@dataclass(slots=True)
class TimedOut:
    """The message has waited for its ``lock_wait``, and fails with ``LockUnavailable``."""

    #: What it was waiting for, as in ``Wait``.
    lock: int = 0
    cause: Cause | None = None


@dataclass(slots=True)
class Lost:
    """The message was cut off on this worker, and fails with ``JobLost`` instead of rerunning."""

    worker: str
    #: How many times it has started.
    tries: int


@dataclass(slots=True)
class TicketRenewal:
    """What a waiter learns from its heartbeat, ``Store.renew_tickets``."""

    #: The epoch's start time. If that has changed, Redis may have lost the waiter's tickets.
    epoch: str
    #: Each permit that is reserved for one of its holders: the token, the record, and whether the
    #: permit is only kept while that holder waits for a later lock. If not, the holder should ask.
    reserved: list[tuple[str, str, bool]]
    #: The records at which it has no valid ticket, or whose keys are damaged.
    absent: set[str]


Verdict = (
    Granted | Reserved | Wait | Joined | Follow | Copy | Replaced | Cancelled | TimedOut | Lost
)

_BY_KIND = {kind.__name__.lower(): kind for kind in (Send, *get_args(Verdict))}


def verdict_of(reply: dict[str, Any]) -> Any:
    """Turns a script's decoded reply into the verdict that its ``kind`` names."""
    return _BY_KIND[reply.pop("kind")](**reply)
