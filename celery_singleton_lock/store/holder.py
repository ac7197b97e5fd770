"""Whoever takes locks: a delivered message, a direct call, or a ``hold()`` block."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..config.locks import Need, Rate
from ..config.settings import Settings
from . import keys
from .encoding import encode, ms

#: A holder has missed a heartbeat once this many times the usual pause have passed.
_MISSED_AFTER = 1.5
#: After ``max_hold`` the body is told to stop. It gets this many seconds before its locks free.
_TIME_TO_STOP = 1.0
#: What stands for the task of the records at which a workflow's steps wait for each other.
GUESTS = "workflow steps"


def random_name() -> str:
    return os.urandom(12).hex()


def waiter_name(worker: str | None = None) -> str:
    return f"{worker or socket.gethostname()}/{os.getpid()}/{random_name()[:8]}"


@dataclass(slots=True)
class Holder:
    #: Random for each attempt. Retries and copies share a task id, so that cannot own a lock.
    token: str
    #: The narrowest first. A message's first is its job.
    needs: Sequence[Need]
    #: The length of its lease.
    ttl: float
    task: str | None = None
    task_id: str | None = None
    max_hold: float | None = None
    worker: str | None = None
    #: The process in whose name it lines up.
    waiter: str | None = None
    #: Its number in line, once it has one.
    ticket: str | None = None
    #: The tokens of the jobs whose workflow it is a step of. Their permits do not count against it.
    hosts: Sequence[str] = ()
    #: Its needs as the store names them.
    records: list[str] = field(init=False)
    _encoded: str = field(init=False, default="", repr=False)

    def __post_init__(self) -> None:
        self.records = [keys.record_of(need) for need in self.needs]

    def __reduce__(self) -> tuple[Any, ...]:
        """Small, and without what can be made again."""
        return Holder, (
            self.token, self.needs, self.ttl, self.task, self.task_id, self.max_hold,
            self.worker, self.waiter, self.ticket, self.hosts,
        )  # fmt: skip

    def keys(self, first: int = 0) -> list[str]:
        """Record and line of its needs from that one on, and then of its task."""
        task = [keys.whole_task(self.task)] if self.task else []
        return keys.with_lines(self.records[first:] + task)

    def encoded(self, settings: Settings) -> str:
        """The scripts' ``holder``. None of it changes."""
        self._encoded = self._encoded or encode(self._fields(settings))
        return self._encoded

    def _fields(self, settings: Settings) -> dict[str, Any]:
        fields = {
            "token": self.token,
            "limits": [need.limit for need in self.needs],
            "ttl": ms(self.ttl),
            "beat": ms(_MISSED_AFTER * settings.beat_every(self.ttl)),
            # How long it waits after Redis forgets, for any earlier holder to restore its locks.
            "grace": ms(max(self.ttl, self.restores_within(settings))),
            "worker": self.worker or socket.gethostname(),
            "pid": os.getpid(),
        }
        if any(need.rate for need in self.needs):
            fields["rates"] = [list(map(_encoded_rate, need.rates)) or False for need in self.needs]
        if self.max_hold:
            fields["max_hold"] = ms(self.max_hold + min(_TIME_TO_STOP, self.ttl / 2))
        if self.hosts:
            fields["hosts"] = self.hosts
            fields["among_guests"] = [need.task == GUESTS for need in self.needs]
        if self.task:
            fields["task"] = self.task
        if self.task_id:
            fields["id"] = self.task_id
        return fields

    def restores_within(self, settings: Settings) -> float:
        """After Redis forgets, nobody else is granted its locks for this long. A named lock can
        be any task's, so all that is known of its next holder is the app's lease."""
        return settings.ttl if self.needs[-1].lock else self.ttl


def _encoded_rate(rate: Rate) -> dict[str, str]:
    """As _pace.lua defines it."""
    gap = math.ceil(rate.gap * 1e6)
    return {
        "gap": str(gap),
        "lead": str((rate.burst - 1) * gap),
        "slack": str(int(rate.slack * 1e6)),
    }


class Restorable(NamedTuple):
    """What a holder needs to take its permits again, should Redis forget them."""

    #: In which it was last renewed.
    epoch: str
    fence: int
    age: float
    #: What else its first permit says, if that is a run.
    run: dict[str, Any] | None = None
