"""Cancelling in Redis. _cancelled.lua says what is stored, and how a worker reads it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from . import keys
from .encoding import ms, present
from .holder import Holder
from .message import Message
from .store import REVOKED_FOR, Store

#: What ``TaskRevokedError`` says of a cancelled call.
REASON = "cancelled"
#: The token of a wake-up which tells a worker that messages were cancelled at a record.
EVERY_TOKEN = "*"
#: The ``Message.sent_at`` of a call under "allow" whose task id is new. A cancel of that id cannot
#: be meant for an earlier call, so the caller need not ask Redis for the time.
BEFORE_ANY_CANCEL = "0"
#: The form of the task ids that Celery draws: a random UUID.
_DRAWN_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


class CancelledCall(NamedTuple):
    """One message that a cancel has found."""

    task: str | None
    task_id: str
    #: Where it was. "queued" includes a countdown, a retry's backoff and a run whose worker died.
    was: Literal["queued", "waiting", "running", "spanning"]


class Found(NamedTuple):
    call: CancelledCall
    #: Whether its body is running, and may yet store an outcome without hearing of the cancel.
    may_store_outcome: bool


class Question(NamedTuple):
    """One message as find_cancelled.lua takes it."""

    fields: dict[str, Any]
    records: Sequence[str] = ()


def cancel(
    store: Store,
    record: str,
    *,
    task: str | None = None,
    task_id: str | None = None,
    whole_job: bool = False,
    stops_running: bool = False,
) -> list[Found]:
    """Cancels the messages of one record. cancel.lua explains the options, and may list a message
    twice."""
    names = [keys.REVOKED, record, keys.line(record), keys.order(record)]
    fields = present(task=task, id=task_id, whole_job=whole_job, stops_running=stops_running)
    fields |= {"lease": ms(store.settings.ttl), "revoked_for": ms(REVOKED_FOR)}
    found, own_task = list[Found](), keys.spec_of(record).task
    while True:
        reply = store.run("cancel", names, fields)
        for name, found_id, was, may_store_outcome in reply["calls"]:
            found.append(Found(CancelledCall(name or own_task, found_id, was), may_store_outcome))
        if "skip" not in reply:
            return found
        fields |= {"at": reply["at"], "skip": reply["skip"]}


def cancel_id(store: Store, task_id: str) -> None:
    """Cancels the calls that have been made with this id. It changes no record, and wakes none.

    Celery draws the ids of a workflow's steps as the workflow starts, so such an id also cancels a
    step that has yet to be sent. Any other id is a name that its user may give to a new workflow.
    """
    fields = present(id=task_id, may_be_step=bool(_DRAWN_ID.fullmatch(task_id)))
    store.run("cancel_id", [keys.REVOKED], fields | {"revoked_for": ms(REVOKED_FOR)})


def about_running(holder: Holder, message: Message) -> Question:
    """A cancel finds each running job of a record, so the job's record need not be read."""
    fields = present(id=message.id, sent_at=message.sent_at, spanned_by=message.spanned_by)
    return Question(fields | {"token": holder.token})


def about_unstarted(holder: Holder, message: Message) -> Question:
    """A variant's second record is the one that the variants of its job share."""
    records = holder.records[: 2 if message.variant else 1]
    name = None if message.name_may_repeat else message.call
    more = present(call=name, age=ms(message.age), jobs=len(records))
    more |= present(is_step=message.is_step, parent=message.parent)
    return Question(about_running(holder, message).fields | more, records)


def about_workflow(tokens: Iterable[str]) -> Question:
    """For a message that is cancelled only if one of the spanning jobs with these tokens is."""
    return Question({"spanned_by": list(tokens)})


def find_cancelled(store: Store, asked: Sequence[Question]) -> list[int]:
    """The positions of those messages that were cancelled."""
    if not asked:
        return []
    names = [keys.REVOKED, *(record for each in asked for record in each.records)]
    reply = store.run("find_cancelled", names, {"messages": [each.fields for each in asked]})
    return [position - 1 for position in reply["cancelled"]]


def last_cancel(store: Store) -> int | None:
    """A number that changes with each cancel. It is None if Redis remembers no cancel."""
    number: int | None = store.run("cancel_notes", [keys.REVOKED], {}).get("last_cancel")
    return number


def keeps_result(store: Store, task_id: str, sent_at: str | None = None) -> bool:
    """Whether the result under a cancelled id belongs to a call that was made after ``sent_at``,
    or is final."""
    fields = present(id=task_id, sent_at=sent_at)
    return bool(store.run("cancel_notes", [keys.REVOKED], fields)["keeps_result"])


def keep_result(store: Store, task_id: str) -> None:
    """Notes that the result under a cancelled id is final, so that no worker stores it again."""
    store.run("cancel_notes", [keys.REVOKED], {"id": task_id, "keep": True})


def server_time(store: Store, chosen_id: str) -> str:
    """A ``Message.sent_at`` for a call that is being made now. ``chosen_id`` is its task id if the
    caller has chosen that, and else empty."""
    return str(store.run("draw_number", [keys.REVOKED], present(id=chosen_id))["number"])
