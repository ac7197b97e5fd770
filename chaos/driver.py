"""One run: calls under faults, then peace until the work is done, then a look at what is left."""

import contextlib
import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos import counter, log, workload
from chaos.cluster import WORKERS, Cluster
from chaos.faults import LANES
from chaos.scenario import TTL, Scenario
from harness import wait_until

#: How long the workers get to finish once the faults have ended.
PATIENCE = 90
#: By then a dead worker's messages should be back.
RECOVERY = TTL + 5


def run(directory: Path, scenario: Scenario) -> None:
    """Leaves the history, the counters and every process's log in ``directory``."""
    (directory / "counters").mkdir()
    with Cluster(directory, scenario) as cluster:
        cluster.start()
        log.record("began", clock=time.time(), **dataclasses.asdict(scenario))
        over = threading.Event()
        with ThreadPoolExecutor(len(LANES)) as threads:
            lanes = [threads.submit(lane.run, cluster, scenario.seed, over) for lane in LANES]
            try:
                workload.make_calls(scenario, cluster.callers)
            finally:
                over.set()
        for lane in lanes:
            lane.result()
        _settle(cluster)
        _record_the_end(cluster)


def _settle(cluster: Cluster) -> None:
    """Waits in vain if something is stuck. It is for the checker to say so."""
    busy_at = peace_at = time.monotonic()

    def idle() -> bool:
        nonlocal busy_at
        quiet = time.time() - (cluster.directory / "history.jsonl").stat().st_mtime
        if cluster.broker.undelivered():
            busy_at = time.monotonic()
            if min(busy_at - peace_at, quiet) > RECOVERY:
                cluster.broker.free_the_stranded()
        # An empty broker is not enough: acknowledging one copy of a message removes them all.
        return min(time.monotonic() - busy_at, quiet) > 1.5 * TTL

    with contextlib.suppress(TimeoutError):
        wait_until(idle, timeout=PATIENCE, interval=0.1)
        wait_until(lambda: not cluster.leftovers(), timeout=2 * TTL, interval=0.5)


def _record_the_end(cluster: Cluster) -> None:
    for node in WORKERS:
        cluster.note_a_crash(node)
    history = log.read(cluster.directory / "history.jsonl")
    for task_id in {e["id"] for e in history if e["event"] == "call" and "id" in e}:
        workload.record_result(task_id)
    for path in (cluster.directory / "counters").iterdir():
        log.record("counter", name=path.name, writes=counter.writes(path))
    for key, why in cluster.leftovers().items():
        log.record("leftover", what=key, why=why)
    if count := cluster.broker.undelivered():
        log.record("leftover", what=f"{count} message(s)", why="the work never ended")
