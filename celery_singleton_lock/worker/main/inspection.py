"""Shows ``celery inspect`` the jobs that wait in line. Celery does not count them as reserved."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from time import monotonic, time
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import inspect_command

from ...runtime import threads
from ..patches.control import amend_replies
from ..patches.worker_state import WorkerState
from .waiter import Waiter

#: The reply to ``inspect reserved`` lists at most this many waiters, from the front of the line,
#: because it is a single message, and Celery's loop does nothing else while it is made.
MOST_LISTED = 1000
_FOR_A_SLOT = "a pool slot"


# The docstring is this command's help text in ``celery inspect``. It covers only this worker.
@inspect_command()  # type: ignore[untyped-decorator]
def singleton_waiting(state: Any, **_: Any) -> list[dict[str, Any]]:
    """How many jobs wait for each lock, and for how long the oldest has."""
    counts, oldest = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
    for waiter, what in _waiters(state):
        key = waiter.task, what
        counts[key] += 1
        if key not in oldest:
            oldest[key] = _waited(waiter)
    return [
        {"task": task, "waits_for": what, "count": count, "oldest": oldest[task, what]}
        for (task, what), count in counts.items()
    ]


@cache
def extend_celerys_commands() -> None:
    """Adds waiters to Celery's own replies. Its table of commands is shared by all the workers of
    a process, so this is done only once."""
    for name in ("reserved", "dump_reserved"):
        amend_replies(name, partial(_amended, _reserved))
    amend_replies("query_task", partial(_amended, _query_task))


def _amended(amend: Callable[..., Any], state: Any, reply: Any, arguments: dict[str, Any]) -> Any:
    """The reply with the waiters added, or Celery's own reply if adding them fails."""
    return threads.log_errors(partial(amend, state, reply, arguments)) or reply


def _reserved(state: Any, reply: list[dict[str, Any]], _: object) -> list[dict[str, Any]]:
    """Appends waiters to the reply of ``inspect reserved``, up to ``MOST_LISTED``: first those that
    wait for a pool slot, and then those in line."""
    return reply + [_info(state, *waiter) for waiter in _waiters(state)[:MOST_LISTED]]


def _query_task(state: Any, reply: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Answers "reserved" for each of the asked ids that waits, unless a job of that id is running
    on this worker. ``MOST_LISTED`` does not apply."""
    ids = {each for each in maybe_list(arguments["ids"]) if reply.get(each, [""])[0] != "active"}
    asked = (waiter for waiter in _waiters(state) if waiter[0].task_id in ids)
    return reply | {each.task_id: ("reserved", _info(state, each, what)) for each, what in asked}


def _waiters(state: Any) -> list[tuple[Waiter, str]]:
    """The waiters that Celery does not list as reserved, in line order, each with what it waits
    for. The copy of a running job's message is left out, since that job is listed as active. Those
    whose turn has come are first. The list is empty while there is no connection to the broker."""
    watcher = getattr(state.consumer, "singleton_watcher", None)
    if not (line := watcher and watcher.line):
        return []
    celery = WorkerState(state.consumer)
    ready = [each for each in line.ready.without_slot() if not celery.is_reserved(each.request)]
    in_line = [(each, each.waits_for) for each in line.waiters.waiting_in_order() if each.waits_for]
    return [(each, _FOR_A_SLOT) for each in sorted(ready, key=Waiter.order)] + in_line


def _waited(waiter: Waiter) -> float:
    """For how many seconds it has waited, on earlier workers too. A ticket number is the time at
    which it was drawn, in microseconds."""
    number = waiter.ticket_number
    since_drawn = time() - number / 1e6 if number < math.inf else 0
    return round(max(since_drawn, monotonic() - waiter.arrived_at), 3)


def _info(state: Any, waiter: Waiter, what: str) -> dict[str, Any]:
    """The fields of Celery's ``Request.info()``, with ``waits_for`` and ``waited``. The task's
    arguments are None if the waiter's body has been dropped."""
    known = {
        "id": waiter.task_id,
        "name": waiter.task,
        "type": waiter.task,
        "hostname": state.hostname,
        "acknowledged": False,
        "delivery_info": {},
        **dict.fromkeys(("args", "kwargs", "time_start", "worker_pid")),
    }
    info = waiter.request.info() if waiter.request else known
    return {**info, "waits_for": what, "waited": _waited(waiter)}
