"""A run's events, arranged for the checker."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Event = dict[str, Any]

#: How long a fault's effects last: a client rests after a timeout, and an ack follows its run.
MARGIN = 3
#: After these, the Redis with the locks has what it had some seconds before.
GOES_BACK = ("restore_snapshot", "fail_over_redis")
#: After these, it may lack what it was told.
FORGETS = ("restart_redis", "flush_redis", *GOES_BACK)
#: These end a worker. The last is no fault of ours: the worker has ended by itself.
ENDS_WORKER = ("kill_worker", "stop_worker", "shut_down", "soft_shutdown", "crash")
#: After these, Celery connects to the broker again. It does so when a write is refused, too.
BREAKS_BROKER_CONNECTION = (
    *("cut_broker", "refuse_broker", "drop_broker_reply"),
    *("restart_broker", "fail_over_broker", "fill_broker"),
)
#: While these last, nothing passes between the broker and a worker, but the connection stays.
SILENCES_BROKER = ("silence_broker", "freeze_broker")
#: These stand between no holder and its locks.
_SPARES_THE_LOCKS = (*BREAKS_BROKER_CONNECTION, *SILENCES_BROKER, "delay_broker", "add_worker")
#: What a fault of the locks is to the broker, if they are on one Redis.
_ON_THE_BROKER = {
    "delay": "delay_broker",
    "cut": "cut_broker",
    "refuse": "refuse_broker",
    "silence": "silence_broker",
    "restart_redis": "restart_broker",
    "freeze_redis": "freeze_broker",
    "fill_redis": "fill_broker",
    "fail_over_redis": "fail_over_broker",
}


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> defaultdict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@dataclass
class Run:
    """One execution of a body.

    Its lease was granted before ``at``, and a lost lease never comes back. So it was live all the
    way from ``at`` to ``live``, the moment before the last ``lease.check()`` that passed.
    """

    run: str
    at: float
    node: str
    id: str
    call: int
    job: str
    fence: int
    limits: dict[str, int]
    retries: int
    version: str = "current"
    #: The tenant in its message's header.
    tenant: str | None = None
    #: How long it meant to work.
    seconds: float = 0
    #: The seconds that its lock's rate puts between starts.
    gap: float = 0
    #: For a step of a workflow: the run that spans it, and the run that sent its message.
    host: str | None = None
    sender: str | None = None
    #: When it was told that a newer call restarts its job, or that its job is cancelled.
    restarted: float | None = None
    live: float | None = None
    #: When the counter refused it.
    fenced: float | None = None
    #: When it had done all its work, and was still live.
    end: float | None = None

    def __str__(self) -> str:
        return f"run {self.run} of call {self.call} on {self.node}"


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events = grouped(sorted(events, key=lambda e: e["at"]), lambda e: e["event"])
        self.calls = self.events["call"]
        self.results = {result["id"]: result for result in self.events["result"]}
        self.runs = {
            start["run"]: Run(**{k: v for k, v in start.items() if k not in ("event", "pid")})
            for start in self.events["start"]
        }
        for kind in ("live", "fenced", "end", "restarted"):
            for event in self.events[kind]:
                if event["run"] in self.runs:  # A restart can come before the start is recorded.
                    setattr(self.runs[event["run"]], kind, event["at"])
        self.runs_by_id = grouped(self.runs.values(), lambda run: run.id)
        self.receipts = grouped(self.events["received"], lambda receipt: receipt["id"])
        (self.began,) = self.events["began"] or [{}]
        #: Those that were struck, and whatever else happened to the processes from outside.
        self.faults = sorted(self._all_faults(), key=lambda fault: fault["at"])
        self._starts = [fault["at"] for fault in self.faults]
        self._longest = max((fault["end"] - fault["at"] for fault in self.faults), default=0)

    def _all_faults(self) -> Iterator[Event]:
        for fault in self.events["fault"]:
            yield fault
            if self.began.get("shared") and (kind := _ON_THE_BROKER.get(fault["kind"])):
                node = "broker" if fault["node"] == "redis" else fault["node"]
                yield fault | {"kind": kind, "node": node}
        for crash in self.events["crashed"]:  # It is noticed some time after it has happened.
            at, end = crash["at"] - MARGIN, crash["at"]
            yield {"kind": "crash", "node": crash["victim"], "at": at, "end": end}
        for overload in self.events["overload"]:  # To a client, it is as if Redis were frozen.
            yield overload | {"kind": "overload", "node": "redis"}

    def holders(self) -> dict[str, list[Run]]:
        """For each resource, the runs that were ever live on it, in order of their start."""
        holders = defaultdict(list)
        for run in self.runs.values():
            for name in run.limits if run.live is not None else ():
                holders[name].append(run)
        return holders

    def served_by(self, call: Event) -> Run | None:
        """The run whose value or error the caller got."""
        return self.runs.get(self.results.get(call.get("id"), {}).get("value"))

    def messages_of(self, call: Event) -> set[str]:
        """The task ids of the messages that its outcome depends on."""
        hosts = {run.run for run in self.runs_by_id[call.get("id")]}
        steps = (each["steps"] for each in self.events["workflow"] if each["host"] in hosts)
        return {call[key] for key in ("id", "head") if key in call}.union(*steps)

    def disturbed(self, node: str, since: float, until: float) -> bool:
        """Whether a fault struck this node or Redis at about that time."""
        faults = self.faults_between(since, until, MARGIN)
        return any(
            f["node"] in (node, "redis") and f["kind"] not in _SPARES_THE_LOCKS for f in faults
        )

    def lost_the_broker(self, node: str, since: float, until: float) -> bool:
        """Whether this node's connection to the broker was broken in that time."""
        faults = self.faults_between(since - MARGIN, until)
        return any(
            f["node"] in (node, "broker") and f["kind"] in BREAKS_BROKER_CONNECTION for f in faults
        )

    def deliveries_struck(self, task_id: str) -> int:
        """How often a worker had this message and then died, or seemed to the others to have."""
        receipts = self.receipts[task_id]
        ends = [*(receipt["at"] for receipt in receipts), math.inf]
        return sum(
            self.disturbed(receipt["node"], receipt["at"], until)
            or self.lost_the_broker(receipt["node"], receipt["at"], until)
            for receipt, until in zip(receipts, ends[1:], strict=True)
        )

    def forgot(self, since: float, until: float) -> bool:
        return any(fault["kind"] in FORGETS for fault in self.faults_between(since, until))

    def faults_between(self, since: float, until: float, margin: float = 0) -> list[Event]:
        first = bisect.bisect_left(self._starts, since - margin - self._longest)
        last = bisect.bisect_right(self._starts, until + margin)
        return [fault for fault in self.faults[first:last] if since <= fault["end"] + margin]


def describe(fault: Event) -> str:
    return f"{fault['kind']} of {fault['node']} at {fault['at']:.1f}"
