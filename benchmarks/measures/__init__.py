"""The measures, by name. Each is given the ``Bench``, and yields its tables."""

from benchmarks.measures import counts, deploys, load, memory, network, profile, throughput, waiting

MEASURES = {
    "jobs": throughput.jobs,
    "results": throughput.results,
    "duplicates": throughput.duplicates,
    "counts": counts.counts,
    "profile": profile.profile,
    "round-trips": network.round_trips,
    "latency": network.latency,
    "typical": network.typical,
    "one-lock": waiting.one_lock,
    "many-locks": waiting.many_locks,
    "backlog": waiting.backlog,
    "redis-memory": memory.in_redis,
    "worker-memory": memory.in_the_worker,
    "leases": load.leases,
    "many-jobs": load.many_jobs,
    "live-locks": load.live_locks,
    "scripts": load.scripts,
    "killed-waiters": deploys.killed_waiters,
    "recovery": deploys.recovery,
    "turns": deploys.turns,
    "added-workers": deploys.added_workers,
    "backlog-memory": deploys.backlog_memory,
    "idle": deploys.idle,
    "readers": deploys.readers,
}
