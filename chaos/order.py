"""Whether a call under "wait" had a reason to be passed by a later one.

A call has a place in line from the moment it is made. It can lose it in three ways only: it never
got one, Redis forgot it, or no worker could speak for its message during a lease. A handover, such
as a warm restart or a reconnect, is no reason unless it takes that long.
"""

import itertools
import math
from collections.abc import Iterator

from chaos.history import BREAKS_BROKER_CONNECTION, FORGETS, MARGIN, SILENCES_BROKER, Event, History
from chaos.scenario import TTL

#: A lease from the last heartbeat, which can be a third of a lease before a fault.
SILENCE = TTL * 2 / 3
#: While these last, the node they strike gets no answer from the Redis that has the locks.
_CUTS_OFF = (
    *("refuse", "silence", "drop_replies", "freeze_worker", "stall_main", "soft_shutdown"),
    *("freeze_redis", "fill_redis", "overload"),
)
#: How long a process takes to notice that such a fault is over.
_WAKING = TTL / 4


def may_be_passed(history: History, call: Event, by: Event, at: float) -> bool:
    """Whether ``by``, a later call, was right to start at that time, before ``call`` had."""
    if history.forgot(call["at"], at) or _got_no_place(history, call):
        return True
    return any(
        since + limit <= min(until, at) and by["at"] < until
        for since, until, limit in _absences(history, call)
    )


def _got_no_place(history: History, call: Event) -> bool:
    """The caller could not reach Redis, or was still resting from a try that failed."""
    return any(
        fault["node"] in ("caller", "redis") and fault["kind"] in (*_CUTS_OFF, "cut", *FORGETS)
        for fault in history.faults_between(call["at"] - MARGIN, call["end"])
    )


def _absences(history: History, call: Event) -> Iterator[tuple[float, float, float]]:
    """From when until when no worker could speak for the message, and how long its place lasts."""
    receipts = history.receipts[call["id"]]
    arrivals = [*(receipt["at"] for receipt in receipts), math.inf]
    yield call["at"], arrivals[0], TTL
    yield from _behind_silent_links(history, receipts)
    for receipt, next_arrival in zip(receipts, arrivals[1:], strict=True):
        node = receipt["node"]
        for death in history.events["died"]:
            if death["victim"] == node and receipt["at"] < death["at"] < next_arrival:
                yield death["at"], next_arrival, SILENCE
        for fault in history.faults_between(receipt["at"] - _WAKING, next_arrival):
            if fault["node"] not in (node, "redis", "broker"):
                continue
            if fault["kind"] in _CUTS_OFF and receipt["at"] < fault["end"] + _WAKING:
                yield fault["at"], fault["end"] + _WAKING, SILENCE
            if fault["kind"] == "delay":  # A worker asks for one message after another.
                yield max(fault["at"], call["at"]), fault["end"] + _WAKING, TTL
            went_back = receipt["at"] < fault["end"] and next_arrival < math.inf
            if fault["kind"] in (*BREAKS_BROKER_CONNECTION, *SILENCES_BROKER) and went_back:
                yield fault["at"], next_arrival, SILENCE


def _behind_silent_links(
    history: History, receipts: list[Event]
) -> Iterator[tuple[float, float, float]]:
    """The broker sent a message that had been given back to a worker whose link was silent.

    No worker logs that. It shows when the silence ends: the message then reaches that worker, or,
    if the worker has died meanwhile, another one as a redelivery.
    """
    for before, after in itertools.pairwise(receipts):
        for fault in history.faults_between(after["at"] - _WAKING, after["at"]):
            ended_just_now = (
                fault["kind"] in SILENCES_BROKER and fault["end"] < after["at"] + _WAKING
            )
            if ended_just_now and (after["again"] or after["node"] == fault["node"]):
                yield max(fault["at"], before["at"]), after["at"], SILENCE
