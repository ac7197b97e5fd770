"""Whether costs stay flat at ten times the usual size, and where one Redis tops out."""

import socket
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.measures.throughput import JOBS, send_and_run
from benchmarks.monitor import script_calls
from benchmarks.rig import Rig
from benchmarks.round_trips import LOCK_DB
from benchmarks.table import Figures, Table
from celery_singleton_lock.store.scripts import script


def many_jobs(bench: Bench) -> Iterator[Table]:
    """the cost per job at 2,000 and at 20,000 jobs"""
    for rig in bench.rigs([OURS]):
        sizes = (bench.size(JOBS), bench.size(10 * JOBS))
        trials = {f"{count:,} jobs": partial(send_and_run, rig, count) for count in sizes}
        yield bench.alternate(f"Distinct empty jobs, sent and run: {rig.contender}", trials, 3)


def live_locks(bench: Bench) -> Iterator[Table]:
    """the cost per job beside 100,000 live locks"""
    count, locks = bench.size(JOBS), bench.size(100_000)
    if OURS not in bench.contenders:
        return
    with bench.new_rigs([OURS, OURS]) as [quiet, crowded]:
        crowded.order("take_locks", locks)
        trials = {
            "no other locks": partial(send_and_run, quiet, count),
            f"{locks:,} live locks": partial(send_and_run, crowded, count),
        }
        table = bench.alternate(f"{count:,} distinct empty jobs, sent and run: {OURS}", trials, 3)
        if crowded.locks.dbsize() < locks:
            raise crowded.error(f"fewer than {locks} locks were live")
        yield table


def leases(bench: Bench) -> Iterator[Table]:
    """round trips per heartbeat, for 1,000 leases in one gevent worker"""
    count, beats, period = bench.size(1000), 2, bench.lease / 3
    renew = script("renew")

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        with rig.paused():
            rig.send("sleeper", jobs, (beats + 0.5) * period)
        # The heartbeats count from the first start, and so does this window.
        rig.wait(lambda: not rig.redis.exists("celery"), "the jobs to be taken")
        with script_calls(rig.server) as calls:
            time.sleep(beats * period)
        rig.finish(jobs)
        renewals = [call for call in calls if call[1] in (renew.sha, renew.source)]
        renewed = sum(call[-1].count(b'"token"') for call in renewals)
        if not renewed:
            raise rig.error("no lease was renewed")
        return {
            "round trips per heartbeat": len(renewals) / beats,
            "leases per round trip": renewed / len(renewals),
        }

    title = f"{count:,} running jobs in one gevent worker, over {beats} heartbeats"
    with bench.new_rigs([OURS], pool="gevent", concurrency=count) as rigs:
        yield bench.compare(title, rigs, trial, 1)


def scripts(bench: Bench) -> Iterator[Table]:
    """the rate of scripts that one Redis sustains"""
    count, repeats = bench.size(200), 20

    def trial(rig: Rig) -> Figures:
        jobs = rig.number(count)
        with script_calls(rig.server) as calls:
            rig.send("empty", jobs)
            rig.finish(jobs)
        calls = [call for call in calls if call[3].endswith(b":epoch")]  # not the broker's scripts
        # A worker deletes these in batches. While one exists, its message is dropped as a copy.
        markers = {word for call in calls for word in call if b":ran:call:" in word}
        stream = b"".join(map(_packed, [[b"DEL", *markers], *calls]))
        with socket.create_connection((rig.server.host, rig.server.port), timeout=60) as wire:
            _exchange(wire, b"SELECT %d\r\n" % LOCK_DB)
            started = time.monotonic()
            replies = b"".join(_exchange(wire, stream) for _ in range(repeats))
            seconds = time.monotonic() - started
        if (granted := replies.count(b'"kind":"granted"')) != count * repeats:
            raise rig.error(f"{granted} of {count * repeats} replayed jobs got their lock")
        return {
            "scripts/s": len(calls) * repeats / seconds,
            "jobs/s": count * repeats / seconds,
            "scripts per job": len(calls) / count,
        }

    title = "The ceiling of one prefix: real jobs' scripts, replayed as fast as Redis takes them"
    table = bench.compare(title, bench.rigs([OURS]), trial, 5)
    table.note = "They come in one pipeline. Separate requests cost Redis a read and a write more."
    yield table


def _packed(words: list[bytes]) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


def _exchange(wire: socket.socket, requests: bytes) -> bytes:
    wire.sendall(requests + b"PING\r\n")
    replies = bytearray()
    while not replies.endswith(b"+PONG\r\n"):
        if not (data := wire.recv(1 << 20)):
            raise ConnectionError("Redis closed the connection")
        replies += data
    return bytes(replies)
