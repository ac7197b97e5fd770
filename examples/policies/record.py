"""Makes the same calls under each policy, and notes what became of them."""

import time
from dataclasses import dataclass

from celery_singleton_lock import hold
from examples.own_redis import own_redis
from examples.policies.tasks import TASKS, app, journal
from harness import Worker

#: The second at which each call is made.
CALLS = {"A": 0, "B": 1, "C": 2, "D": 4.5, "E": 10.5}


@dataclass
class Bar:
    """One run. Times are seconds from the first call."""

    start: float
    end: float
    #: The call whose arguments it had.
    letter: str
    #: The other calls that got its value.
    joined: list[str]
    was_stopped: bool


def record() -> dict[str, list[Bar]]:
    with own_redis(app), Worker("examples.policies.tasks", concurrency=len(TASKS) + 2):
        with hold("warm-up", app=app):  # An empty Redis grants nothing for its first seconds.
            pass
        began, results = time.monotonic(), {row: {} for row in TASKS}
        for letter, second in CALLS.items():
            time.sleep(max(began + second - time.monotonic(), 0))
            for row, task in TASKS.items():
                results[row][letter] = task.delay(row, letter)

        bars = {}
        for row, calls in results.items():
            values = {letter: each.get(60, propagate=False) for letter, each in calls.items()}
            bars[row] = []
            for run in journal.runs(row):
                own = run.details["letter"]
                joined = [letter for letter, value in values.items() if value == own != letter]
                bars[row].append(
                    Bar(run.start - began, run.end - began, own, joined, bool(run.error))
                )
        return bars
