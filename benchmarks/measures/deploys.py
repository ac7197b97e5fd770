"""What a deploy, a crash or a long line costs. A time of "inf" is for what did not happen."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil
from celery import Celery

from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS, OURS, PLAIN
from benchmarks.measures.waiting import lock_taken, wait_for_line
from benchmarks.rig import Rig
from benchmarks.round_trips import LOCK_DB
from benchmarks.table import Figures, Table
from celery_singleton_lock import hold
from harness import Worker, wait_until

#: How long to wait for what is due now, in seconds.
OVERDUE = 10


def _another_worker(rig: Rig, bench: Bench) -> Worker:
    options = {"concurrency": bench.concurrency, "loglevel": "WARNING", "env": rig.worker.env}
    return Worker("benchmarks.app", **options)


def _on_new_rigs(
    bench: Bench, title: str, names: list[str], trial: Callable[[Rig], Figures]
) -> Table:
    """For a trial that spoils its rig."""

    def once(name: str) -> Figures:
        with bench.new_rigs([name]) as [rig]:
            return trial(rig)

    trials = {name: partial(once, name) for name in names if name in bench.contenders}
    return bench.alternate(title, trials, 1)


@contextlib.contextmanager
def _slots_taken(rig: Rig, count: int) -> Iterator[None]:
    """Jobs take this many of the pool's slots during the block, and no lock that others need."""
    starts = [rig.number(2)[0] for _ in range(count)]  # A blocker notes its end under the next.
    rig.order("send", "blocker", [(job, f"own {job}") for job in starts])
    rig.wait(lambda: all(rig.tally.runs(range(job, job + 1))[0] for job in starts), "busy slots")
    yield
    for job in starts:
        (rig.directory / f"gate-{job}").touch()


@contextlib.contextmanager
def _backlog(rig: Rig, bench: Bench, jobs: range, *arguments: object) -> Iterator[None]:
    """The jobs cannot start during the block: for a lock, or in plain Celery for a slot."""
    ours = rig.contender == OURS
    with lock_taken(rig) if ours else _slots_taken(rig, bench.concurrency):
        rig.send("locked", jobs, 0, *arguments)
        # The lock's holder has a message too. Without counting it, a kill could come while the last
        # job's is popped and not yet stored, where a Redis broker loses any message.
        wait_for_line(rig, len(jobs) + 1 if ours else min(len(jobs), 4 * bench.concurrency))
        yield


@contextlib.contextmanager
def _held_elsewhere(rig: Rig, bench: Bench) -> Iterator[None]:
    """This process holds lock 0 during the block, so that no worker's slot frees with it."""
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.singleton_lock_url = f"redis://{rig.server.host}:{rig.server.port}/{LOCK_DB}"
        app.conf.singleton_lock_ttl = bench.lease
        with hold("bench:0", app=app):
            yield


def _wait_at_most(seconds: float, condition: Callable[[], object], interval: float = 0.02) -> None:
    with contextlib.suppress(TimeoutError):
        wait_until(condition, timeout=seconds, interval=interval)


def _first_run(rig: Rig, jobs: range) -> float:
    return min(filter(None, rig.tally.times(jobs)), default=math.inf)


def killed_waiters(bench: Bench) -> Iterator[Table]:
    """2,000 waiters whose worker is killed"""
    count = bench.size(2000)

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        with contextlib.ExitStack() as stack:
            with _backlog(rig, bench, jobs):
                rig.worker.stop()
                killed = time.monotonic()
            stack.enter_context(_another_worker(rig, bench))
            _wait_at_most(bench.lease + OVERDUE + count / 100, lambda: all(rig.tally.runs(jobs)))
            runs = rig.tally.runs(jobs)
        return {
            "stranded": runs.count(0),
            "ran twice": sum(each > 1 for each in runs),
            "s to the first start": _first_run(rig, jobs) - killed,
            "s to the last": max(rig.tally.times(jobs)) - killed if all(runs) else math.inf,
        }

    title = f"SIGKILL with {count:,} jobs waiting, for a lock or in plain Celery for a slot"
    yield _on_new_rigs(bench, f"{title}; then a new worker starts", [PLAIN, OURS], trial)


def recovery(bench: Bench) -> Iterator[Table]:
    """seconds from a SIGKILL until an acks_late job runs again"""
    patience = bench.lease + OVERDUE

    def trial(rig: Rig) -> Figures:
        jobs = {"s, if left alone": rig.number(1), "s, if called twice a second": rig.number(1)}
        _, called = jobs.values()
        for job in jobs.values():
            rig.send("hangs_once", job)
        rig.wait(lambda: all(rig.tally.runs(job)[0] for job in jobs.values()), "both to start")

        def ran_again(job: range) -> bool:
            return rig.tally.runs(job)[0] > 1

        def call_and_look() -> bool:
            if not ran_again(called):
                rig.send("hangs_once", called)
            return all(map(ran_again, jobs.values()))

        with _another_worker(rig, bench):
            rig.worker.stop()
            killed = time.monotonic()
            _wait_at_most(patience, call_and_look, interval=0.5)
        return {
            column: rig.tally.times(job)[0] - killed if ran_again(job) else math.inf
            for column, job in jobs.items()
        }

    title = "From the SIGKILL of its worker until an acks_late job starts on another"
    table = _on_new_rigs(bench, title, list(CONTENDERS), trial)
    table.note = f"inf: not within {patience:g} s"
    yield table


