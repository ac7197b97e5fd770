"""A seeded stream of calls. Both sides of a run get the same one, at the same times."""

import heapq
import random
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xmlrpc.client import ServerProxy

from chaos.scenario import Scenario

#: The keys change after this many calls, so that jobs have many last calls, not one. A call that
#: is wrongly dropped shows only if no later one makes up for it.
ROUND = 100
KEYS = 2
#: The steps of a run that outlasts a lease, and so lives on renewals.
LONG = 50
BURSTS = (1, 1, 2, 4)
#: Calls a second, however low the run's rate is.
WITHIN_A_BURST = 12
#: Bursts under "wait". The longest makes a line that stands long enough for a fault to strike it.
LINES = (2, 4, 16)
WEIGHTS = {
    "join": 4,
    "chain": 2,
    "send_task": 1,
    "retry": 2,
    "refuse": 2,
    "rerun": 3,
    "latest": 4,
    "wait": 2,
    "transfer": 2,
    "audit": 2,
    "limited": 3,
    "held": 1,
    "rated": 3,
    "restart": 3,
    "debounced": 1,
    "spaced": 2,
    "computed": 1,
    "override": 1,
    "spanning": 2,
    "awaited": 1,
    "cancelled": 3,
    "impatient": 2,
}
#: After this share of the calls of the kind "cancelled", their job is cancelled.
CANCELS = 0.4
#: How often a run is ``LONG``, against 97 that are not. Only a run that lasts can be stopped.
LONG_WEIGHTS = {"restart": 60, "cancelled": 15}
#: The task of each kind that has none of its own name.
TASKS = {"chain": "join", "send_task": "join", "override": "join", "awaited": "held"}
#: The kinds whose calls can be merged. This share of their bursts is by tenants.
MERGED = ("join", "chain", "send_task", "retry", "refuse", "rerun", "latest")
MERGED += ("restart", "debounced", "spaced", "cancelled")
BY_TENANTS = 0.3
TENANTS = ("north", "south")
#: The kinds whose task has ``acks_late``.
LATE = ("retry", "rerun", "limited", "rated", "spaced", "held", "awaited")
#: The kind of the ordinary calls that are compared with the control's.
BYSTANDER = "bystander"


class Call(NamedTuple):
    #: Seconds from the start of the run.
    due: float
    plan: dict
    acks_late: bool
    #: For a singleton: the task's name, and the arguments before the plan.
    task: str = ""
    keys: tuple[str, ...] = ()
    countdown: float | None = None
    tenant: str | None = None
    #: Whether it cancels the job in ``plan``, instead of calling it.
    is_cancel: bool = False


def make_calls(
    scenario: Scenario,
    callers: Sequence[ServerProxy],
    began: float,
    given_up: threading.Event,
    *,
    has_library: bool,
) -> None:
    """Without the library, an ordinary task of the same length stands in for each singleton."""
    rng = random.Random(f"{scenario.seed} callers")
    for call in heapq.merge(_singletons(scenario), _bystanders(scenario), key=lambda c: c.due):
        if given_up.wait(max(began + call.due - time.monotonic(), 0)):
            return
        caller, plan = rng.choice(callers), call.plan
        if call.is_cancel:
            if has_library:
                caller.cancel(call.task, *call.keys, plan["job"])
        elif call.task and has_library:
            args = [*call.keys, plan]
            caller.call_singleton(plan["kind"], call.task, args, call.countdown, call.tenant)
        else:
            caller.call_ordinary(call.acks_late, plan, call.countdown)


def _bystanders(scenario: Scenario) -> Iterator[Call]:
    rng = random.Random(f"{scenario.seed} bystanders")
    due, number = 0.0, 0
    while (due := due + rng.expovariate(scenario.ordinary_rate)) < scenario.seconds:
        number += 1
        (steps,) = rng.choices([0, 6, 30], [40, 30, 30])
        plan = {"call": number, "kind": BYSTANDER, "steps": steps, "due": due}
        yield Call(due, plan, acks_late=rng.random() < 0.5)


def _singletons(scenario: Scenario) -> Iterator[Call]:
    rng = random.Random(f"{scenario.seed} calls")
    kinds = list(scenario.kinds or WEIGHTS)
    due, number, last_sent = 0.0, 0, 0.0
    while due < scenario.seconds:
        # In bursts, because duplicates need company.
        (kind,) = rng.choices(kinds, [WEIGHTS[each] for each in kinds])
        name = TASKS.get(kind, kind)
        key, other = (f"{number // ROUND}.{rng.randrange(KEYS)}" for _ in range(2))
        by_tenants = rng.random() < BY_TENANTS and kind in MERGED
        last_sent = max(last_sent, due)
        for _ in range(rng.choice(LINES if kind == "wait" else BURSTS)):
            number += 1
            (steps,) = rng.choices([0, 2, 6, LONG], [25, 44, 28, LONG_WEIGHTS.get(kind, 3)])
            plan = {"call": number, "kind": kind, "job": f"{name}-{key}", "steps": steps}
            plan |= {"careful": rng.random() < 0.4 or steps == LONG, "fails": rng.random() < 0.1}
            keys = (key, other) if kind == "transfer" else (key,)
            countdown = rng.choice([None, None, None, 0.5])
            tenant = rng.choice(TENANTS) if by_tenants else None
            yield Call(last_sent, plan, kind in LATE, name, keys, countdown, tenant)
            key, other = (other, key) if kind == "transfer" else (key, other)
            last_sent += rng.expovariate(max(scenario.rate, WITHIN_A_BURST))
            due += rng.expovariate(scenario.rate)
            if kind == "cancelled" and rng.random() < CANCELS:
                yield Call(last_sent, plan, False, name, keys, is_cancel=True)
