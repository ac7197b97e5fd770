"""One run: calls under faults, then peace until the work is done, then a look at what is left."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from chaos import counter, faults, log, workload
from chaos.lanes import lanes_of
from chaos.losses import ORDINARY_TASKS
from chaos.scenario import CONTROL, LIBRARY, TTL, Scenario
from chaos.servers import Servers
from chaos.setups import ADDED, SETUPS
from chaos.side import Side
from harness import network_guard, wait_until
from harness.binaries import ROOT

#: By then a dead worker's messages should be back.
RECOVERY = TTL + 5
#: The machine counts as overloaded while a sleeping thread wakes up this many seconds late. The
#: library gives up on a request to Redis after a quarter of a lease.
OVERLOAD = TTL / 8
#: Workers count as starved while this many processes for each core want to run.
STARVED = 8


def run(directory: Path, scenario: Scenario) -> None:
    """Leaves each side's history and every process's log in ``directory``."""
    setup = SETUPS[scenario.setup]
    with Servers(directory, setup) as servers, contextlib.ExitStack() as stack:
        sides = [Side(name, directory, scenario, servers) for name in (LIBRARY, CONTROL)]
        servers.start()
        _on_each([stack.enter_context(side) for side in sides], Side.start)
        for side in sides:
            side.record("began", clock=time.time(), shared=setup.shared, **vars(scenario))
        with _supervised(sides):
            _call_under_faults(sides, scenario)
            if len(scenario.versions) > 1:  # A rolling upgrade ends with the new version.
                sides[0].start_worker(*ADDED, folder=ROOT)
            _on_each(sides, lambda side: _settle(side, scenario.patience))
        _on_each(sides, _record_the_end)
        for line in network_guard.take_refusals():
            sides[0].record("dialled", what=line)


def _on_each(sides: Sequence[Side], step: Callable[[Side], None]) -> None:
    with ThreadPoolExecutor(len(sides)) as threads:
        list(threads.map(step, sides))


@contextlib.contextmanager
def _supervised(sides: Sequence[Side]) -> Iterator[None]:
    """Revives crashed workers, and notes when the machine is too busy to keep time."""
    over, overloads, starved = threading.Event(), [], []

    def revive() -> None:
        while not over.wait(1):
            for side in sides:
                side.revive()
            if os.getloadavg()[0] > STARVED * os.cpu_count():
                starved.append(time.monotonic())

    def keep_time() -> None:
        before = time.monotonic()
        while not over.wait(OVERLOAD / 4):
            if (now := time.monotonic()) - before > OVERLOAD * 1.25:
                overloads.append({"at": before, "end": now})
            before = now

    with ThreadPoolExecutor(2) as threads:
        watchers = [threads.submit(revive), threads.submit(keep_time)]
        try:
            yield
        finally:
            over.set()
    for watcher in watchers:
        watcher.result()
    for side in sides:
        for overload in overloads:
            side.record("overload", **overload)
        side.record("starved", times=starved)


def _call_under_faults(sides: Sequence[Side], scenario: Scenario) -> None:
    over, lanes, began = threading.Event(), list(lanes_of(scenario)), time.monotonic()

    def call(side: Side) -> None:
        workload.make_calls(scenario, side.callers, began, over, has_library=side.has_library)

    with ThreadPoolExecutor(len(lanes) + len(sides)) as threads:
        striking = [threads.submit(lane.run, sides, scenario, over) for lane in lanes]
        calling = [threads.submit(call, side) for side in sides]
        try:
            while not all(each.done() for each in calling):
                for each in wait([*striking, *calling], 1, FIRST_EXCEPTION).done:
                    each.result()
        finally:
            over.set()
    for each in (*striking, *calling):
        each.result()


def _settle(side: Side, patience: float) -> None:
    """Waits until the work is done. It is for the checker to say if that needed help."""
    broker = side.servers.broker
    busy_at = peace_at = time.monotonic()

    def idle() -> bool:
        nonlocal busy_at
        quiet = time.time() - (side.directory / log.HISTORY).stat().st_mtime
        if count := broker.undelivered(side.name):
            busy_at = time.monotonic()
            stuck_for = min(busy_at - peace_at, quiet)
            # Nothing but the visibility timeout brings back an ordinary task's message.
            tasks = None if stuck_for > RECOVERY else ORDINARY_TASKS
            for message in (
                broker.free_the_stranded(side.name, tasks) if stuck_for > 2 * TTL else ()
            ):
                side.record("stranded", **message)
            if stuck_for > 3 * RECOVERY:  # Plain Celery's workers can hang.
                side.record("leftover", what=f"{count} message(s)", why="a worker had hung")
                for node in side.setup.workers:
                    faults.strike(faults.kill_worker, side, node, 0)
            return False
        # An empty broker is not enough: acknowledging one copy of a message removes them all.
        return min(time.monotonic() - busy_at, quiet) > 1.5 * TTL

    with contextlib.suppress(TimeoutError):
        wait_until(idle, timeout=patience, interval=1)
        if side.has_library:
            wait_until(lambda: not side.servers.leftovers(), timeout=2 * TTL, interval=1)


def _record_the_end(side: Side) -> None:
    broker = side.servers.broker
    for node in side.setup.workers:
        side.note_a_crash(node)
    for pop in list(side.pops.values()):
        side.record("popped", **dataclasses.asdict(pop))
    for letter in broker.dead_letters(side.name):
        side.record("dead_letter", **letter)
    if count := broker.undelivered(side.name):
        side.record("leftover", what=f"{count} message(s)", why="the work never ended")
    if side.has_library:
        calls = (e for e in log.read(side.directory / log.HISTORY) if e["event"] == "call")
        side.callers[-1].record_results(list({call["id"] for call in calls if "id" in call}))
        for path in (side.directory / "counters").iterdir():
            side.record("counter", name=path.name, writes=counter.writes(path))
        for leftover in side.servers.leftovers():
            side.record("leftover", **leftover)
