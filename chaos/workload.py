"""A seeded stream of calls, and at the end what became of each."""

import random
import time
from collections.abc import Sequence
from xmlrpc.client import ServerProxy

from chaos import tasks
from chaos.log import record
from chaos.scenario import Scenario

#: The keys change after this many calls, so that jobs have many last calls, not one. A call that
#: is wrongly dropped shows only if no later one makes up for it.
ROUND = 100
KEYS = 2
#: The steps of a run that outlasts a lease, and so lives on renewals.
LONG = 50
BURSTS = (1, 1, 2, 4)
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
}
#: With what the released version lacks.
STRICT_WEIGHTS = WEIGHTS | {
    "rated": 3,
    "restart": 3,
    "debounced": 1,
    "spaced": 2,
    "computed": 1,
    "override": 1,
    "spanning": 2,
    "awaited": 1,
}
#: The task of each kind that has none of its own name.
TASKS = {"chain": "join", "send_task": "join", "override": "join", "awaited": "held"}
#: The kinds whose calls can be merged. In a strict run, this share of their bursts is by tenants.
MERGED = ("join", "chain", "send_task", "retry", "refuse", "rerun", "latest")
MERGED += ("restart", "debounced", "spaced")
BY_TENANTS = 0.3
TENANTS = ("north", "south")


def make_calls(scenario: Scenario, callers: Sequence[ServerProxy]) -> None:
    rng = random.Random(f"{scenario.seed} calls")
    due, number = time.monotonic(), 0
    deadline = due + scenario.seconds
    weights = STRICT_WEIGHTS if scenario.strict else WEIGHTS
    while due < deadline:
        time.sleep(max(due - time.monotonic(), 0))
        # In bursts, because duplicates need company.
        (kind,) = rng.choices(list(weights), list(weights.values()))
        key, other = (f"{number // ROUND}.{rng.randrange(KEYS)}" for _ in range(2))
        by_tenants = rng.random() < BY_TENANTS and kind in MERGED and scenario.strict
        for _ in range(rng.choice(LINES if kind == "wait" else BURSTS)):
            number += 1
            call = _draw_call(rng, number, kind, key, other)
            tenant = rng.choice(TENANTS) if by_tenants else None
            rng.choice(callers).make_call(kind, *call, tenant)
            key, other = (other, key) if kind == "transfer" else (key, other)
            pause = rng.expovariate(scenario.rate)
            time.sleep(max(due + pause / 4 - time.monotonic(), 0))
            due += pause


def _draw_call(
    rng: random.Random, number: int, kind: str, key: str, other: str
) -> tuple[str, list, float | None]:
    """The task's name, its arguments and the countdown."""
    name = TASKS.get(kind, kind)
    # Only a run that lasts is there to be restarted.
    (steps,) = rng.choices([0, 2, 6, LONG], [25, 44, 28, 60 if kind == "restart" else 3])
    plan = {"call": number, "kind": kind, "job": f"{name}-{key}", "steps": steps}
    plan |= {"careful": rng.random() < 0.4 or steps == LONG, "fails": rng.random() < 0.1}
    args = [key, other, plan] if kind == "transfer" else [key, plan]
    return name, args, rng.choice([None, None, None, 0.5])


def record_result(task_id: str) -> None:
    """What a caller that holds this id can read."""
    meta = tasks.app.backend.get_task_meta(task_id)
    value, error = meta["result"], None
    if isinstance(value, BaseException):
        value, error = str(value), type(value).__name__
    record("result", id=task_id, state=meta["status"], value=value, error=error)
