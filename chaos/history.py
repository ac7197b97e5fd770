"""A run's events, arranged for the checker."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Event = dict[str, Any]

#: How long a fault's effects last: a client rests after a timeout, and an ack follows its run.
MARGIN = 3
FORGETS = ("restart_redis", "flush_redis")
KILLS = ("kill_worker", "stop_worker")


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
    #: How long it meant to work.
    seconds: float = 0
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
        for kind in ("live", "fenced", "end"):
            for event in self.events[kind]:
                setattr(self.runs[event["run"]], kind, event["at"])
        self.runs_by_id = grouped(self.runs.values(), lambda run: run.id)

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

    def disturbed(self, node: str, since: float, until: float) -> bool:
        """Whether a fault struck this node or Redis at about that time."""
        return any(f["node"] in (node, "redis") for f in self._faults(since, until, MARGIN))

    def forgot(self, since: float, until: float) -> bool:
        return any(fault["kind"] in FORGETS for fault in self._faults(since, until))

    def dropped_by_broker(self) -> set[str]:
        """The task ids of messages that no worker acknowledged, and that may have died with one.

        Kombu pops a message from Redis and only then files it as unacknowledged. A worker that
        ends between the two loses it, with or without locks.
        """
        acked = {event["message"] for event in self.events["acked"]}
        return {
            sent["id"]
            for sent in self.events["sent"]
            if sent["message"] not in acked
            and any(f["kind"] in KILLS and f["end"] > sent["at"] for f in self.events["fault"])
        }

    def _faults(self, since: float, until: float, margin: float = 0) -> Iterable[Event]:
        faults = self.events["fault"]
        return (f for f in faults if f["at"] - margin <= until and since <= f["end"] + margin)
