"""Shows ``celery inspect`` the jobs that wait in line. Celery does not count them as reserved."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from celery.utils.functional import maybe_list
from celery.worker.control import inspect_command

from ...runtime import threads
from ..patches.control import amend_replies
from . import pipeline

if TYPE_CHECKING:
    from .ticket import Ticket

#: A reply lists at most this many waiters, from the front. It is one message, made on the loop.
MOST_LISTED = 1000
_FOR_A_SLOT = "a pool slot"


@inspect_command()  # type: ignore[untyped-decorator]
def singleton_waiting(state: Any, **_: Any) -> list[dict[str, Any]]:
    """How many jobs wait for each lock, and for how long the oldest has."""
    counts, oldest = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
    for ticket, what in _waiters(state):
        key = ticket.task, what
        counts[key] += 1
        if key not in oldest:
            oldest[key] = _waited(ticket)
    return [
        {"task": task, "waits_for": what, "count": count, "oldest": oldest[task, what]}
        for (task, what), count in counts.items()
    ]


@cache
def extend_celerys_commands() -> None:
    for name in ("reserved", "dump_reserved"):
        amend_replies(name, partial(_amended, _reserved))
    amend_replies("query_task", partial(_amended, _query_task))


def _amended(amend: Callable[..., Any], state: Any, reply: Any, arguments: dict[str, Any]) -> Any:
    return threads.log_errors(partial(amend, state, reply, arguments)) or reply


def _reserved(state: Any, reply: list[dict[str, Any]], _: object) -> list[dict[str, Any]]:
    return reply + [_info(state, *waiter) for waiter in _waiters(state)[:MOST_LISTED]]


def _query_task(state: Any, reply: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    ids = {each for each in maybe_list(arguments["ids"]) if reply.get(each, [""])[0] != "active"}
    asked = (waiter for waiter in _waiters(state) if waiter[0].task_id in ids)
    return reply | {each.task_id: ("reserved", _info(state, each, what)) for each, what in asked}


def _waiters(state: Any) -> list[tuple[Ticket, str]]:
    """Each with what it waits for, the oldest first. A copy of a running job is none."""
    step = getattr(state.consumer, "singleton_watcher", None)
    if not (line := step and step.line):
        return []
    called = [each for each in line.starts.waiting() if not pipeline.is_reserved(each.request)]
    in_line = [(each, each.waits_for) for each in line.waiting() if each.waits_for]
    return [(each, _FOR_A_SLOT) for each in sorted(called, key=lambda t: t.order())] + in_line


def _waited(ticket: Ticket) -> float:
    """Its number is the time at which it was drawn, perhaps on another worker."""
    since_drawn = time() - ticket.number / 1e6 if ticket.number < math.inf else 0
    return round(max(since_drawn, monotonic() - ticket.arrived_at), 3)


def _info(state: Any, ticket: Ticket, what: str) -> dict[str, Any]:
    """Celery's fields, and two more. The arguments are unknown once the body is dropped."""
    known = {
        "id": ticket.task_id,
        "name": ticket.task,
        "type": ticket.task,
        "hostname": state.hostname,
        "acknowledged": False,
        "delivery_info": {},
        **dict.fromkeys(("args", "kwargs", "time_start", "worker_pid")),
    }
    info = ticket.request.info() if ticket.request else known
    return {**info, "waits_for": what, "waited": _waited(ticket)}
