"""The messages that a broker lost, as it loses them under plain Celery.

A loss counts only if it was seen from outside the workers, and is tied to one fault:

- On Redis, the proxy saw a worker pop the message and never write it to ``unacked``, and a fault
  killed that worker or broke that connection just then. See ``wire.py``.
- Celery's own publish raised an error, while the broker was full, or the connection to it was
  broken or silent.
- RabbitMQ moved it to the dead letters, after a fault had left it in its queue for too long.
"""

from collections.abc import Iterator
from typing import NamedTuple

from chaos.history import (
    BREAKS_BROKER_CONNECTION,
    ENDS_WORKER,
    MARGIN,
    SILENCES_BROKER,
    Event,
    History,
    describe,
)
from chaos.scenario import MESSAGE_TTL

#: The tasks that are not singletons, so that the package does not answer for their messages.
ORDINARY_TASKS = (
    *("chaos.tasks.held", "chaos.tasks.tail"),
    *("chaos.ordinary.early", "chaos.ordinary.late"),
)
#: RabbitMQ gives the time at which it dropped a message in whole seconds.
_ROUNDING = 1


class Loss(NamedTuple):
    task: str
    id: str
    evidence: str
    fault: Event

    def __str__(self) -> str:
        return f"{self.id}: {self.evidence}, in {describe(self.fault)}"


def lost_messages(history: History) -> dict[str, Loss]:
    """By task id."""
    return {loss.id: loss for loss in _losses(history) if loss.fault}


def cause_of_error(history: History, call: Event) -> Event | None:
    """The fault that made Celery's publish fail, if that is the error that the call raised."""
    for refusal in history.events["refused"]:
        if refusal["error"] == call["error"] and call["at"] <= refusal["at"] <= call["end"]:
            return cause_of_refusal(history, refusal)
    return None


def cause_of_refusal(history: History, refusal: Event) -> Event | None:
    """A fault of this node's link to the broker, or of the broker, while it was publishing."""
    for fault in history.faults_between(refusal["began"] - MARGIN, refusal["at"]):
        is_near = fault["node"] in (refusal["node"], "broker")
        if is_near and fault["kind"] in (*BREAKS_BROKER_CONNECTION, *SILENCES_BROKER):
            return fault
    return None


def _losses(history: History) -> Iterator[Loss]:
    for pop in history.events["popped"]:
        evidence = f"popped by {pop['node']} at {pop['at']:.1f} and never written to unacked"
        yield Loss(pop["task"], pop["id"], evidence, _cause_of_pop(history, pop))
    for refusal in history.events["refused"]:
        evidence = f"its publish raised {refusal['error'][:40]} at {refusal['at']:.1f}"
        yield Loss(refusal["task"], refusal["id"], evidence, cause_of_refusal(history, refusal))
    for letter in history.events["dead_letter"]:
        evidence = f"dead-lettered as {letter['reason']} at {letter['at']:.0f}"
        yield Loss(letter["task"], letter["id"], evidence, _cause_of_dead_letter(history, letter))


def full_broker(history: History, since: float, until: float) -> Event | None:
    faults = history.faults_between(since, until)
    return next((fault for fault in faults if fault["kind"] == "fill_broker"), None)


def _cause_of_pop(history: History, pop: Event) -> Event | None:
    """Kombu also loses an ordinary message at a clean shutdown, and to a full Redis.

    The library must not. It can write a singleton's message later, unless its worker is killed.
    """
    node, is_ordinary = pop["node"], pop["task"] in ORDINARY_TASKS
    if full := pop["refusal"] and full_broker(history, pop["at"], pop["at"] + MARGIN):
        if is_ordinary:
            return full
        return next(_kills(history, node, pop["at"], full["end"] + MARGIN), None)
    if pop["fetched_on"] or not (closed := pop["closed"]):
        return None
    since, until = min(pop["at"], closed), max(pop["at"], closed)
    kinds = (*BREAKS_BROKER_CONNECTION, *SILENCES_BROKER, *(ENDS_WORKER if is_ordinary else ()))
    causes = list(_kills(history, node, since - MARGIN, until)) or [
        fault
        for fault in history.faults_between(since - MARGIN, until)
        if fault["node"] in (node, "broker") and fault["kind"] in kinds
        if is_ordinary or fault["kind"] != "fill_broker"
    ]
    return causes[-1] if causes else None


def _cause_of_dead_letter(history: History, letter: Event) -> Event | None:
    """A worker that is left to give a message back must do so without its being dropped."""
    if letter["reason"] not in ("expired", "maxlen"):
        return None
    until = letter["at"] + _ROUNDING
    receipts = [each for each in history.receipts[letter["id"]] if each["at"] < until]
    is_ordinary = letter["task"] in ORDINARY_TASKS
    kinds = (*BREAKS_BROKER_CONNECTION, *(ENDS_WORKER if is_ordinary or not receipts else ()))
    node = receipts[-1]["node"] if receipts else None
    since = receipts[-1]["at"] - MARGIN if receipts else letter["at"] - MESSAGE_TTL
    causes = list(_kills(history, node, since, until)) or [
        fault
        for fault in history.faults_between(since, until)
        if fault["kind"] in kinds and (not receipts or fault["node"] in (node, "broker"))
    ]
    return max(causes, key=lambda fault: (fault["node"] == "broker", fault["at"]), default=None)


def _kills(history: History, node: str | None, since: float, until: float) -> Iterator[Event]:
    """The faults that ended this worker in that time, other than by a clean shutdown."""
    for death in history.events["died"]:
        if death["victim"] == node and not death["was_clean"] and since <= death["at"] <= until:
            faults = history.faults_between(death["at"], death["at"], margin=0.1)
            yield from (f for f in faults if f["node"] == node and f["kind"] in ENDS_WORKER)
