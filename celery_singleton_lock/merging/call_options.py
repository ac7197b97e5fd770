"""Reads ``apply_async``'s options for what decides whether, and with what, a call can be merged."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.utils.time import maybe_iso8601, maybe_make_aware

from ..config.headers import BEAT_HEADER, stamp_names
from ..store import Message, random_name
from . import header
from .header import Header, text_of
from .parent import running_job
from .requirements import requirement_of, shares_results, stores_results

if TYPE_CHECKING:
    from celery import Task

    from ..config.options import Options
    from ..config.policies import Policy

_WORKFLOW_OPTIONS = ("link", "chain", "chord", "group_id")
#: Celery sets these options on a callback and on a frozen signature. It then ignores what
#: ``apply_async`` returns, so such a call must end under its own id.
_STEP_OPTIONS = ("parent_id", "reply_to")
_ROUTE_OPTIONS = ("queue", "exchange", "routing_key", "priority")

_beat_services: list[object] = []


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _note_beat(sender: object, **_: Any) -> None:
    """Notes that this process is beat, because Celery 5.5 sets no header on what beat sends."""
    _beat_services.append(sender)


def is_tick(options: Mapping[str, Any]) -> bool:
    """Whether beat is making this call."""
    return bool(_beat_services) or BEAT_HEADER in (options.get("headers") or ())


def retried_header(task: Task, options: Mapping[str, Any]) -> Header:
    """If the call is a retry, returns the header of the message that is being retried."""
    if not (options.get("retries") and options.get("task_id")):
        return {}
    task_id = text_of(options["task_id"])
    return header.read(task.request, task_id) or header.read(options, task_id)


def message_of(
    task: Task, own: Options, policy: Policy, identity: str | None, options: Mapping[str, Any]
) -> Message:
    """Builds the store's description of a call. ``own`` is the task's options, and ``options`` are
    those of ``apply_async``.
    """
    message = Message(own.name, policy, own.ttl, random_name(), identity=identity)
    message.parent = running_job()
    message.stores_result = not options.get("ignore_result", task.ignore_result) and stores_results(
        task
    )
    if (expires := options.get("expires", task.expires)) is not None:
        message.expires = seconds_until(expires)
    in_workflow = any(map(options.get, _WORKFLOW_OPTIONS))
    if options:
        _read(message, options, in_workflow)
    if policy.replaces:
        message.max_wait = own.max_wait(message.delay)
    has_successor = in_workflow or bool(options.get("link_error"))
    # Beat never reads a result. Its call still counts as observed if the result is stored, because
    # another call may join it and read that.
    is_read = message.stores_result and not is_tick(options)
    is_observed = has_successor or is_read or (message.stores_result and shares_results(task))
    message.requires = requirement_of(is_read=is_read, is_observed=is_observed)
    return message


def _read(message: Message, options: Mapping[str, Any], in_workflow: bool) -> None:
    """Fills in the fields of the message that only an option of ``apply_async`` can set."""
    if task_id := options.get("task_id"):
        message.id = text_of(task_id)
    if parent := options.get("parent_id"):
        message.parent = message.parent or text_of(parent)
    message.delay = max(seconds_until(options.get("countdown") or options.get("eta") or 0), 0)
    route = [getattr(options.get(name), "name", options.get(name)) for name in _ROUTE_OPTIONS]
    if any(part is not None for part in route):
        message.route = " ".join(map(str, route))
    if stamps := options.get("stamped_headers"):
        message.stamps = stamp_names({name: options.get(name) for name in stamps})
    message.is_retry = bool(message.id and options.get("retries"))
    message.is_step = in_workflow or (not message.is_retry and any(map(options.get, _STEP_OPTIONS)))
    # An errback travels in the call's own message, so a call that has one cannot join. A call that
    # gets DuplicateTask needs no message all the same, because its errback would never be called.
    would_be_refused = message.policy.refuses and not is_tick(options)
    keeps_errback = options.get("link_error") and not would_be_refused
    message.needs_own_id = bool(message.id or message.is_step or keeps_errback)


def seconds_until(when: float | datetime | str) -> float:
    if not isinstance(when, (datetime, str)):
        return when
    moment: datetime = maybe_make_aware(maybe_iso8601(when))
    return (moment - datetime.now(timezone.utc)).total_seconds()


def route_of(request: Any) -> dict[str, Any]:
    """The options of ``apply_async`` that send a message to the queue that this request came
    from."""
    delivery = request.delivery_info or {}
    exchange, key = delivery.get("exchange"), delivery.get("routing_key")
    return {"exchange": exchange, "routing_key": key} if exchange else {"queue": key} if key else {}
