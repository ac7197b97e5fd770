"""The scripts' keys and arguments. Times become milliseconds, and what is unset is left out."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from typing import Any

from ..config.settings import Settings
from .terms import Bid, Call, Restorable

Fields = dict[str, Any]


def ms(seconds: float) -> int:
    return int(seconds * 1000)


def present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value}


def with_lines(records: Iterable[str]) -> list[str]:
    return [name for record in records for name in (record, f"line:{record}")]


def keys(bid: Bid) -> list[str]:
    """Those of its locks, and of a message's markers."""
    names = with_lines([need.record for need in bid.needs])
    if bid.call:
        envelope = bid.call.envelope
        names += (f"ran:call:{envelope.call}", f"ran:gen:{envelope.gen or envelope.call}")
    return names


def seats(bid: Bid) -> Fields:
    return {"token": bid.token, "limits": [need.limit for need in bid.needs]}


def message(call: Call, settings: Settings) -> Fields:
    """What every script is told of a message."""
    envelope = call.envelope
    fields = {"call": envelope.call, "ttl": ms(call.ttl), "memory": ms(settings.memory)}
    if envelope.gen:
        fields["gen"] = envelope.gen
    if envelope.rank:
        fields["rank"] = envelope.rank
    if call.retry:
        fields["retry"] = True
    if call.stored:
        fields["stored"] = True
    return fields


def placing(call: Call, settings: Settings) -> Fields:
    """What decides whether a call can join another, or be joined."""
    fields = message(call, settings)
    fields["policy"] = call.policy
    if call.wants_result:
        fields["wants_result"] = True
    if call.parent or call.pinned or call.route or call.delay:
        fields |= present(parent=call.parent, pinned=call.pinned, route=call.route)
        fields |= present(delay=ms(call.delay))
    if call.expires is not None:
        fields["expires"] = ms(call.expires)
    return fields


def delivery(call: Call, settings: Settings) -> Fields:
    """What decides whether a delivered message runs."""
    envelope = call.envelope
    if envelope.gen or call.policy in ("wait", "allow"):
        fields = message(call, settings)
    else:  # It made no claim, and makes one now.
        fields = placing(call, settings)
        fields |= {"arrived": True, "id": envelope.id, "gen": envelope.call}
    if envelope.watched:
        fields["watched"] = True
    if call.policy == "wait":
        fields["ordered"] = True
    if envelope.firm or call.alone or call.first_delivery or call.redelivered:
        fields |= present(firm=envelope.firm, alone=call.alone)
        fields |= present(first_delivery=call.first_delivery, redelivered=call.redelivered)
    return fields


def lease(bid: Bid, settings: Settings) -> Fields:
    fields = {"ttl": ms(bid.ttl), "beat": ms(1.5 * settings.beat_every(bid.ttl))}
    if bid.ttl < settings.ttl and bid.needs[-1].lock:  # Any task may hold a named lock.
        fields["grace"] = ms(settings.ttl)
    if bid.max_hold:  # The locks free a little after the body is told to stop.
        fields["max_hold"] = ms(bid.max_hold + min(1.0, bid.ttl / 2))
    return fields


def holder(bid: Bid) -> Fields:
    fields = {"worker": bid.hostname or socket.gethostname(), "pid": os.getpid()}
    if bid.task:
        fields["task"] = bid.task.name
    if bid.task_id:
        fields["id"] = bid.task_id
    return fields


def renewal(bid: Bid, own: Restorable | None, settings: Settings) -> Fields:
    fields = seats(bid) | lease(bid, settings)
    if own:
        seat = holder(bid) | present(fence=str(own.fence), sealed=own.sealed)
        if call := bid.call:
            seat |= present(call=call.envelope.call, gen=call.envelope.gen, stored=call.stored)
        fields |= {"epoch": own.epoch, "seat": seat, "age": ms(own.age)}
        # It may be restored only while nobody else can have been granted it.
        fields["grace"] = ms(settings.ttl if bid.needs[-1].lock else bid.ttl)
    return fields
