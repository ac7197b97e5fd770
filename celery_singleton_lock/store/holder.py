"""Whoever takes locks: a delivered message, a direct call, or a ``hold()`` block."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ..config.locks import PermitSpec, Rate
from ..config.settings import Settings
from . import keys
from .encoding import members, ms, quote

#: A holder counts as having missed a heartbeat once this many heartbeat intervals have passed since
#: its last. From then on no call joins its run, and an operator can free its locks without force.
_OVERDUE_AFTER_INTERVALS = 1.5
#: At ``max_hold`` a body is told to stop. Its locks last for this many seconds more, or for half a
#: lease if that is less, so that it can stop before the next holder starts.
_TIME_TO_STOP = 1.0
#: For each named lock that it takes, a step of a spanned workflow first takes an extra lock, at
#: which the steps wait for each other. That is stored like a job, with this for the task's name.
WORKFLOW_STEPS = "workflow steps"

_limit_of, _rate_of = attrgetter("limit"), attrgetter("rate")


def random_name() -> str:
    """A new token, or a new name for a message."""
    return os.urandom(12).hex()


def waiter_name(worker: str | None = None) -> str:
    """A new name for a waiter in this process. Operators' views read the worker and the pid from
    it. The random part keeps it apart from earlier waiters that had the same two."""
    return f"{worker or socket.gethostname()}/{os.getpid()}/{random_name()[:8]}"


@dataclass(slots=True)
class Holder:
    """Who asks for locks, and which. It is a holder from its first request, also while it waits."""

    #: The random name under which its permits and tickets are stored. Each delivery has its own.
    #: A task id would not do, because retries and copies share that.
    token: str
    #: The locks that it takes, in the order in which it waits for them: its job first, if it has
    #: one, and then the named locks from the smallest limit up.
    permit_specs: Sequence[PermitSpec]
    #: The length of its lease, in seconds.
    ttl: float
    task: str | None = None
    task_id: str | None = None
    max_hold: float | None = None
    worker: str | None = None
    #: The name of the process that keeps its tickets alive and is woken for it, if there is one.
    waiter: str | None = None
    #: Its ticket number, once it has one. It sends that with each request, and so keeps its turn.
    ticket: str | None = None
    #: If it is a step of a workflow, the tokens of the jobs that span that workflow. Their permits
    #: do not count against it, or it would wait for a job that is waiting for it.
    spanning_tokens: Sequence[str] = ()
    #: The key of each lock's record, without the prefix.
    records: list[str] = field(init=False)
    _encoded: str = field(init=False, default="", repr=False)

    def __post_init__(self) -> None:
        self.records = list(map(keys.record_of, self.permit_specs))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as small as it can, without the two fields that are made from the rest."""
        return Holder, (
            self.token, self.permit_specs, self.ttl, self.task, self.task_id, self.max_hold,
            self.worker, self.waiter, self.ticket, self.spanning_tokens,
        )  # fmt: skip

    def keys(self, first: int = 0) -> list[str]:
        """The keys of each lock's record and line, from the position ``first`` on. If it has a
        task, the record and the line of that task's pause follow."""
        names = keys.with_lines(self.records[first:]) if first < len(self.records) else []
        return [*names, *_pause_keys(self.task)] if self.task else names

    def encoded(self, settings: Settings) -> str:
        """The scripts' ``holder``, as JSON. It is built once. The waiter and the ticket number can
        change, so they are sent in the lock request instead."""
        if self._encoded:
            return self._encoded
        text = _common_members(
            limits=tuple(map(_limit_of, self.permit_specs)),
            ttl=self.ttl,
            heartbeat_interval=settings.heartbeat_interval(self.ttl),
            restores_within=self.restores_within(settings),
            max_hold=self.max_hold,
            task=self.task,
            worker=self.worker or socket.gethostname(),
            pid=os.getpid(),
        )
        if self.task_id:
            text += f',"id":{quote(self.task_id)}'
        if self.has_rates():  # For each lock, its rates or else False.
            rates = [list(map(_encoded_rate, spec.rates)) or False for spec in self.permit_specs]
            text += "," + members({"rates": rates})
        if tokens := self.spanning_tokens:
            # For each lock, whether it is one of the extra locks that only the steps take.
            steps_only = [spec.task == WORKFLOW_STEPS for spec in self.permit_specs]
            text += "," + members({"spanning_tokens": tokens, "steps_only": steps_only})
        self._encoded = f'{{"token":{quote(self.token)},{text}}}'
        return self._encoded

    def has_rates(self) -> bool:
        """Whether it names a rate for any of its locks."""
        return any(map(_rate_of, self.permit_specs))

    def restores_within(self, settings: Settings) -> float:
        """For how many seconds it may restore its locks, after Redis has lost them.

        That must be no longer than any other holder's grace period. Only its own task takes its
        job, so there its own lease will do. A named lock can be any task's, and all that those
        have in common is that they wait for at least the app's lease.
        """
        return settings.ttl if self.permit_specs[-1].lock else self.ttl


@lru_cache(maxsize=1024)
def _pause_keys(task: str) -> Sequence[str]:
    return keys.with_lines([keys.whole_task(task)])


@lru_cache(maxsize=1024)
def _common_members(
    *,
    limits: tuple[int, ...],
    ttl: float,
    heartbeat_interval: float,
    restores_within: float,
    max_hold: float | None,
    task: str | None,
    worker: str,
    pid: int,
) -> str:
    """The part of the scripts' ``holder`` that is the same for a task's jobs in one process."""
    fields = {
        "limits": limits,
        "ttl": ms(ttl),
        # How long after one heartbeat it will have missed the next.
        "overdue_after": ms(_OVERDUE_AFTER_INTERVALS * heartbeat_interval),
        # How long it waits after Redis has lost its keys, so that others can restore locks.
        "grace_period": ms(max(ttl, restores_within)),
        "worker": worker,
        "pid": pid,
    }
    if max_hold:
        fields["max_hold"] = ms(max_hold + min(_TIME_TO_STOP, ttl / 2))
    if task:
        fields["task"] = task
    return members(fields)


def _encoded_rate(rate: Rate) -> dict[str, str]:
    """A rate as _rates.lua takes and stores it, in microseconds: the interval between two starts
    (``gap``), the burst time (``lead``), and the lateness that is forgiven (``slack``)."""
    gap = math.ceil(rate.interval * 1e6)
    return {
        "gap": str(gap),
        "lead": str((rate.burst - 1) * gap),
        "slack": str(int(rate.forgiven_lateness * 1e6)),
    }


class Restorable(NamedTuple):
    """What a holder sends with each heartbeat, to get its permits back if Redis has lost them."""

    #: The start time of the epoch in which its lease was granted or last renewed.
    epoch: str
    fence: int
    #: Seconds since its grant, so that a restored permit still ends at ``max_hold``.
    age: float
    #: For a message, the fields that make its job's permit a run. They have their stored names,
    #: which _format.lua explains.
    run: dict[str, Any] | None = None
