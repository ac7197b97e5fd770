"""The caller: a seeded stream of calls, and at the end what became of each."""

import random
import time
from typing import Any

from celery import uuid

from celery_singleton_lock import DuplicateTask
from chaos import tasks
from chaos.log import record

#: The keys change after this many calls, so that jobs have many last calls, not one. A call that
#: is wrongly dropped shows only if no later one makes up for it.
ROUND = 100
KEYS = 2
#: The steps of a run that outlasts a lease, and so lives on renewals.
LONG = 50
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


def make_calls(seed: int, seconds: float, rate: float) -> None:
    rng = random.Random(f"{seed} calls")
    due, number = time.monotonic(), 0
    deadline = due + seconds
    while due < deadline:
        time.sleep(max(due - time.monotonic(), 0))
        # In bursts, because duplicates need company.
        (kind,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        key, other = (f"{number // ROUND}.{rng.randrange(KEYS)}" for _ in range(2))
        for _ in range(rng.choice([1, 1, 2, 4])):
            number += 1
            _call(rng, number, kind, key, other)
            key, other = (other, key) if kind == "transfer" else (key, other)
            pause = rng.expovariate(rate)
            time.sleep(max(due + pause / 4 - time.monotonic(), 0))
            due += pause


def _call(rng: random.Random, number: int, kind: str, key: str, other: str) -> None:
    task = getattr(tasks, "join" if kind in ("chain", "send_task") else kind)
    job = f"{task.__name__}-{key}"
    (steps,) = rng.choices([0, 2, 6, LONG], [25, 44, 28, 3])
    plan = {"call": number, "job": job, "steps": steps}
    plan |= {"careful": rng.random() < 0.4 or steps == LONG, "fails": rng.random() < 0.1}
    args = (key, other, plan) if kind == "transfer" else (key, plan)
    countdown = rng.choice([None, None, None, 0.5])
    call: dict[str, Any] = {"call": number, "kind": kind, "job": job, "at": time.monotonic()}
    try:
        if kind == "chain":
            call["head"] = uuid()
            result = (task.s(*args).set(task_id=call["head"]) | tasks.tail.s()).delay()
        elif kind == "send_task":
            result = tasks.app.send_task(task.name, args)
        else:
            result = task.apply_async(args, countdown=countdown)
        call["id"] = result.id
    except DuplicateTask as duplicate:
        call["id"] = duplicate.task_id
    except Exception as error:
        call["error"] = repr(error)
    record("call", **call)


def record_result(task_id: str) -> None:
    """What a caller that holds this id can read."""
    meta = tasks.app.backend.get_task_meta(task_id)
    value, error = meta["result"], None
    if isinstance(value, BaseException):
        value, error = str(value), type(value).__name__
    record("result", id=task_id, state=meta["status"], value=value, error=error)
