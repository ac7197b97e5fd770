"""One run: calls under faults, then peace until the work is done, then a look at what is left."""

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos import counter, log, workload
from chaos.cluster import TTL, Cluster
from chaos.faults import LANES
from harness import wait_until

#: How long the workers get to finish once the faults have ended.
PATIENCE = 90


def run(
    directory: Path, *, seed: int, seconds: float, rate: float, broken: bool, mix: bool
) -> None:
    """Leaves the history, the counters and every process's log in ``directory``."""
    (directory / "counters").mkdir()
    logging.basicConfig(filename=directory / "caller.log", format="[%(asctime)s] %(message)s")
    with Cluster(directory, broken=broken, mix=mix) as cluster:
        cluster.start()
        log.record("began", seed=seed, seconds=seconds, clock=time.time())
        over = threading.Event()
        with ThreadPoolExecutor(len(LANES)) as threads:
            lanes = [threads.submit(lane.run, cluster, seed, over) for lane in LANES]
            try:
                workload.make_calls(seed, seconds, rate)
            finally:
                over.set()
        for lane in lanes:
            lane.result()
        _settle(cluster)
        _record_the_end(cluster)


def _settle(cluster: Cluster) -> None:
    """Waits in vain if something is stuck. It is for the checker to say so."""
    busy_at = time.monotonic()

    def idle() -> bool:
        # An empty broker is not enough: acknowledging one copy of a message removes them all.
        nonlocal busy_at
        if cluster.undelivered():
            busy_at = time.monotonic()
        written_at = (cluster.directory / "history.jsonl").stat().st_mtime
        return min(time.monotonic() - busy_at, time.time() - written_at) > 1.5 * TTL

    with contextlib.suppress(TimeoutError):
        wait_until(idle, timeout=PATIENCE, interval=0.1)
        wait_until(lambda: not cluster.leftovers(), timeout=2 * TTL, interval=0.5)


def _record_the_end(cluster: Cluster) -> None:
    history = log.read(cluster.directory / "history.jsonl")
    for task_id in {e["id"] for e in history if e["event"] == "call" and "id" in e}:
        workload.record_result(task_id)
    for path in (cluster.directory / "counters").iterdir():
        log.record("counter", name=path.name, writes=counter.writes(path))
    for key, why in cluster.leftovers().items():
        log.record("leftover", what=key, why=why)
    if count := cluster.undelivered():
        log.record("leftover", what=f"{count} message(s)", why="the work never ended")
