"""Times ``singleton list`` and ``singleton sweep`` among a million foreign keys.

Run ``python -m benchmarks.keyspace``. The longest command is how long Redis served nobody else.
"""

import time

from celery import Celery

from celery_singleton_lock.config.locks import PermitSpec
from celery_singleton_lock.ops import commands, words
from celery_singleton_lock.store import Holder, store_of
from celery_singleton_lock.store.verdicts import Granted
from harness import RedisServer, wait_until

FOREIGN = 1_000_000
FILL = "for n = 1, ARGV[1] do redis.call('SET', 'foreign:' .. n, 'x') end"


def take_locks(app: Celery, count: int, ttl: float) -> None:
    def take(n: int) -> bool:
        verdict = store_of(app).acquire(Holder(f"token{n}", [PermitSpec(f"{ttl}:{n}")], ttl))
        return isinstance(verdict, Granted)

    wait_until(lambda: take(0), "a new server's first grant")
    assert all(map(take, range(1, count)))


def timed(server: RedisServer, command, *args) -> tuple[str, ...]:
    server.client.slowlog_reset()
    started, cpu = time.perf_counter(), time.process_time()
    command(*args)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    slow = sorted(entry["duration"] / 1000 for entry in server.client.slowlog_get(100_000))
    longest, usual = (slow[-1], slow[len(slow) // 2]) if slow else (0, 0)
    return f"{seconds:.1f} s", f"{cpu:.1f} s", f"{usual:.1f} ms", f"{longest:.1f} ms"


def measure(count: int) -> list[tuple[object, ...]]:
    # Under a volatile-* policy lapsed keys stay, so the sweep has them all to delete.
    options = ("--maxmemory-policy", "volatile-lru", "--slowlog-log-slower-than", 100)
    with RedisServer(*options, "--slowlog-max-len", 100_000) as server:
        server.client.eval(FILL, 0, FOREIGN)
        app, quiet = Celery(broker=server.url), lambda line: None
        take_locks(app, count, ttl=0.01)
        time.sleep(0.01)
        rows = [(count, "sweep, all lapsed", *timed(server, commands.sweep, app, False, quiet))]
        assert server.client.dbsize() == FOREIGN + 1
        take_locks(app, count, ttl=3600)
        rows.append((count, "sweep, all held", *timed(server, commands.sweep, app, False, quiet)))
        rows.append((count, "list", *timed(server, commands.list_all, app, None)))
        assert server.client.dbsize() == FOREIGN + 1 + count
        return rows


if __name__ == "__main__":
    heads = ("LOCKS", "COMMAND", "TIME", "CLIENT CPU", "MEDIAN COMMAND", "LONGEST COMMAND")
    print(words.table(heads, [*measure(10_000), *measure(100_000)]))
