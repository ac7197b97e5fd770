"""How ordinary tasks fared beside the library, and in the control.

A task is *lost* if its body never ran to its end, *repeated* if it started twice, and *delayed* if
it started over three seconds after its call. Plain Celery does all three under faults, so each case
is tied to a fault that explains it, if there is one. The library is worse than the control if:

- it lost or repeated a task with no such fault, and the control never did; or
- it has *clearly more* cases, counting either all, or those with no such fault. That is half as
  many again in all, and more in so many stretches of the run that two equal sides would differ so
  in under one run of a thousand. The test counts stretches and not tasks, as one fault harms many.

The library's side has more to do than the control, so it falls behind first when the machine
starves its workers. A delay at such a time is reported, and is left out of the comparison.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chaos import losses
from chaos.history import BREAKS_BROKER_CONNECTION, ENDS_WORKER, MARGIN, Event, History, grouped
from chaos.scenario import SOFT_SHUTDOWN
from chaos.workload import BYSTANDER

DELAYED_AFTER = 3
#: Seconds in a stretch. It is longer than a fault, so that few faults reach into two.
STRETCH = 10
MORE_BY, BY_CHANCE = 1.5, 0.001
#: These strike only the locks, which are nothing to an ordinary task.
_OF_THE_LOCKS = ("delay", "cut", "refuse", "silence", "drop_replies")


class Case(NamedTuple):
    call: Event
    #: The fault that explains it.
    cause: Event | None

    def __str__(self) -> str:
        kind = "acks_late" if self.call["acks_late"] else "ordinary"
        return f"{kind} call {self.call['call']} (id {self.call['id']})"


class Bystanders:
    """The ordinary calls of one side, and the cases among them."""

    def __init__(self, history: History) -> None:
        self._history, events = history, history.events
        self._starts = grouped(events["ordinary_start"], lambda start: start["id"])
        self._ends = {end["run"]: end["at"] for end in events["ordinary_end"]}
        self._losses = losses.lost_messages(history)
        self.calls = [call for call in events["ordinary_call"] if call["kind"] == BYSTANDER]
        #: A call that a full broker refused has raised an error, and so is not lost.
        sent = [c for c in self.calls if not ("error" in c and losses.cause_of_error(history, c))]
        started = [call for call in sent if self._starts[call["id"]]]
        self.waits = [self._wait_of(call) for call in started]
        self.lost = [Case(c, self._why_lost(c)) for c in sent if not self.has_ended(c)]
        self.repeated = [
            Case(call, self._why_repeated(call)) for call in started if self._starts[call["id"]][1:]
        ]
        starved = {at // STRETCH for event in events["starved"] for at in event["times"]}
        late = [call for call in started if self._wait_of(call) > DELAYED_AFTER]
        self.starved = [call for call in late if call["at"] // STRETCH in starved]
        self.delayed = [
            Case(c, self._why_delayed(c)) for c in late if c["at"] // STRETCH not in starved
        ]

    def has_ended(self, call: Event) -> bool:
        return any(start["run"] in self._ends for start in self._starts[call["id"]])

    def _wait_of(self, call: Event) -> float:
        return max(self._starts[call["id"]][0]["at"] - call["end"], 0)

    def _why_lost(self, call: Event) -> Event | None:
        """The broker lost it, or it was acknowledged early and its process was killed."""
        if loss := self._losses.get(call["id"]):
            return loss.fault
        seen = [*self._history.receipts[call["id"]], *self._starts[call["id"]]]
        if not seen:
            return None
        last = max(seen, key=lambda event: event["at"])
        until = last["at"] + last.get("seconds", 0) + MARGIN
        faults = self._history.faults_between(last["at"], until)
        kinds = (*ENDS_WORKER, "kill_child")
        if call["acks_late"]:  # A cold shutdown ends a solo worker's task as if that had failed.
            kinds = ("soft_shutdown",) if last["node"] == "solo" else ()
        return next((f for f in faults if f["node"] == last["node"] and f["kind"] in kinds), None)

    def _why_repeated(self, call: Event) -> Event | None:
        """Its acknowledgement was cut off, or it was published twice."""
        starts = self._starts[call["id"]]
        causes = [
            self._why_again(call, starts[:number], starts[number])
            for number in range(1, len(starts))
        ]
        return causes[0] if all(causes) else None

    def _why_again(self, call: Event, earlier: Sequence[Event], again: Event) -> Event | None:
        nodes = {start["node"] for start in earlier}
        for fault in self._history.faults_between(call["at"] - MARGIN, again["at"]):
            kind, node = fault["kind"], fault["node"]
            if kind in BREAKS_BROKER_CONNECTION:
                # A worker can start a message that it had fetched before it was cut off.
                if node in (*nodes, again["node"], "broker"):
                    return fault
                if node == "caller" and fault["at"] <= call["end"]:
                    return fault
            elif kind in (*ENDS_WORKER, "kill_child") and node in nodes:
                # A worker keeps its messages through the pause of a soft shutdown.
                lets_go = fault["at"] + (SOFT_SHUTDOWN if kind == "soft_shutdown" else 0)
                if earlier[0]["at"] <= fault["end"] and lets_go <= again["at"]:
                    return fault
        return None

    def _why_delayed(self, call: Event) -> Event | None:
        """A fault struck the broker, or a worker that had the message."""
        start = self._starts[call["id"]][0]
        receipts = [r for r in self._history.receipts[call["id"]] if r["at"] <= start["at"]]
        nodes = {"broker", start["node"], *(receipt["node"] for receipt in receipts)}
        came_back = any(receipt["again"] for receipt in receipts)
        for fault in self._history.faults_between(call["at"] - MARGIN, start["at"]):
            if fault["node"] in nodes and fault["kind"] not in (*_OF_THE_LOCKS, "add_worker"):
                return fault
            if came_back and fault["kind"] in (*ENDS_WORKER, *BREAKS_BROKER_CONNECTION):
                return fault  # Its first worker may have gone before it could record the receipt.
        return None


@functools.cache
def of(history: History) -> Bystanders:
    return Bystanders(history)


def unexplained(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if not case.cause]


def ordinary_lost(history: History, control: History) -> Iterator[str]:
    yield from _none_unexplained("lost", of(history).lost, of(control).lost)
    yield from _no_more("lost", of(history).lost, of(control).lost)


def ordinary_repeated(history: History, control: History) -> Iterator[str]:
    yield from _none_unexplained("repeated", of(history).repeated, of(control).repeated)
    yield from _no_more("repeated", of(history).repeated, of(control).repeated)


def ordinary_delayed(history: History, control: History) -> Iterator[str]:
    """A busy pool delays tasks with no fault, so here only the numbers count."""
    yield from _no_more("delayed", of(history).delayed, of(control).delayed)


def _none_unexplained(harm: str, ours: Sequence[Case], theirs: Sequence[Case]) -> Iterator[str]:
    if not unexplained(theirs):
        for case in unexplained(ours):
            yield f"{case} was {harm}, and no fault explains it"


def _no_more(harm: str, ours: Sequence[Case], theirs: Sequence[Case]) -> Iterator[str]:
    if _clearly_more(ours, theirs, STRETCH):
        yield f"{len(ours)} were {harm}, and {len(theirs)} in the control"
    ours, theirs = unexplained(ours), unexplained(theirs)
    # No long fault ties these cases together, so shorter stretches will do.
    if _clearly_more(ours, theirs, DELAYED_AFTER):
        yield f"{len(ours)} were {harm} with no fault, and {len(theirs)} in the control"


def _clearly_more(ours: Sequence[Case], theirs: Sequence[Case], stretch: float) -> bool:
    """A sign test, on the stretches in which the calls were due."""
    excess = Counter(case.call["due"] // stretch for case in ours)
    excess.subtract(case.call["due"] // stretch for case in theirs)
    worse, better = sum(n > 0 for n in excess.values()), sum(n < 0 for n in excess.values())
    tosses = worse + better
    chance = sum(math.comb(tosses, heads) for heads in range(worse, tosses + 1)) / 2**tosses
    return chance < BY_CHANCE and len(ours) >= MORE_BY * len(theirs)


CHECKS = (ordinary_lost, ordinary_repeated, ordinary_delayed)
