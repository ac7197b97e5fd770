"""Workers are replaced one at a time, up to the working tree and back, while calls keep coming."""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support import journal, wait_until
from tests.upgrade.fleet import Call
from tests.upgrade.tasks import LIMIT

#: Each kind of call: its task and its key. A chain and a retry meet the plain calls of "join".
KINDS = {name: (name, name) for name in ("join", "raise", "rerun", "latest", "wait", "limited")}
KINDS |= {"chain": ("join", "join"), "retry": ("join", "join")}
KINDS |= {"write": ("write", "account"), "hold": (None, "account")}
NEVER_MERGED = ("wait", "limited", "write")


class Made(NamedTuple):
    kind: str
    at: float
    call: Call


def keep_calling(fleet, over):
    """Returns the calls, and the names of the ``hold()`` blocks."""
    rng, made, holds = random.Random(1), [], []
    kinds = itertools.cycle(KINDS)
    while not over.wait(0.05):
        kind = next(kinds)
        task, key = KINDS[kind]
        for caller in rng.sample(list(fleet.callers.values()), 2):  # So the second meets the first.
            plan, at = {"seconds": rng.choice([0.01, 0.05, 0.1])}, time.monotonic()
            if kind == "hold":
                holds.append(caller.hold(key, **plan))
            elif kind == "chain":
                made.append(Made(kind, at, caller.chain(task, key, **plan)))
            else:
                plan |= {"retry": {"countdown": 0.05}} if kind == "retry" else {}
                made.append(Made(kind, at, caller.call(task, key, **plan)))
    return made, holds


def wait_until_all_work(workers):
    """Until each of the workers has started a few more bodies."""
    since = time.monotonic()

    def all_work():
        counts = Counter(run.details["worker"] for run in journal.runs() if run.start > since)
        return all(counts[worker.hostname()] >= 5 for worker in workers)

    wait_until(all_work, "every worker to run jobs", interval=0.1)


def test_a_rolling_upgrade_and_a_rollback_lose_and_repeat_nothing(fleet, redis_server):
    def start_worker(version):
        return fleet.start_worker(version, concurrency=2)

    workers = [start_worker("released") for _ in range(2)]
    fleet.wait_ready()
    over = threading.Event()

    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(keep_calling, fleet, over)
        try:
            for version in ("current", "current", "released", "released"):
                wait_until_all_work(workers)
                leaving = workers.pop(0)
                leaving.signal(signal.SIGTERM)
                workers.append(start_worker(version))
                assert leaving.wait() == 0
            wait_until_all_work(workers)
        finally:
            over.set()
    made, holds = load.result()
    outcomes = [each.call.outcome() for each in made]
    wait_until(lambda: set(holds) <= {run.details["call"] for run in journal.ended()}, "the holds")

    fleet.check_code()
    runs = journal.runs()
    assert [run for run in runs if run.error] == []
    assert max(Counter((run.details["call"], run.retries) for run in runs).values()) == 1
    for _, key in KINDS.values():
        assert journal.max_overlap(key) <= (LIMIT if key == "limited" else 1), key
    last_run = {run.details["call"]: run for run in runs}
    newest = [each for each in made if each.kind == "latest"][-1]
    for each, outcome in zip(made, outcomes, strict=True):
        if each.kind == "latest" and each is not newest and outcome == "TaskRevokedError":
            continue
        run = last_run[outcome.removeprefix("after ") if each.kind == "chain" else outcome]
        assert run.label == KINDS[each.kind][1], each
        if each.kind in (*NEVER_MERGED, "latest"):
            assert outcome == each.call.name, each
        if each.kind == "rerun":
            assert run.start > each.at, each
    assert {each.call.answer for each in made} == {"sent", "joined", "refused"}
