"""Cancelling in Redis. _cancelled.lua says what is stored, and how a worker reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from . import keys
from .encoding import ms, present
from .message import Message
from .store import Store

#: What ``TaskRevokedError`` says of a cancelled call.
REASON = "cancelled"
#: The token of a wake-up which tells a worker that messages were cancelled at a record.
EVERY_TOKEN = "*"
#: Seconds for which a cancelled id is also noted as revoked, so that no call joins its message.
#: That is as long as after a revoke.
_REVOKED_FOR = 10800


class CancelledCall(NamedTuple):
    """One message that a cancel has found."""

    task: str | None
    task_id: str
    #: Where it was. "queued" includes a countdown, a retry's backoff and a run whose worker died.
    was: Literal["queued", "waiting", "running", "spanning"]


def cancel(
    store: Store,
    record: str,
    *,
    task: str | None = None,
    task_id: str | None = None,
    whole_job: bool = False,
    stops_running: bool = False,
) -> list[CancelledCall]:
    """Cancels the messages of one record. cancel.lua explains the options, and may list a message
    twice."""
    names = [keys.REVOKED, record, keys.line(record), keys.order(record)]
    fields = present(task=task, id=task_id, whole_job=whole_job, stops_running=stops_running)
    fields |= {"lease": ms(store.settings.ttl), "revoked_for": ms(_REVOKED_FOR)}
    found, own_task = list[CancelledCall](), keys.spec_of(record).task
    while True:
        reply = store.run("cancel", names, fields)
        found += (CancelledCall(name or own_task, *rest) for name, *rest in reply["calls"])
        if "skip" not in reply:
            return found
        fields |= {"at": reply["at"], "skip": reply["skip"]}


def find_cancelled(store: Store, messages: Sequence[Message]) -> list[int]:
    """The positions of those running messages that were cancelled."""
    asked = [present(id=m.id, sent_at=m.sent_at, spanned_by=m.spanned_by) for m in messages]
    reply = store.run("find_cancelled", [keys.REVOKED], {"messages": asked})
    return [position - 1 for position in reply["cancelled"]]


def is_workflow_cancelled(store: Store, spanned_by: Sequence[str]) -> bool:
    """Whether any of the spanning jobs that have these tokens was cancelled."""
    fields = {"messages": [{"spanned_by": spanned_by}]}
    return bool(store.run("find_cancelled", [keys.REVOKED], fields)["cancelled"])


def server_time(store: Store) -> str:
    """A ``Message.sent_at`` for a call that is being made now."""
    return str(store.run("draw_number", (), {})["number"])
