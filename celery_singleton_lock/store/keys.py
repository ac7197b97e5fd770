"""The name of every key and channel, after the prefix. docs/internals.md says what each holds."""

from __future__ import annotations

from collections.abc import Iterable

from ..config.locks import PermitSpec

EPOCH = "epoch"
REVOKED = "revoked"


def job(task: str, identity: str) -> str:
    return f"job:{task}:{identity}"


def whole_task(task: str) -> str:
    """The record that has a task's pause. An identity is a long hash, so none can be "all"."""
    return job(task, "all")


def lock(name: str) -> str:
    return f"lock:{name}"


def record_of(spec: PermitSpec) -> str:
    """The record behind one of a holder's locks, which is a job or a named lock."""
    return job(spec.task, spec.name) if spec.task else lock(spec.name)


def line(record: str) -> str:
    return f"line:{record}"


def with_lines(records: Iterable[str]) -> list[str]:
    """Each record followed by its line, which is how the scripts take them in KEYS."""
    return [name for record in records for name in (record, line(record))]


def variants(record: str) -> str:
    """The index of the records of a job's variants, which only operators read."""
    return f"variants:{record}"


def order(record: str) -> str:
    """The sorted set that keeps a job's calls in order: see _call_order.lua."""
    return f"order:{record}"


def message_marker(call: str) -> str:
    """The marker of the message with this name: see _markers.lua."""
    return f"ran:call:{call}"


def run_marker(run_name: str) -> str:
    """The marker of the run with this name: see _markers.lua."""
    return f"ran:gen:{run_name}"


def wake_channel(waiter: str) -> str:
    """The channel of a waiter's wake-ups. ``wake`` in _wakeups.lua builds the same name."""
    return f"wake:{waiter}"


def idle_channel(queue: str, database: int) -> str:
    """The channel that a worker subscribes to while it has a free pool slot for that queue. Others
    publish an empty message there, only to count the subscribers.

    All of a server's databases share its channels, so the name has to tell them apart.
    """
    return f"idle:{database}:{queue}" if database else f"idle:{queue}"


def kind_of(name: str) -> str:
    """The first word of a key's name, such as "job", "lock" or "line"."""
    return name.partition(":")[0]


def is_record(name: str) -> bool:
    return kind_of(name) in ("job", "lock")


def is_marker(name: str) -> bool:
    return kind_of(name) == "ran"


def spec_of(record: str) -> PermitSpec:
    """The reverse of ``record_of``. A key does not tell its lock's limit or rate."""
    kind, _, name = record.partition(":")
    task, _, identity = name.rpartition(":")
    return PermitSpec(name) if kind == "lock" else PermitSpec(identity, task=task)


def owner_of(name: str) -> str:
    """The key that stores when this key expires: for a line or a call order that is its record,
    and for any other key it is the key itself."""
    return name.removeprefix("line:").removeprefix("order:")


def redacted(name: str) -> str:
    """The key as logs may show it: without a lock's name, which can have a task's arguments."""
    is_lock = kind_of(owner_of(name)) == "lock"
    return f"{name.partition('lock:')[0]}lock:..." if is_lock else name
