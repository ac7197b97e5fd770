"""The one message header: what the caller tells the worker."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, cast

from kombu.utils.encoding import bytes_to_str

from ..config.headers import HEADER
from ..config.locks import MAX_LOCKS, PermitSpec, Rate
from ..config.policies import POLICIES
from ..store import Message

VERSION = 1


class Header(TypedDict, total=False):
    """The value of the ``singleton_lock`` header. Its field names are stored in queued messages."""

    #: The format's version.
    v: int
    #: The task id that the header was written for. Users pass a request's headers on to other
    #: tasks, so a header with another id is ignored.
    id: str
    #: The message's own name, which its copies share and its retries do not.
    call: str
    #: The identity that the caller worked out, followed by "." and the variant if there is one.
    job: str
    #: The name of its run.
    gen: str
    #: Its rank under "latest".
    rank: str
    #: The task id of the run that made the call.
    parent: str
    #: Whether anything can observe the call's outcome: a stored result, a callback or an errback.
    watched: bool
    #: Whether the call is a step of a workflow, and so must never be replaced.
    firm: bool
    #: The original ``call``, if a broadcast has made one message for each worker, each with a name
    #: of its own.
    sent_as: str
    #: When the call was made, in microseconds on Redis's clock. Its retries keep it.
    sent_at: str
    #: Its ticket number.
    ticket: str
    #: How often a worker has replaced it with a copy: to wait out a countdown on the plain path, or
    #: on RabbitMQ to move it to the holding queue. Above 0, its original may still exist.
    put_offs: int
    #: The policy for this call, if that is not the task's.
    policy: str
    #: The task id of the run that the call has joined. It is set if the caller learnt that too late
    #: to stop the message from being published. The worker then drops the message.
    joined: str
    #: Whether its first two arguments are a failed task's request and exception, as JSON. See
    #: ``errbacks.py``.
    errback: bool
    #: The locks that the task's ``locks`` function returned, so that it is not called again.
    locks: list[dict[str, Any]]


def _are_locks(value: list[Any]) -> bool:
    return len(value) <= MAX_LOCKS and all(map(_is_lock, value))


def _is_lock(fields: Any) -> bool:
    if type(fields) is not dict or type(fields.get("name")) is not str:
        return False
    numbers = [value for name, value in fields.items() if name != "name"]
    return type(fields.get("limit", 1)) is type(fields.get("burst", 1)) is int and all(
        type(number) in (int, float) and 0 < number < 2**40 for number in numbers
    )


_NAME = re.compile(r"[\w.-]{1,200}", re.ASCII)
_NUMBER = re.compile(r"\d{1,16}", re.ASCII)
_INTERVAL_FIELD = re.compile(r"gap\d*", re.ASCII)
#: The type of each field, and any further test of its value.
_CHECKS: dict[str, tuple[type, Callable[[Any], object] | None]] = {
    **dict.fromkeys(("call", "job", "gen", "sent_as"), (str, _NAME.fullmatch)),
    **dict.fromkeys(("rank", "ticket", "sent_at"), (str, _NUMBER.fullmatch)),
    **dict.fromkeys(("parent", "joined"), (str, None)),
    **dict.fromkeys(("watched", "firm", "errback"), (bool, None)),
    "locks": (list, _are_locks),
    "put_offs": (int, lambda count: 0 <= count < 2**31),
    "policy": (str, lambda name: name in POLICIES),
}


def text_of(task_id: object) -> str:
    """A task id as text. Celery takes any value for an id, and its backends convert it in this
    way."""
    return task_id if type(task_id) is str else str(bytes_to_str(task_id))


def header_of(request: Any, name: str) -> Any:
    """Reads one header from a request.

    Celery makes each header an attribute of the request, and normally repeats the custom ones in
    ``request.headers``. It does not if a header is itself named "headers", as with Sentry and
    Datadog. Under protocol 1 it fills only ``request.headers``. So both places are tried.
    """
    if found := request.get(name):
        return found
    nested = request.get("headers")
    return nested.get(name) if isinstance(nested, dict) else None


def read(request: Any, task_id: str) -> Header:
    """Returns the request's header, or an empty one if it is missing, malformed, in an unknown
    version, or written for another task id.
    """
    header = header_of(request, HEADER)
    if type(header) is not dict or header.get("v") != VERSION or "call" not in header:
        return {}
    for name, value in header.items():
        if name in _CHECKS:
            kind, is_valid = _CHECKS[name]
            if type(value) is not kind or (is_valid and not is_valid(value)):
                return {}
    return cast("Header", header) if text_of(header.get("id")) == task_id else {}


def locks_in(header: Header) -> list[PermitSpec] | None:
    """The permits that the header's ``locks`` field lists. None if it has no such field."""
    if "locks" not in header:
        return None
    return [_spec_of(fields, number) for number, fields in enumerate(header["locks"], 1)]


def _spec_of(fields: dict[str, Any], number: int) -> PermitSpec:
    spec = PermitSpec(fields["name"], fields.get("limit", 1), f"its lock number {number}")
    suffixes = [name.removeprefix("gap") for name in fields if _INTERVAL_FIELD.fullmatch(str(name))]
    rates = [Rate.of(fields[f"gap{n}"], int(fields.get(f"burst{n}", 1))) for n in suffixes]
    return spec.with_rates(rates) if rates else spec


def _fields_of(spec: PermitSpec) -> dict[str, Any]:
    """One lock as the header stores it. "gap" is a rate's interval, in seconds.

    Further rates are "gap2", "burst2" and so on, and not a list, because a worker of 0.2.0 refuses
    a field that is not a number.
    """
    fields = {"name": spec.name, "limit": spec.limit}
    for number, rate in enumerate(spec.rates, 1):
        suffix = number if number > 1 else ""
        fields |= {f"gap{suffix}": rate.interval, f"burst{suffix}": rate.burst}
    return fields


def write(message: Message, named: Sequence[PermitSpec] | None = None, **more: Any) -> Header:
    """Builds the header for a message. ``named`` is what a ``locks`` function returned, and
    ``more`` are further fields. A field with a false value is left out.
    """
    fields = {
        "v": VERSION,
        "id": message.id,
        "call": message.call,
        "job": message.identity and message.job,
        "gen": message.run_name,
        "rank": message.rank,
        "watched": message.requires is not None,
        "firm": message.is_step,
        **more,
    }
    fields = {name: value for name, value in fields.items() if value}
    if named is not None:
        fields["locks"] = list(map(_fields_of, named))
    return cast("Header", fields)
