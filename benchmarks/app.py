"""The app of a rig's worker and caller. The environment says whose it is."""

import os
import time
from pathlib import Path

from celery import Celery

from benchmarks import python_calls, round_trips, samples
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
if role := os.environ["BENCH_COUNT_CALLS_AS"]:
    python_calls.count(DIRECTORY, role)
if role := os.environ["BENCH_SAMPLE_AS"]:
    samples.take(DIRECTORY, role)


def _behind(*names, **options):
    """No peer has locks that jobs wait for. Plain Celery runs the same tasks without them."""
    if CONTENDER != OURS:
        return {}
    from celery_singleton_lock import Lock

    return {"on_duplicate": "allow", "locks": [Lock(name, **options) for name in names]}


@app.task(base=setup.base, ignore_result=True)
def empty(job):
    tally.note(job)


@app.task(base=setup.base)
def stored(job):
    tally.note(job)
    return job


@app.task(base=setup.base, ignore_result=True)
def brief(job, seconds):
    time.sleep(seconds)
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, **_behind("bench:{lock}"))
def locked(job, lock, padding=""):
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, **_behind("account:{job}", "bench:{lock}"))
def locked_twice(job, lock):
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, **_behind("bench:{lock}", shared=True))
def reader(job, lock):
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, **_behind("api", limit=8))
def limited(job, seconds):
    time.sleep(seconds)
    tally.note(job)


@app.task(base=setup.base, ignore_result=True, acks_late=True)
def hangs_once(job):
    """It is noted as it starts. Its first run lasts until its worker is killed."""
    tally.note(job)
    if tally.runs(range(job, job + 1))[0] == 1:
        time.sleep(3600)


@app.task(base=setup.base, ignore_result=True, **_behind("bench:{lock}"))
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
