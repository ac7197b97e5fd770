"""The name of every key and channel, after the prefix. docs/internals.md says what each holds."""

from __future__ import annotations

from collections.abc import Iterable

from ..config.locks import Need

EPOCH = "epoch"
REVOKED = "revoked"


def job(task: str, identity: str) -> str:
    return f"job:{task}:{identity}"


def whole_task(task: str) -> str:
    """The record of the task's pause. No identity is so short."""
    return job(task, "all")


def lock(name: str) -> str:
    return f"lock:{name}"


def record_of(need: Need) -> str:
    return job(need.task, need.name) if need.task else lock(need.name)


def line(record: str) -> str:
    return f"line:{record}"


def with_lines(records: Iterable[str]) -> list[str]:
    return [name for record in records for name in (record, line(record))]


def variants(record: str) -> str:
    return f"variants:{record}"


def order(record: str) -> str:
    return f"order:{record}"


def message_marker(call: str) -> str:
    return f"ran:call:{call}"


def run_marker(gen: str) -> str:
    return f"ran:gen:{gen}"


def wake_channel(waiter: str) -> str:
    """_lines.lua publishes there."""
    return f"wake:{waiter}"


def idle_channel(queue: str, database: int) -> str:
    """Nothing is sent there. A worker listens while it has a free slot for that queue.

    All of a server's databases share its channels, so the name has to tell them apart.
    """
    return f"idle:{database}:{queue}" if database else f"idle:{queue}"


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def is_record(name: str) -> bool:
    return kind_of(name) in ("job", "lock")


def is_marker(name: str) -> bool:
    return kind_of(name) == "ran"


def need_of(record: str) -> Need:
    kind, _, name = record.partition(":")
    task, _, identity = name.rpartition(":")
    return Need(name) if kind == "lock" else Need(identity, task=task)


def owner_of(name: str) -> str:
    """The key that has this one's deadline: a line's or an order's record, else itself."""
    return name.removeprefix("line:").removeprefix("order:")


def redacted(name: str) -> str:
    """For logs. A lock's name can hold a task's arguments."""
    is_lock = kind_of(owner_of(name)) == "lock"
    return f"{name.partition('lock:')[0]}lock:..." if is_lock else name
