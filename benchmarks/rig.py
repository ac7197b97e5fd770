"""One contender's Redis, worker and caller."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Client

import psutil
import redis

from benchmarks.round_trips import LOCK_DB
from benchmarks.tally import CAPACITY, Tally
from harness import Process, RedisServer, Worker, release_port, reserve_port, wait_until
from harness.binaries import ROOT

#: Seconds without a job ending, after which the rest are given up.
PATIENCE = 60
#: The roles of a rig's Python processes.
PROCESSES = ("caller", "main", "children")


class BenchmarkError(Exception):
    """The jobs did not do what a figure would claim."""


class Rig:
    def __init__(
        self,
        contender: str,
        *,
        concurrency: int,
        lease: float,
        pool: str = "prefork",
        latency: float = 0,
        count_round_trips: bool = False,
        count_calls: bool = False,
        take_samples: bool = False,
    ) -> None:
        self.contender = contender
        self.server = RedisServer()
        self.redis = self.server.client
        self.locks = redis.Redis(self.server.host, self.server.port, LOCK_DB)
        self.directory = self.server.directory
        self.tally = Tally(self.directory)
        self.port = reserve_port() if latency else self.server.port
        self._numbered = 0

        def env(role: str) -> dict[str, str]:
            return {
                "BENCH_CONTENDER": contender,
                "BENCH_DIRECTORY": str(self.directory),
                "BENCH_URL": f"redis://{self.server.host}:{self.port}",
                "BENCH_LEASE": str(lease),
                "BENCH_COUNT_AS": role if count_round_trips else "",
                "BENCH_COUNT_CALLS_AS": role if count_calls else "",
                "BENCH_SAMPLE_AS": role if take_samples else "",
            }

        self.worker = Worker(
            "benchmarks.app",
            pool=pool,
            concurrency=concurrency,
            loglevel="WARNING",
            env=env("main"),
        )
        self.caller = _module("caller", env=self.worker.env | env("caller"))
        self._network = [self.server]
        if latency:
            self._network.append(_module("distance", self.port, self.server.port, latency))

    def launch(self) -> None:
        for process in self._network:
            process.start()
        self.worker.start(wait=False)
        self.caller.start(wait=False)

    def wait_ready(self) -> None:
        self.worker.wait_ready()
        self.caller.wait_ready()
        self._orders = Client(str(self.directory / "orders"))

    def close(self) -> None:
        self.locks.close()
        for process in (self.caller, self.worker, *reversed(self._network)):
            process.close()
        release_port(self.port)

    def number(self, count: int) -> range:
        """Numbers for jobs that this rig has not run before."""
        self._numbered += count
        if self._numbered > CAPACITY:
            raise self.error(f"a rig can tally {CAPACITY:,} jobs: lower --rounds or --scale")
        return range(self._numbered - count, self._numbered)

    def order(self, *words: object):
        """Runs a function of ``caller.py``."""
        try:
            self._orders.send(words)
            return self._orders.recv()
        except (EOFError, OSError):
            raise self.error(f"the caller died:\n{self.caller.logs()}") from None

    def send(self, task: str, jobs: range, *arguments: object) -> tuple[float, float]:
        return self.order("send", task, [(job, *arguments) for job in jobs])

    def finish(self, jobs: range, calls: int = 1) -> float:
        """Waits until each job has run, ``calls`` times at most. Returns when the last ended."""
        left, since = len(jobs), time.monotonic()
        while missing := self.tally.runs(jobs).count(0):
            if missing < left:
                left, since = missing, time.monotonic()
            if time.monotonic() - since > PATIENCE or not self.worker.alive:
                raise self.error(f"{missing} of {len(jobs)} jobs never ran")
            time.sleep(0.05)
        time.sleep(0.05)  # for the last job's release and result
        self.wait(lambda: not self.redis.exists("celery", "unacked"), "the queue to empty")
        if repeated := sum(runs > calls for runs in self.tally.runs(jobs)):
            raise self.error(f"{repeated} of {len(jobs)} jobs ran too often")
        return max(self.tally.times(jobs))

    def wait(self, condition, what: str, *, interval: float = 0.02) -> None:
        try:
            wait_until(condition, what, timeout=5 * PATIENCE, interval=interval)
        except TimeoutError as error:
            raise self.error(str(error)) from None

    def error(self, what: str) -> BenchmarkError:
        log = "\n".join(self.worker.logs().splitlines()[-20:])
        return BenchmarkError(f"{self.contender}: {what}\nThe worker's log ends:\n{log}")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is sent in this block stays queued until it ends."""
        self.worker.freeze()
        try:
            yield
        finally:
            self.worker.thaw()

    def cpu(self) -> Counter[str]:
        """Microseconds of CPU used so far, by kind of process."""
        pids = {
            "caller": [self.caller.pid],
            "main": [self.worker.pid],
            "children": self.worker.child_pids(),
            "Redis": [self.server.pid],
        }
        return Counter(
            {
                role: 1e6 * sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in each)
                for role, each in pids.items()
            }
        )

    def work(self) -> Counter[str]:
        """What Redis has done so far. Its commands include those that scripts call."""
        stats = self.redis.info("commandstats")

        def total(field: str, *commands: str) -> int:
            return sum(stats.get(f"cmdstat_{name}", {}).get(field, 0) for name in commands)

        return Counter(
            messages=total("calls", "lpush", "rpush"),
            scripts=total("calls", "eval", "evalsha"),
            script_time=total("usec", "eval", "evalsha"),
            commands=sum(each["calls"] for each in stats.values()),
        )


def _module(name: str, *arguments: object, env: dict[str, str] | None = None) -> Process:
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return Process(command, name=name, env=env, cwd=ROOT, ready_line="ready\n")
