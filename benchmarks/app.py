"""The app of a rig's worker and caller. The environment says whose it is."""

import os
import time
from pathlib import Path

from celery import Celery

from benchmarks import round_trips
from benchmarks.contenders import OURS, SETUPS
from benchmarks.tally import Tally

CONTENDER = os.environ["BENCH_CONTENDER"]
DIRECTORY = Path(os.environ["BENCH_DIRECTORY"])
URL = os.environ["BENCH_URL"]

app = Celery("bench", broker=f"{URL}/0", backend=f"{URL}/0")
app.conf.singleton_lock_ttl = os.environ["BENCH_LEASE"]
setup = SETUPS[CONTENDER](app, f"{URL}/{round_trips.LOCK_DB}")
tally = Tally(DIRECTORY)
if role := os.environ["BENCH_COUNT_AS"]:
    round_trips.count(DIRECTORY / role)

# No peer has locks that jobs wait for. Plain Celery runs the same tasks without them.
_locks = {"on_duplicate": "allow", "locks": ["bench:{lock}"]} if CONTENDER == OURS else {}


@app.task(base=setup.base, ignore_result=True)
def empty(job):
    tally.note(job)


@app.task(base=setup.base)
def stored(job):
    tally.note(job)
    return job


@app.task(base=setup.base, ignore_result=True, **_locks)
def locked(job, lock):
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, **_locks)
def blocker(job, lock):
    """Keeps its lock until the gate opens. Its end is noted under the next number."""
    tally.note(job)
    while not (DIRECTORY / f"gate-{job}").exists():
        time.sleep(0.02)
    tally.note(job + 1)


@app.task(base=setup.base, ignore_result=True, bind=True)
def sleeper(self, job, seconds):
    """It is noted only if it has kept its lease."""
    time.sleep(seconds)
    self.lease.check()
    tally.note(job)


@app.task(ignore_result=True)
def unrelated(job):
    time.sleep(0.002)
    tally.note(job)