def turns(bench: Bench) -> Iterator[Table]:
    """how long a free lock idles, if its waiters' worker is stopping or busy"""
    count = bench.size(200)

    def trial(stopping: bool) -> Figures:
        with bench.new_rigs([OURS]) as [rig], contextlib.ExitStack() as workers:
            jobs = rig.number(count)
            with contextlib.ExitStack() as slots:
                with _held_elsewhere(rig, bench):
                    rig.send("locked", jobs, 0)
                    wait_for_line(rig, count)
                    slots.enter_context(_slots_taken(rig, 1 if stopping else bench.concurrency))
                    spare = workers.enter_context(_another_worker(rig, bench))
                    time.sleep(0.5)  # A new worker tells others that it is idle at its next tick.
                    if stopping:
                        rig.worker.signal(signal.SIGTERM)
                        rig.worker.wait_for_log("Warm shutdown")
                        workers.callback(rig.worker.close)
                        rig.worker = spare
                    freed = time.monotonic()
                _wait_at_most(OVERDUE, lambda: all(rig.tally.runs(jobs)))
                figures = {
                    "s to the first start": _first_run(rig, jobs) - freed,
                    "ran meanwhile": count - rig.tally.runs(jobs).count(0),
                }
            rig.finish(jobs)
        return figures

    if OURS in bench.contenders:
        trials = {
            "it drains a long job after SIGTERM": partial(trial, True),
            "its pool is full": partial(trial, False),
        }
        title = f"One worker has {count:,} waiters when their lock frees, and another is idle"
        table = bench.alternate(title, trials, 3)
        table.note = f"meanwhile: before the first worker's jobs ended, {OVERDUE} s later at most"
        yield table


def added_workers(bench: Bench) -> Iterator[Table]:
    """160 jobs under limit=8, as three workers are added"""
    count, seconds = bench.size(160), 0.5

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        started, _ = rig.send("limited", jobs, seconds)
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.callback(_another_worker(rig, bench).start(wait=False).close)
            took = rig.finish(jobs) - started
        wait_until(lambda: rig.redis.info("clients")["blocked_clients"] <= 1, "the workers to go")
        return {"jobs/s": count / took, "s": took}

    title = f"{count:,} jobs of {seconds:g} s are queued, and three more workers start"
    yield bench.compare(f"{title}; in plain Celery, no limit", bench.rigs([PLAIN, OURS]), trial, 2)


def backlog_memory(bench: Bench) -> Iterator[Table]:
    """the main process's memory with 400 waiters of 1 MB, and with 50,000 small ones"""

    def trial(count: int, padding: str, rig: Rig) -> Figures:
        jobs = rig.number(count)
        with _backlog(rig, bench, jobs, padding):
            resident = psutil.Process(rig.worker.pid).memory_info().rss
        rig.finish(jobs)
        return {"MB": resident / 1e6}

    for usual, padding, kind in ((400, "x" * 10**6, "jobs of 1 MB"), (50_000, "", "small jobs")):
        count = bench.size(usual)
        title = f"The main process's resident memory while {count:,} {kind} wait"
        yield _on_new_rigs(bench, title, [PLAIN, OURS], partial(trial, count, padding))


def idle(bench: Bench) -> Iterator[Table]:
    """what an idle worker asks of Redis, with no waiter and with 5,000 on two locks each"""
    count = bench.size(5000)

    def listen(rig: Rig) -> Figures:
        """A lease is long enough for everything that a worker does regularly."""
        commands = []
        with rig.redis.monitor() as monitor:
            time.sleep(bench.lease)
            rig.redis.echo("the end")
            while not (seen := monitor.next_command())["command"].startswith("ECHO"):
                if seen["db"] == LOCK_DB and seen["client_type"] != "lua":
                    commands.append(seen["command"])
        return {
            "requests in 5 s": 5 * len(commands) / bench.lease,
            "scripts a second": sum(each.startswith("EVAL") for each in commands) / bench.lease,
        }

    def with_waiters(rig: Rig) -> Figures:
        jobs = rig.number(count)
        with lock_taken(rig):
            rig.send("locked_twice", jobs, 0)
            wait_for_line(rig, count)
            time.sleep(bench.lease / 10)  # for the last of them to line up
            figures = listen(rig)
        rig.finish(jobs)
        return figures

    for rig in bench.rigs([OURS]):
        trials = {
            "nothing to do": partial(listen, rig),
            f"{count:,} waiters, on two locks each": partial(with_waiters, rig),
        }
        yield bench.alternate(
            f"One worker's requests to the locks, in {bench.lease:g} s", trials, 1
        )


def readers(bench: Bench) -> Iterator[Table]:
    """the longest script when 10,000 readers are let in at once"""
    count = bench.size(10_000)

    def trial(rig: Rig) -> Figures:
        jobs, usual = rig.number(count), rig.redis.config_get("slowlog-*")
        with lock_taken(rig):
            rig.send("reader", jobs, 0)
            wait_for_line(rig, count)
            rig.redis.config_set("slowlog-log-slower-than", 50)  # microseconds
            rig.redis.config_set("slowlog-max-len", 1_000_000)
            rig.redis.slowlog_reset()
        rig.finish(jobs)
        slow = rig.redis.slowlog_get(-1)
        for name, value in usual.items():
            rig.redis.config_set(name, value)
        scripts = [each["duration"] for each in slow if each["command"][:4] in ("EVAL", b"EVAL")]
        return {"ms": max(scripts) / 1000}

    title = f"Redis's longest script, from a writer's end until its {count:,} readers have run"
    yield bench.compare(title, bench.rigs([OURS]), trial, 1)
