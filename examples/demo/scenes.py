"""What the demo shows. Every figure that a scene prints is one that it measured."""

import time
from datetime import datetime

from celery import Task

from examples.demo import tasks, timeline
from examples.demo.tasks import journal
from harness import Beat, wait_until


def burst(task: Task) -> None:
    calls, results = [], []
    for _ in range(6):
        calls.append(time.monotonic())
        results.append(task.delay(42))
        time.sleep(0.1)
    values = [result.get(timeout=30) for result in results]

    _show(task, {"calls": calls})
    for value in set(values):
        print(f"  {values.count(value)} callers got {value!r}.")


def long_job() -> None:
    calls, results = [], []
    while len(calls) < 2 or time.monotonic() < calls[0] + 1.8 * tasks.LEASE:
        calls.append(time.monotonic())
        results.append(tasks.export.delay())
        time.sleep(0.4)
    for result in results:
        result.get(timeout=30)

    run = journal.runs(tasks.export.name)[0]
    leases = (run.end - run.start) / tasks.LEASE
    _show(tasks.export, {"calls": calls})
    print(f"  The first run lasted {leases:.1f} leases.")


def slow_beat(beat: Beat) -> None:
    with beat:
        journal.wait_started(tasks.report.name, count=3)
        time.sleep(tasks.BEAT_BODY / 2)
    wait_until(lambda: not journal.running(), "the last run to end")

    # A line of beat's log starts like "[2030-01-02 03:04:05,678: INFO/MainProcess]".
    stamps = [line[1:24] for line in beat.logs().splitlines() if "Sending due task report" in line]
    to_monotonic = time.monotonic() - time.time()
    ticks = [datetime.fromisoformat(s.replace(",", ".")).timestamp() + to_monotonic for s in stamps]
    _show(tasks.report, {"ticks": ticks})


def _show(task: Task, moments: dict[str, list[float]]) -> None:
    runs = journal.ended(task.name)  # Beat's last tick may have started one more just now.
    [(kind, times)] = moments.items()
    print(timeline.draw(moments, runs), end="\n\n")
    print(
        f"  {len(times)} {kind}, {len(runs)} run{'s' * (len(runs) != 1)},"
        f" at most {journal.max_overlap(task.name)} at once."
    )
